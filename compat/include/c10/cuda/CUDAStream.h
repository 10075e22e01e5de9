// GPU streams. The pools and the current streams are those of seamops' runtime.
#pragma once

#include <c10/core/Stream.h>
#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <tuple>

namespace c10::cuda {
inline namespace seamops_compat {

inline constexpr int max_compile_time_stream_priorities = 4;

class CUDAStream {
 public:
  enum Unchecked { UNCHECKED };

  explicit CUDAStream(Stream stream) : stream_(stream) { expect_gpu(stream.device_type()); }
  explicit CUDAStream(Unchecked /*tag*/, Stream stream) : stream_(stream) {}

  bool operator==(const CUDAStream& other) const noexcept { return stream_ == other.stream_; }
  bool operator!=(const CUDAStream& other) const noexcept { return stream_ != other.stream_; }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_.native_handle()); }
  Stream unwrap() const { return stream_; }
  operator cudaStream_t() const { return stream(); }
  operator Stream() const { return stream_; }

  Device device() const { return stream_.device(); }
  DeviceType device_type() const { return kCUDA; }
  DeviceIndex device_index() const { return stream_.device_index(); }
  StreamId id() const { return stream_.id(); }

  bool query() const { return stream_.query(); }
  bool is_capturing() const { return stream_.is_capturing(); }
  void synchronize() const { stream_.synchronize(); }
  int priority() const {
    return with_c10_errors([&] { return stream_.to_seamops().priority(); });
  }

  // The least and the greatest. HIP has one below the default, which PyTorch leaves out.
  static std::tuple<int, int> priority_range() {
    int least = 0;
    int greatest = 0;
    C10_CUDA_CHECK(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    return {0, std::max(greatest, 1 - max_compile_time_stream_priorities)};
  }

  StreamData3 pack3() const { return stream_.pack3(); }
  static CUDAStream unpack3(StreamId id, DeviceIndex index, DeviceType type) {
    return CUDAStream(Stream::unpack3(id, index, type));
  }

 private:
  Stream stream_;
};

inline CUDAStream getStreamFromPool(int priority, DeviceIndex device = -1) {
  priority = std::clamp(priority, 1 - max_compile_time_stream_priorities, 0);
  return CUDAStream(Stream(with_c10_errors(
      [&] { return seamops_runtime::Stream::from_pool(priority, index_or_current(device)); })));
}

inline CUDAStream getStreamFromPool(bool is_high_priority = false, DeviceIndex device = -1) {
  return getStreamFromPool(is_high_priority ? 1 - max_compile_time_stream_priorities : 0, device);
}

inline CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device) {
  return CUDAStream(Stream(seamops_runtime::Stream::external(stream, device)));
}

inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) {
  return CUDAStream(Stream(with_c10_errors(
      [&] { return seamops_runtime::Stream::default_on(index_or_current(device)); })));
}

inline CUDAStream getCurrentCUDAStream(DeviceIndex device = -1) {
  return CUDAStream(Stream(
      with_c10_errors([&] { return seamops_runtime::Stream::current(index_or_current(device)); })));
}

inline void setCurrentCUDAStream(CUDAStream stream) {
  with_c10_errors([&] { stream.unwrap().to_seamops().make_current(); });
}

inline std::ostream& operator<<(std::ostream& out, const CUDAStream& stream) {
  return out << stream.unwrap();
}

}  // namespace seamops_compat
}  // namespace c10::cuda

template <>
struct std::hash<c10::cuda::CUDAStream> {
  size_t operator()(c10::cuda::CUDAStream value) const noexcept { return value.unwrap().hash(); }
};
