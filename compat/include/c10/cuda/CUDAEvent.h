// A GPU event, made at its first record.
#pragma once

#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <optional>

// PyTorch's own flag: under graph capture, the event is recorded or awaited on every replay.
#define cudaEventExternal 0x08

namespace c10::cuda {
inline namespace seamops_compat {

struct CUDAEvent {
  CUDAEvent() noexcept = default;
  CUDAEvent(unsigned flags) noexcept
      : event_(((flags & cudaEventDisableTiming) != 0 ? 0U : Own::kTiming) |
               ((flags & cudaEventBlockingSync) != 0 ? Own::kBlockingSync : 0U) |
               ((flags & cudaEventInterprocess) != 0 ? Own::kInterprocess : 0U)),
        is_external_((flags & cudaEventExternal) != 0) {}
  CUDAEvent(DeviceIndex device, const cudaIpcEventHandle_t* handle) {
    const CUDAGuard guard(device);
    cudaEvent_t opened = nullptr;
    C10_CUDA_CHECK(cudaIpcOpenEventHandle(&opened, *handle));
    event_ = Own::adopt(opened, guard.current_device().index());
  }

  cudaEvent_t event() const { return event_.native(); }
  operator cudaEvent_t() const { return event(); }
  friend bool operator<(const CUDAEvent& a, const CUDAEvent& b) { return a.event() < b.event(); }

  bool isCreated() const { return event() != nullptr; }
  DeviceIndex device_index() const { return static_cast<DeviceIndex>(event_.device()); }
  std::optional<Device> device() const {
    return isCreated() ? std::optional(Device(kCUDA, device_index())) : std::nullopt;
  }

  void create(DeviceIndex device) {
#ifdef SEAMOPS_WITH_HIP
    TORCH_CHECK(!is_external_, "External events are not supported on HIP");
#endif
    with_c10_errors([&] { event_.create(index_or_current(device)); });
  }

  void record(const CUDAStream& stream = getCurrentCUDAStream()) {
    create(stream.device_index());
    with_c10_errors([&] {
      const seamops_runtime::Stream own = stream.unwrap().to_seamops();
#ifndef SEAMOPS_WITH_HIP
      if (is_external_ && own.is_capturing()) {
        return C10_CUDA_CHECK(cudaEventRecordWithFlags(event(), stream, cudaEventRecordExternal));
      }
#endif
      event_.record(own);
    });
    was_recorded_ = true;
  }
  void recordOnce(const CUDAStream& stream) {
    if (!was_recorded_) record(stream);
  }

  void block(const CUDAStream& stream) const {
    if (!isCreated()) return;
    with_c10_errors([&] {
      const seamops_runtime::Stream own = stream.unwrap().to_seamops();
#ifndef SEAMOPS_WITH_HIP
      if (is_external_ && own.is_capturing()) {
        return C10_CUDA_CHECK(cudaStreamWaitEvent(stream, event(), cudaEventWaitExternal));
      }
#endif
      own.wait(event_);
    });
  }

  bool query() const {
    return with_c10_errors([&] { return event_.is_done(); });
  }
  void synchronize() const {
    with_c10_errors([&] { event_.synchronize(); });
  }
  float elapsed_time(const CUDAEvent& end) const {
    return milliseconds_between(event_, end.event_);
  }

  void ipc_handle(cudaIpcEventHandle_t* handle) {
    create(-1);
    const CUDAGuard guard(device_index());
    C10_CUDA_CHECK(cudaIpcGetEventHandle(handle, event()));
  }

 private:
  using Own = seamops_runtime::Event;

  Own event_;
  bool is_external_ = false;
  bool was_recorded_ = false;
};

}  // namespace seamops_compat
}  // namespace c10::cuda
