#include "core/trace/file.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "core/error.h"

namespace seamops::trace {
namespace {

constexpr int64_t kDefaultDataMib = 1024;
constexpr int64_t kTensorsInCap = 8;    // the largest one saved is this share of the cap
constexpr int64_t kLeastCharge = 1024;  // so that the cap bounds the number of files too

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string_view rank() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (!variable(name).empty()) return variable(name);
  }
  return "0";
}

std::string expand(std::string_view pattern) {
  std::string path;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view pair = pattern.substr(i, 2);
    if (pair == "%p") {
      path += std::to_string(getpid());
    } else if (pair == "%r") {
      path += rank();
    } else {
      path += pair[0];
    }
    if (pair == "%p" || pair == "%r" || pair == "%%") ++i;
  }
  return path;
}

int64_t data_bytes_from_environment() {
  const std::string_view wanted = variable("SEAMOPS_TRACE_DATA");
  if (wanted.empty() || wanted == "0") return 0;
  if (wanted != "1") refuse("SEAMOPS_TRACE_DATA is '", wanted, "', expected 0 or 1");
  const std::string_view cap = variable("SEAMOPS_TRACE_DATA_MIB");
  if (cap.empty()) return kDefaultDataMib << 20;
  uint32_t mib = 0;
  const auto [end, error] = std::from_chars(cap.begin(), cap.end(), mib);
  if (error != std::errc() || end != cap.end())
    refuse("SEAMOPS_TRACE_DATA_MIB is '", cap, "', expected a whole number");
  return int64_t{mib} << 20;
}

[[noreturn]] void raise_system_error(const std::string& path) {
  refuse("cannot write ", path, ": ", std::generic_category().message(errno));
}

void write_all(int descriptor, std::string_view bytes, const std::string& path) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) raise_system_error(path);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void warn(const char* what) {
  static_cast<void>(std::fprintf(stderr, "seamops: tracing failed: %s\n", what));
}

struct Traces {
  std::mutex mutex;
  std::vector<std::shared_ptr<File>> started;
  std::shared_ptr<File> from_environment;
  std::string pending_pattern{variable("SEAMOPS_TRACE")};  // opened at the first call

  void publish() const {
    may_be_on = !started.empty() || from_environment || !pending_pattern.empty();
  }
};

// Never destroyed, since other threads may still be calling at exit.
Traces& traces() {
  static Traces& traces = *[] {
    const auto unlock = [] { trace::traces().mutex.unlock(); };
    pthread_atfork([] { trace::traces().mutex.lock(); }, unlock, unlock);
    return new Traces;
  }();
  return traces;
}

}  // namespace

// On at first, so that the first call looks at the environment.
constinit std::atomic<bool> may_be_on = true;

File::File(std::string pattern, int64_t data_bytes)
    : pattern_(std::move(pattern)),
      data_bytes_(data_bytes),
      process_(getpid()),
      path_(std::filesystem::absolute(expand(pattern_))),
      descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)),
      data_left_(data_bytes) {
  if (descriptor_ < 0) raise_system_error(path_);
  // After a line that a crash cut short, an empty one tells readers so.
  char last = '\n';
  if (pread(descriptor_, &last, 1, lseek(descriptor_, 0, SEEK_END) - 1) == 1 && last != '\n')
    write_line("\n");
}

File::~File() { close(descriptor_); }

void File::write_line(std::string line) { write_all(descriptor_, line += '\n', path_); }

bool File::reserve_data(int64_t bytes) {
  if (bytes > data_bytes_ / kTensorsInCap) return false;
  bytes = std::max(bytes, kLeastCharge);
  return data_left_.fetch_sub(bytes) >= bytes;
}

std::string File::write_data(const Safetensors& tensors) {
  const std::filesystem::path folder = path_ + ".data";
  std::filesystem::create_directories(folder);
  while (true) {
    const std::string name =
        std::to_string(process_) + '-' + std::to_string(data_files_++) + ".safetensors";
    const std::string path = folder / name;
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "wbxe"), std::fclose);
    if (!file && errno == EEXIST) continue;  // an earlier trace's
    if (!file) raise_system_error(path);
    write_all(fileno(file.get()), tensors.header(), path);
    write_all(fileno(file.get()), tensors.data(), path);
    return folder.filename() / name;
  }
}

void File::note_failure(const std::string& what) noexcept {
  const std::lock_guard lock(traces().mutex);
  if (failure_.empty()) warn((failure_ = what).c_str());
}

std::shared_ptr<File> current() {
  Traces& all = traces();
  const std::lock_guard lock(all.mutex);
  std::shared_ptr<File>& file = all.started.empty() ? all.from_environment : all.started.back();
  try {
    if (all.started.empty() && !all.pending_pattern.empty()) {
      const std::string pattern = std::exchange(all.pending_pattern, "");
      file = std::make_shared<File>(pattern, data_bytes_from_environment());
    } else if (file && file->process_ != getpid()) {
      const std::shared_ptr<File> parents = std::exchange(file, nullptr);
      file = std::make_shared<File>(parents->pattern_, parents->data_bytes_);
    }
  } catch (const std::exception& error) {
    warn(error.what());
  }
  all.publish();
  return file;
}

void start(const char* pattern, int64_t data_bytes) {
  if (pattern == nullptr || *pattern == '\0') refuse("path is empty, expected a file's");
  if (data_bytes == SEAMOPS_ABSENT) data_bytes = data_bytes_from_environment();
  if (data_bytes < 0) refuse("data_bytes is ", data_bytes, ", expected at least 0");
  auto file = std::make_shared<File>(pattern, data_bytes);
  const std::lock_guard lock(traces().mutex);
  traces().started.push_back(std::move(file));
  traces().publish();
}

void stop() {
  Traces& all = traces();
  const std::lock_guard lock(all.mutex);
  if (all.started.empty()) refuse("no trace was started");
  const std::shared_ptr<File> file = std::move(all.started.back());
  all.started.pop_back();
  all.publish();
  if (file && !file->failure_.empty())
    throw Error(SEAMOPS_INTERNAL_ERROR, "the trace is not whole: " + file->failure_);
}

}  // namespace seamops::trace
