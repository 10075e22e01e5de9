#include "host.h"

#include <dlfcn.h>
#include <torch/csrc/stable/library.h>

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "seamops/config.h"

namespace seamops::binding {
namespace {

// PyTorch's device index is an int8.
std::array<std::atomic<seamops_fault_record*>, 128> fault_records{};

using StreamGetter = AOTITorchError (*)(int32_t device, void** stream);

// A ROCm PyTorch has the same names as a CUDA one, in a library of another name.
#ifdef SEAMOPS_WITH_HIP
constexpr const char* kGpuLibrary = "libtorch_hip.so";
#else
constexpr const char* kGpuLibrary = "libtorch_cuda.so";
#endif

// This library does not link PyTorch's GPU library, so that CPU installs load it too.
StreamGetter find_stream_getter() {
  void* library = dlopen(kGpuLibrary, RTLD_LAZY | RTLD_NOLOAD);
  void* symbol =
      library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
  if (symbol != nullptr) return reinterpret_cast<StreamGetter>(symbol);
  throw std::runtime_error(std::string("seamops: a tensor is on a GPU, but this PyTorch has no ") +
                           kGpuLibrary +
                           ", and seamops' GPU back end is " SEAMOPS_GPU_BACKEND
                           ": build seamops again beside this PyTorch");
}

void parallel_for_on_torch_threads(int64_t count, int64_t grain, seamops_range_task task,
                                   void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, context));
}

// A negative index stands for every GPU.
void check_faults(int64_t device) {
  for (int64_t index = 0; index < std::ssize(fault_records); ++index) {
    seamops_fault_record* record = fault_records[index];
    if (record != nullptr && (device < 0 || device == index)) {
      raise_unless_ok(seamops_fault_record_take(record, nullptr));
    }
  }
}

std::vector<int64_t> gpus_in_use() {
  std::vector<int64_t> indices;
  for (int64_t index = 0; index < std::ssize(fault_records); ++index) {
    if (fault_records[index] != nullptr) indices.push_back(index);
  }
  return indices;
}

bool defer_faults(bool on) { return seamops_defer_faults(on ? 1 : 0) != 0; }

void trace_start(const std::string& path, std::optional<int64_t> data_bytes) {
  raise_unless_ok(seamops_trace_start(path.c_str(), data_bytes.value_or(SEAMOPS_ABSENT)));
}

void trace_stop() { raise_unless_ok(seamops_trace_stop()); }

std::string info() {
  const char* json = nullptr;
  raise_unless_ok(seamops_info(&json));
  return json;
}

}  // namespace

void raise_unless_ok(seamops_status status) {
  if (status != SEAMOPS_OK) throw std::runtime_error(seamops_last_error());
}

void* current_stream(seamops_device device) {
  static const StreamGetter getter = find_stream_getter();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

seamops_fault_record* fault_record(seamops_device device) {
  std::atomic<seamops_fault_record*>& slot = fault_records.at(device);
  if (slot == nullptr) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (slot == nullptr) {
      seamops_fault_record* record = nullptr;
      raise_unless_ok(seamops_fault_record_create(device, &record));
      slot = record;
    }
  }
  return slot;
}

Workspace::Workspace(seamops_device device, size_t bytes) {
  if (bytes == 0) return;
  const auto size = static_cast<int64_t>(bytes);
  const int64_t stride = 1;
  const int32_t type =
      device == SEAMOPS_CPU ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), type, device, &handle));
  owner_.reset(handle);
  TORCH_ERROR_CODE_CHECK(torch_get_mutable_data_ptr(handle, &data_));
}

STABLE_TORCH_LIBRARY_FRAGMENT(seamops, library) {
  seamops_set_parallel_for(parallel_for_on_torch_threads);
  library.def("_check_faults(int device) -> ()");
  library.def("_defer_faults(bool on) -> bool");
  library.def("_gpus_in_use() -> int[]");
  library.def("_info() -> str");
  library.def("_trace_start(str path, int? data_bytes) -> ()");
  library.def("_trace_stop() -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(seamops, CompositeExplicitAutograd, library) {
  library.impl("_check_faults", TORCH_BOX(&check_faults));
  library.impl("_defer_faults", TORCH_BOX(&defer_faults));
  library.impl("_gpus_in_use", TORCH_BOX(&gpus_in_use));
  library.impl("_info", TORCH_BOX(&info));
  library.impl("_trace_start", TORCH_BOX(&trace_start));
  library.impl("_trace_stop", TORCH_BOX(&trace_stop));
}

}  // namespace seamops::binding
