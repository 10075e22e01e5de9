#include "support.h"

namespace seamops::runtime::test {
namespace {

using Devices = WithDevices<1>;
using TwoDevices = WithDevices<2>;

TEST(AnyMachine, ADeviceThatIsNotThereIsNamed) {
  EXPECT_EQ(device_count() == 0, !why_no_devices().empty());
  EXPECT_THAT([] { DeviceGuard guard(device_count()); }, throws("there is no gpu:"));
  EXPECT_THAT([] { properties(-1); }, throws("there is no gpu:-1"));
  EXPECT_THAT([] { Stream::from_pool(0, 1000); }, throws("there is no gpu:1000"));
}

TEST(AnyMachine, WhatIsEmptyNeedsNoDevice) {
  Event event(Event::kTiming);
  EXPECT_TRUE(event.is_done());
  event.synchronize();
  const Stream stream = Stream::external(nullptr, 0);
  stream.wait(event);
  EXPECT_EQ(event.native(), nullptr);
  EXPECT_EQ(Buffer(0, stream).data(), nullptr);
}

TEST(AnyMachine, AnErrorHasTheVendorsTextTheCallAndItsPlace) {
  const std::string place = "devices_test.cpp:" + std::to_string(__LINE__ + 2);
  try {
    SEAMOPS_CHECK(cudaSetDevice(1000));
    FAIL() << "nothing was thrown";
  } catch (const Error& error) {
    const auto code = static_cast<cudaError_t>(error.vendor_code());
    EXPECT_EQ(code, cudaSetDevice(1000));
    EXPECT_EQ(error.status(), SEAMOPS_DEVICE_ERROR);
    if (device_count() > 0) {
      EXPECT_THAT(error.what(), testing::HasSubstr(cudaGetErrorString(code)));
    }
    EXPECT_THAT(error.what(), testing::HasSubstr(cudaGetErrorName(code)));
    EXPECT_THAT(error.what(), testing::HasSubstr("SetDevice(1000) at "));
    EXPECT_THAT(error.what(), testing::HasSubstr(place));
  }
  static_cast<void>(cudaGetLastError());
}

TEST(NoDevice, EverythingElseNamesTheCause) {
  if (device_count() > 0) GTEST_SKIP() << "needs a machine with no GPU";
  EXPECT_THAT(current_device, throws(why_no_devices()));
  EXPECT_THAT([] { Stream::current(); }, throws(why_no_devices()));
  EXPECT_THAT([] { Event().record(); }, throws(why_no_devices()));
  EXPECT_THAT([] { Buffer buffer(1); }, throws(why_no_devices()));
}

TEST_F(Devices, HaveProperties) {
  const DeviceProperties& first = properties(0);
  EXPECT_FALSE(first.name.empty());
  EXPECT_THAT(first.warp_size, testing::AnyOf(32, 64));
  EXPECT_GT(first.multiprocessors, 0);
  EXPECT_GT(first.memory_bytes, first.max_shared_bytes);
  EXPECT_FALSE(can_access_peer(0, 0));
}

TEST_F(TwoDevices, AGuardPutsBackWhatItFoundEvenIfThatWasChangedInside) {
  {
    const DeviceGuard outer(1);
    EXPECT_EQ(current_device(), 1);
    {
      const DeviceGuard inner(1);
      set_current_device(0);
    }
    EXPECT_EQ(current_device(), 1);
    EXPECT_EQ(std::async(std::launch::async, current_device).get(), 0);
  }
  EXPECT_EQ(current_device(), 0);
}

TEST_F(TwoDevices, EachHasItsOwnCurrentStream) {
  const Stream second = Stream::from_pool(0, 1);
  EXPECT_EQ(current_device(), 0);
  {
    const StreamGuard guard(second);
    EXPECT_EQ(current_device(), 1);
    EXPECT_EQ(Stream::current(), second);
    EXPECT_EQ(Stream::current(0), Stream::default_on(0));
  }
  EXPECT_EQ(current_device(), 0);
  EXPECT_EQ(Stream::current(1), Stream::default_on(1));
}

TEST_F(TwoDevices, AnotherDevicesDefaultStreamIsNotTheCurrentOnes) {
  const Gate gate(Stream::default_on(1));
  EXPECT_FALSE(Stream::default_on(1).is_done());
  Stream::default_on(0).synchronize();
}

TEST_F(TwoDevices, AnEventStaysOnItsDeviceButOrdersAnother) {
  const Stream here = Stream::from_pool(0, 0);
  const Stream there = Stream::from_pool(0, 1);
  const Buffer source = filled(1, there);
  const Buffer target = filled(0, here);
  Gate gate(there);
  fill(source, 2, there);
  Event written;
  written.record(there);
  EXPECT_EQ(written.device(), 1);
  EXPECT_THAT([&] { written.record(here); }, throws("expected gpu:1"));
  here.wait(written);
  copy(target, source, here);
  EXPECT_FALSE(here.is_done());
  gate.open();
  EXPECT_EQ(last_byte(target, here), 2);
}

}  // namespace
}  // namespace seamops::runtime::test
