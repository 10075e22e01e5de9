// Guards, which at the end of their scope put back the current device and streams.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <initializer_list>
#include <optional>
#include <vector>

namespace c10::cuda {
inline namespace seamops_compat {

struct CUDAGuard {
  // An index of -1 changes nothing, but the device is still put back.
  explicit CUDAGuard(DeviceIndex index) : CUDAGuard(Device(kCUDA, index)) {}
  explicit CUDAGuard(Device device)
      : guard_((expect_gpu(device.type()), with_c10_errors([&] {
                  return seamops_runtime::DeviceGuard(index_or_current(device.index()));
                }))),
        current_(kCUDA, cuda::current_device()) {}

  void set_index(DeviceIndex index) {
    cuda::set_device(index);
    current_.set_index(index);
  }
  void set_device(Device device) {
    expect_gpu(device.type());
    if (device.has_index()) set_index(device.index());
  }
  void reset_device(Device device) { set_device(device); }

  Device original_device() const { return {kCUDA, static_cast<DeviceIndex>(guard_.original())}; }
  Device current_device() const { return current_; }

 private:
  seamops_runtime::DeviceGuard guard_;
  Device current_;
};

struct OptionalCUDAGuard {
  explicit OptionalCUDAGuard() = default;
  explicit OptionalCUDAGuard(std::optional<Device> device) {
    if (device) set_device(*device);
  }
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) {
    if (index) set_index(*index);
  }

  void set_device(Device device) {
    if (guard_) return guard_->set_device(device);
    guard_.emplace(device);
  }
  void set_index(DeviceIndex index) { set_device({kCUDA, index}); }
  void reset_device(Device device) { set_device(device); }
  void reset() { guard_.reset(); }

  std::optional<Device> original_device() const {
    return guard_ ? std::optional(guard_->original_device()) : std::nullopt;
  }
  std::optional<Device> current_device() const {
    return guard_ ? std::optional(guard_->current_device()) : std::nullopt;
  }

 private:
  std::optional<CUDAGuard> guard_;
};

struct CUDAStreamGuard {
  explicit CUDAStreamGuard(Stream stream)
      : original_(getCurrentCUDAStream()),
        device_(stream.device()),
        replaced_(getCurrentCUDAStream()),
        current_(stream) {
    setCurrentCUDAStream(current_);
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): the stream's device is known to exist
  ~CUDAStreamGuard() { setCurrentCUDAStream(replaced_); }

  // First puts back the stream that it had replaced.
  void reset_stream(Stream stream) {
    device_.set_device(stream.device());
    setCurrentCUDAStream(replaced_);
    replaced_ = getCurrentCUDAStream();
    current_ = CUDAStream(stream);
    setCurrentCUDAStream(current_);
  }

  // That of the original device.
  CUDAStream original_stream() const { return original_; }
  CUDAStream current_stream() const { return current_; }
  Device original_device() const { return device_.original_device(); }
  Device current_device() const { return device_.current_device(); }

 private:
  CUDAStream original_;
  CUDAGuard device_;
  CUDAStream replaced_;
  CUDAStream current_;
};

struct OptionalCUDAStreamGuard {
  explicit OptionalCUDAStreamGuard() = default;
  explicit OptionalCUDAStreamGuard(Stream stream) { reset_stream(stream); }
  explicit OptionalCUDAStreamGuard(std::optional<Stream> stream) {
    if (stream) reset_stream(*stream);
  }

  void reset_stream(Stream stream) {
    if (guard_) return guard_->reset_stream(stream);
    guard_.emplace(stream);
  }
  void reset() { guard_.reset(); }

  std::optional<CUDAStream> original_stream() const {
    return guard_ ? std::optional(guard_->original_stream()) : std::nullopt;
  }
  std::optional<CUDAStream> current_stream() const {
    return guard_ ? std::optional(guard_->current_stream()) : std::nullopt;
  }

 private:
  std::optional<CUDAStreamGuard> guard_;
};

// Makes each stream current on its device, and leaves the current device alone.
struct CUDAMultiStreamGuard {
  explicit CUDAMultiStreamGuard(std::initializer_list<CUDAStream> streams)
      : CUDAMultiStreamGuard() {
    for (const CUDAStream& stream : streams) replace(stream);
  }
  explicit CUDAMultiStreamGuard(const std::vector<CUDAStream>& streams) : CUDAMultiStreamGuard() {
    for (const CUDAStream& stream : streams) replace(stream);
  }
  CUDAMultiStreamGuard(const CUDAMultiStreamGuard&) = delete;
  CUDAMultiStreamGuard& operator=(const CUDAMultiStreamGuard&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): the streams' devices are known to exist
  ~CUDAMultiStreamGuard() {
    std::for_each(replaced_.rbegin(), replaced_.rend(), setCurrentCUDAStream);
  }

 private:
  // The others delegate to this, so that the destructor runs if they throw halfway.
  CUDAMultiStreamGuard() = default;

  void replace(const CUDAStream& stream) {
    replaced_.push_back(getCurrentCUDAStream(stream.device_index()));
    setCurrentCUDAStream(stream);
  }

  std::vector<CUDAStream> replaced_;
};

}  // namespace seamops_compat
}  // namespace c10::cuda
