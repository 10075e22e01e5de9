// Two GPUs in host memory, linked in place of the vendor's library. A stream is a chain of
// futures, so its work really runs on other threads, where ThreadSanitizer sees any missing order.
// It has the vendor's rules on which device is current, and HIP's range of priorities.
#include <cuda_runtime_api.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <future>
#include <list>
#include <mutex>
#include <utility>

namespace {

constexpr int kDevices = 2;
constexpr size_t kMemoryBytes = size_t{1} << 30;

using Clock = std::chrono::steady_clock;
using Point = std::shared_future<Clock::time_point>;  // in a stream: when it was passed

bool is_passed(const Point& point) {
  return !point.valid() || point.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void await(const Point& point) {
  if (point.valid()) point.wait();
}

struct Stream {
  int device = 0;
  int priority = 0;
  Point end;
};

struct Event {
  int device;
  Point point;
};

struct Block {
  void* data;
  size_t bytes;
  const Stream* freed_on = nullptr;
  Point freed = {};
};

struct Machine {
  std::recursive_mutex mutex;
  std::list<Stream> streams{{0, 0, {}}, {1, 0, {}}};  // the default ones first
  std::array<std::list<Block>, kDevices> pools;
};

Machine machine;
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

Stream& stream_of(cudaStream_t stream) {
  const std::lock_guard lock(machine.mutex);
  return stream != nullptr ? *reinterpret_cast<Stream*>(stream)
                           : *std::next(machine.streams.begin(), current);
}

Event& event_of(cudaEvent_t event) { return *reinterpret_cast<Event*>(event); }

std::list<Block>& pool_of(cudaMemPool_t pool) { return *reinterpret_cast<std::list<Block>*>(pool); }

Point end_of(cudaStream_t stream) {
  const std::lock_guard lock(machine.mutex);
  return stream_of(stream).end;
}

cudaError_t enqueue(cudaStream_t handle, std::function<void()> work) {
  const std::lock_guard lock(machine.mutex);
  Stream& stream = stream_of(handle);
  if (stream.device != current) return fail(cudaErrorInvalidResourceHandle);
  stream.end =
      std::async(std::launch::async, [before = stream.end, work = std::move(work)]() mutable {
        await(std::exchange(before, {}));
        std::exchange(work, {})();
        return Clock::now();
      });
  return cudaSuccess;
}

template <class T, class Value>
cudaError_t answer(T* place, Value value) {
  *place = std::move(value);
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the vendors' names differ

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "fakeError"; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the fake refuses that";
}
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, 1); }

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current); }
cudaError_t cudaSetDevice(int device) {
  return device >= 0 && device < kDevices ? answer(&current, device) : fail(cudaErrorInvalidDevice);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return answer(can, device != peer);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  std::strncpy(properties->name, "Fake", sizeof properties->name);
  properties->warpSize = 64;
  properties->multiProcessorCount = 1;
  return answer(&properties->totalGlobalMem, kMemoryBytes);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 1;
  return answer(greatest, -1);
}
cudaError_t cudaDeviceSynchronize() {
  std::unique_lock lock(machine.mutex);
  const std::list<Stream> streams = machine.streams;
  lock.unlock();
  for (const Stream& stream : streams) {
    if (stream.device == current) await(stream.end);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int priority) {
  const std::lock_guard lock(machine.mutex);
  machine.streams.push_back({current, priority, {}});
  return answer(stream, reinterpret_cast<cudaStream_t>(&machine.streams.back()));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return answer(priority, stream_of(stream).priority);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return is_passed(end_of(stream)) ? cudaSuccess : fail(cudaErrorNotReady);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  await(end_of(stream));
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return enqueue(stream, [point = event_of(event).point] { await(point); });
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* context) {
  return enqueue(stream, [=] { function(context); });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return answer(event, reinterpret_cast<cudaEvent_t>(new Event{current, {}}));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event_of(event).device != stream_of(stream).device)
    return fail(cudaErrorInvalidResourceHandle);
  const cudaError_t status = enqueue(stream, [] {});
  event_of(event).point = end_of(stream);
  return status;
}
#ifndef USE_ROCM
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}
#endif
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return is_passed(event_of(event).point) ? cudaSuccess : fail(cudaErrorNotReady);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  await(event_of(event).point);
  return cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto elapsed = event_of(end).point.get() - event_of(start).point.get();
  return answer(milliseconds, std::chrono::duration<float, std::milli>(elapsed).count());
}

cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(data, byte, bytes); });
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return answer(pool, reinterpret_cast<cudaMemPool_t>(&machine.pools.at(properties->location.id)));
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*which*/,
                                    void* /*value*/) {
  return cudaSuccess;
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr /*reserved*/, void* value) {
  const std::lock_guard lock(machine.mutex);
  uint64_t bytes = 0;
  for (const Block& block : pool_of(pool)) bytes += block.bytes;
  return answer(static_cast<uint64_t*>(value), bytes);
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t /*bytes*/) {
  const std::lock_guard lock(machine.mutex);
  pool_of(pool).remove_if([](const Block& block) {
    const bool is_unused = block.freed_on != nullptr && is_passed(block.freed);
    if (is_unused) std::free(block.data);
    return is_unused;
  });
  return cudaSuccess;
}
// A block is reused as early as stream order allows.
cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  if (bytes > kMemoryBytes) return fail(cudaErrorMemoryAllocation);
  const std::lock_guard lock(machine.mutex);
  for (Block& block : pool_of(pool)) {
    if (block.bytes != bytes || block.freed_on == nullptr) continue;
    if (block.freed_on != &stream_of(stream) && !is_passed(block.freed)) continue;
    block.freed_on = nullptr;
    return answer(data, block.data);
  }
  pool_of(pool).push_back({std::malloc(bytes), bytes});
  return answer(data, pool_of(pool).back().data);
}
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const std::lock_guard lock(machine.mutex);
  for (Block& block : machine.pools.at(current)) {
    if (block.data != data) continue;
    block.freed_on = &stream_of(stream);
    return answer(&block.freed, end_of(stream));
  }
  return fail(cudaErrorInvalidValue);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
