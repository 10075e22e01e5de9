#include "api/traced_call.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>

#include "api/boundary.h"
#include "core/arguments.h"
#include "core/trace/describe.h"
#include "core/trace/json.h"
#include "runtime/mapped_memory.h"

namespace seamops::api {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kStatuses[] = {"ok", "bad_argument", "fault", "device_error",
                                     "internal_error"};

// What saving it costs: it is read by its extent, and stored by its elements.
int64_t cost_of(const Tensor& tensor) {
  return std::max(tensor.extent().end - tensor.extent().begin,
                  tensor.numel() * size_of(tensor.dtype()));
}

}  // namespace

template <class Body>
void TracedCall::attempt(Body body) noexcept {
  try {
    if (file_) body();
  } catch (const std::exception& error) {
    file_->note_failure(error.what());
  }
}

TracedCall::TracedCall(const Signature& signature, const void* given, void* stream) noexcept
    : signature_(signature), stream_(stream), file_(trace::current()) {
  attempt([&] {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    start_microseconds_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    args_.resize(signature.struct_size / sizeof(uint64_t));
    try {
      copy_arguments(signature, given, args_.data());
    } catch (const Error&) {
      args_.clear();
    }
  });
}

void TracedCall::save_inputs() noexcept {
  attempt([&] { save_tensors(false); });
}

void TracedCall::save_tensors(bool after_call) {
  std::vector<Tensor> wanted;
  std::optional<runtime::Stream> stream;
  for (const Field& field : signature_.fields) {
    if (field.kind != FieldKind::input && field.kind != FieldKind::output) continue;
    const Tensor tensor(field.name, field.in<FieldKind::input>(args_.data()));
    if (!tensor) continue;
    if (tensor.device() != SEAMOPS_CPU) {
      stream =
          runtime::Stream::external(static_cast<runtime::NativeStream>(stream_), tensor.device());
    }
    if (field.is_updated || after_call == (field.kind == FieldKind::output))
      wanted.push_back(tensor);
  }
  if constexpr (runtime::kHasGpu) {
    if (stream && stream->is_capturing()) return;  // nothing runs yet
    if (stream) stream->synchronize();
  }

  // Indices are small, and matter most.
  std::ranges::sort(wanted, {}, cost_of);
  for (const Tensor& tensor : wanted) {
    if (!file_->reserve_data(cost_of(tensor))) return;
    const char* extent = tensor.view<1>().data - tensor.bytes_before_first();
    std::vector<char> copy;
    if constexpr (runtime::kHasGpu) {
      if (stream && tensor.device() != SEAMOPS_CPU && tensor.numel() > 0) {
        copy.resize(tensor.extent().end - tensor.extent().begin);
        runtime::copy_to_host(copy.data(), extent, copy.size(), *stream);
        extent = copy.data();
      }
    }
    tensors_.add(std::string(tensor.name()) + (after_call ? ".after" : ""), tensor, extent);
  }
}

seamops_status TracedCall::finish(seamops_status status) noexcept {
  std::string data;
  if (!tensors_.empty()) {
    if (status == SEAMOPS_OK) attempt([&] { save_tensors(true); });
    attempt([&] { data = file_->write_data(tensors_); });
  }
  attempt([&] {
    json::Object line;
    line.add("format_version", kFormatVersion)
        .add("operator", json::text(signature_.name))
        .add("arguments", args_.empty() ? "null" : trace::describe(signature_, args_.data()))
        .add("status", json::text(kStatuses[status]));
    if (status != SEAMOPS_OK) line.add("error", json::text(seamops_last_error()));
    if (!data.empty()) line.add("data", json::text(data));
    line.add("time_us", start_microseconds_).add("process", getpid()).add("thread", gettid());
    file_->write_line(line.str());
  });
  return status;
}

}  // namespace seamops::api

seamops_status seamops_trace_start(const char* path, int64_t data_bytes) {
  return seamops::api::guarded("trace_start", [&] { seamops::trace::start(path, data_bytes); });
}

seamops_status seamops_trace_stop() {
  return seamops::api::guarded("trace_stop", seamops::trace::stop);
}
