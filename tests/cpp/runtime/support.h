// Helpers that show the order of work on streams by what data arrives.
#pragma once

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <string>

#include "seamops/runtime.h"

namespace seamops::runtime::test {

template <int kDevices>
class WithDevices : public testing::Test {
 protected:
  void SetUp() override {
    if (device_count() == 0) GTEST_SKIP() << "needs a GPU: " << why_no_devices();
    if (device_count() < kDevices) GTEST_SKIP() << "needs " << kDevices << " GPUs";
  }
};

// Holds a stream's later work back until it is opened. If the host waits for that work first, the
// gate gives way after a while, and the test fails.
class Gate {
 public:
  explicit Gate(const Stream& stream) : stream_(stream) {
    const DeviceGuard guard(stream.device());
    SEAMOPS_CHECK(cudaLaunchHostFunc(stream.native(), hold, this));
  }
  ~Gate() {
    open();
    const DeviceGuard guard(stream_.device());
    EXPECT_EQ(cudaStreamSynchronize(stream_.native()), cudaSuccess);
  }

  void open() {
    if (!std::exchange(is_open_, true)) opening_.set_value();
  }

 private:
  static void hold(void* gate) {
    const auto status = static_cast<Gate*>(gate)->opened_.wait_for(std::chrono::seconds(10));
    EXPECT_EQ(status, std::future_status::ready) << "something waited for a closed gate";
  }

  Stream stream_;
  std::promise<void> opening_;
  std::future<void> opened_ = opening_.get_future();
  bool is_open_ = false;
};

inline void fill(const Buffer& buffer, int byte, const Stream& stream = Stream::current()) {
  const DeviceGuard guard(stream.device());
  SEAMOPS_CHECK(cudaMemsetAsync(buffer.data(), byte, buffer.size(), stream.native()));
}

inline void copy(const Buffer& to, const Buffer& from, const Stream& stream = Stream::current()) {
  const DeviceGuard guard(stream.device());
  SEAMOPS_CHECK(
      cudaMemcpyAsync(to.data(), from.data(), to.size(), cudaMemcpyDefault, stream.native()));
}

// Waits for `stream` alone.
inline int last_byte(const Buffer& buffer, const Stream& stream = Stream::current()) {
  const DeviceGuard guard(stream.device());
  unsigned char byte = 0;
  const char* last = static_cast<const char*>(buffer.data()) + buffer.size() - 1;
  SEAMOPS_CHECK(cudaMemcpyAsync(&byte, last, 1, cudaMemcpyDeviceToHost, stream.native()));
  stream.synchronize();
  return byte;
}

// Ready for any stream.
inline Buffer filled(int byte, const Stream& stream = Stream::current()) {
  Buffer buffer(size_t{1} << 20, stream);
  fill(buffer, byte, stream);
  stream.synchronize();
  return buffer;
}

template <class Exception = Error>
auto throws(const std::string& text) {
  return testing::ThrowsMessage<Exception>(testing::HasSubstr(text));
}

}  // namespace seamops::runtime::test
