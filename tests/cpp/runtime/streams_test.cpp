#include <barrier>
#include <set>
#include <thread>
#include <vector>

#include "support.h"

namespace seamops::runtime::test {
namespace {

using Streams = WithDevices<1>;
using Events = WithDevices<1>;

// What a reader copies while a writer is held back, and then let go.
template <class Order>
int byte_that_arrives(const Stream& writer, const Stream& reader, Order order) {
  const Buffer source = filled(1, writer);
  const Buffer target = filled(0, reader);
  Gate gate(writer);
  fill(source, 2, writer);
  const bool waits = order();
  copy(target, source, reader);
  if (waits) {
    EXPECT_FALSE(reader.is_done());
  } else {
    reader.synchronize();
  }
  gate.open();
  return last_byte(target, reader);
}

TEST_F(Events, HoldAnotherStreamBack) {
  const Stream writer = Stream::from_pool();
  const Stream reader = Stream::from_pool();
  EXPECT_EQ(byte_that_arrives(writer, reader, [] { return false; }), 1);
  const auto wait_for_event = [&] {
    Event written;
    written.record(writer);
    EXPECT_FALSE(written.is_done());
    reader.wait(written);
    return true;
  };
  EXPECT_EQ(byte_that_arrives(writer, reader, wait_for_event), 2);
}

TEST_F(Events, TimeWhatIsBetweenThem) {
  const Stream stream = Stream::from_pool();
  Event start(Event::kTiming);
  Event end(Event::kTiming | Event::kBlockingSync);
  EXPECT_THAT([&] { start.milliseconds_until(Event()); }, throws("made with timing"));
  EXPECT_THAT([&] { start.milliseconds_until(end); }, throws("must be recorded"));
  start.record(stream);
  start.synchronize();
  Gate gate(stream);
  end.record(stream);
  EXPECT_THAT([&] { start.milliseconds_until(end); }, throws("must be done"));
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  gate.open();
  end.synchronize();
  EXPECT_GE(start.milliseconds_until(end), 4);
}

TEST_F(Events, MoveTheirHandle) {
  Event first;
  first.record();
  auto* const native = first.native();
  Event second;
  second.record();
  second = std::move(first);
  EXPECT_EQ(second.native(), native);
  second.synchronize();
  EXPECT_TRUE(second.is_done());
}

TEST_F(Streams, ThePoolGoesRoundAndIgnoresTheDefaultStream) {
  std::set<NativeStream> seen;
  for (int i = 0; i < 100; ++i) seen.insert(Stream::from_pool().native());
  EXPECT_EQ(seen.size(), 32U);
  EXPECT_EQ(byte_that_arrives(Stream::from_pool(), Stream::default_on(), [] { return false; }), 1);
}

TEST_F(Streams, PrioritiesAreClampedToTheDevices) {
  int least = 0;
  int greatest = 0;
  SEAMOPS_CHECK(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  EXPECT_EQ(Stream::from_pool(-1).priority(), -1);
  EXPECT_EQ(Stream::from_pool(-1000).priority(), greatest);
  EXPECT_EQ(Stream::from_pool(1000).priority(), least);
}

TEST_F(Streams, AnExternalOneCarriesWorkAndStaysItsOwners) {
  cudaStream_t native = nullptr;
  SEAMOPS_CHECK(cudaStreamCreateWithFlags(&native, cudaStreamNonBlocking));
  {
    const StreamGuard guard(Stream::external(native, 0));
    EXPECT_EQ(Stream::current().native(), native);
    const Stream reader = Stream::from_pool();
    const auto wait_for_stream = [&] {
      reader.wait(Stream::current());
      return true;
    };
    EXPECT_EQ(byte_that_arrives(Stream::current(), reader, wait_for_stream), 2);
  }
  EXPECT_EQ(cudaStreamDestroy(native), cudaSuccess);
}

TEST_F(Streams, EightThreadsEachHaveTheirOwnCurrentOne) {
  constexpr int kThreads = 8;
  const StreamGuard outer(Stream::from_pool());
  const Stream mine = Stream::current();
  std::barrier meeting(kThreads);
  {
    std::vector<std::jthread> threads(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) {
      threads[thread] = std::jthread([&, thread] {
        EXPECT_EQ(Stream::current(), Stream::default_on());
        const Stream own = Stream::from_pool();
        const StreamGuard guard(own);
        meeting.arrive_and_wait();
        const Buffer result = filled(0);
        for (int round = 1; round <= 20; ++round) {
          const Buffer scratch(result.size());
          fill(scratch, thread * 20 + round);
          copy(result, scratch);
        }
        EXPECT_EQ(last_byte(result, own), thread * 20 + 20);
        EXPECT_EQ(Stream::current(), own);
      });
    }
  }
  EXPECT_EQ(Stream::current(), mine);
}

TEST_F(Streams, AGuardUnwindsOnAnException) {
  const Buffer buffer = filled(1);
  const Stream held = Stream::from_pool();
  Gate gate(held);
  const auto fail_inside = [&] {
    const StreamGuard guard(held);
    fill(buffer, 2);
    throw std::runtime_error("inside");
  };
  EXPECT_THAT(fail_inside, throws<std::runtime_error>("inside"));
  EXPECT_EQ(last_byte(buffer), 1);
  gate.open();
  EXPECT_EQ(last_byte(buffer, held), 2);
}

}  // namespace
}  // namespace seamops::runtime::test
