#include <thread>
#include <vector>

#include "support.h"

namespace seamops::runtime::test {
namespace {

using Buffers = WithDevices<1>;
using BuffersOnTwoDevices = WithDevices<2>;

// A buffer of ones is freed while a reader is held back, and its stream fills a new one with twos.
int byte_read_after_free(const Stream& own, const Stream& reader, bool recorded) {
  release_unused_memory(own.device());
  const Buffer target = filled(0, reader);
  Buffer source = filled(1, own);
  Gate gate(reader);
  copy(target, source, reader);
  if (recorded) source.record_stream(reader);
  source = Buffer();
  const Buffer next = filled(2, own);
  gate.open();
  return last_byte(target, reader);
}

TEST_F(Buffers, AreNotReusedWhileARecordedStreamReads) {
  EXPECT_EQ(byte_read_after_free(Stream::from_pool(), Stream::from_pool(), false), 2);
  EXPECT_EQ(byte_read_after_free(Stream::from_pool(), Stream::from_pool(), true), 1);
}

TEST_F(BuffersOnTwoDevices, AreNotReusedWhileAnotherDeviceReads) {
  EXPECT_EQ(byte_read_after_free(Stream::from_pool(0, 1), Stream::from_pool(0, 0), true), 1);
}

TEST_F(Buffers, AreReusedOnceEveryStreamHasPassed) {
  constexpr size_t kBytes = size_t{64} << 20;
  release_unused_memory();
  const size_t before = reserved_bytes();
  const Stream own = Stream::from_pool();
  const Stream other = Stream::from_pool();
  for (int round = 0; round < 20; ++round) {
    Buffer(kBytes, own).record_stream(other);
    synchronize(0);
  }
  EXPECT_GE(reserved_bytes(), kBytes);
  EXPECT_LE(reserved_bytes(), before + 2 * kBytes);
  release_unused_memory();
  EXPECT_EQ(reserved_bytes(), before);
}

TEST_F(Buffers, TakeRecordsFromManyThreads) {
  Buffer shared = filled(7);
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const Stream stream = Stream::from_pool();
      shared.record_stream(stream);
      EXPECT_EQ(last_byte(shared, stream), 7);
    });
  }
}

TEST_F(Buffers, TooLargeAnAllocationLeavesTheDeviceUsable) {
  const size_t too_much = 2 * properties(0).memory_bytes;
  EXPECT_THAT([&] { Buffer buffer(too_much); },
              throws(cudaGetErrorString(cudaErrorMemoryAllocation)));
  EXPECT_LT(reserved_bytes(), too_much / 100);
  EXPECT_EQ(last_byte(filled(3)), 3);
}

}  // namespace
}  // namespace seamops::runtime::test
