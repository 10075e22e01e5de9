// Buffers come from a pool of the vendor's stream-ordered allocator. One that other streams use is
// freed on a stream that does nothing else, so that its own stream need not wait for them.
#include "seamops/runtime/buffer.h"

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <vector>

#include "runtime/per_device.h"
#include "runtime/relaxed_capture.h"
#include "runtime/status.h"

namespace seamops::runtime {
namespace {

struct Memory {
  explicit Memory(int device) {
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    SEAMOPS_VENDOR(MemPoolProps) properties{};
    properties.allocType = SEAMOPS_VENDOR(MemAllocationTypePinned);
    properties.location.type = SEAMOPS_VENDOR(MemLocationTypeDevice);
    properties.location.id = device;
    SEAMOPS_CHECK(SEAMOPS_VENDOR(MemPoolCreate)(&pool, &properties));
    uint64_t keep = UINT64_MAX;
    SEAMOPS_CHECK(SEAMOPS_VENDOR(MemPoolSetAttribute)(
        pool, SEAMOPS_VENDOR(MemPoolAttrReleaseThreshold), &keep));
    // Or the driver would stall a stream to give it memory that another has yet to free.
    int stall = 0;
    SEAMOPS_CHECK(SEAMOPS_VENDOR(MemPoolSetAttribute)(
        pool, SEAMOPS_VENDOR(MemPoolReuseAllowInternalDependencies), &stall));
    SEAMOPS_CHECK(SEAMOPS_VENDOR(StreamCreateWithFlags)(&frees, SEAMOPS_VENDOR(StreamNonBlocking)));
  }

  SEAMOPS_VENDOR(MemPool_t) pool = nullptr;
  NativeStream frees = nullptr;
};

}  // namespace

class Buffer::Allocation {
 public:
  Allocation(size_t size, const Stream& stream)
      : bytes(size), own_(stream), is_in_graph_(stream.is_capturing()) {
    const DeviceGuard guard(stream.device());
    const RelaxedCapture relaxed;
    const Memory& memory = per_device<Memory>(stream.device());
    const auto allocate = [&] {
      const vendor::Status status =
          SEAMOPS_VENDOR(MallocFromPoolAsync)(&data, bytes, memory.pool, stream.native());
      // The pool keeps what a failed attempt took, which may be all of the device's memory.
      if (!succeeded(status) && !is_in_graph_) release_unused_memory(stream.device());
      return status;
    };
    // The first attempt's wait lets frees that were under way make room for the second.
    if (!succeeded(allocate())) SEAMOPS_CHECK(allocate());
  }

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  ~Allocation() {
    try {
      free();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then it is never reused
    }
  }

  void record(const Stream& stream) {
    const std::lock_guard lock(mutex_);
    if (stream != own_ && std::ranges::find(others_, stream) == others_.end())
      others_.push_back(stream);
  }

  void* data = nullptr;
  const size_t bytes;

 private:
  void free() const {
    const bool capturing =
        own_.is_capturing() || std::ranges::any_of(others_, &Stream::is_capturing);
    // The graph may use it on every replay, and cannot free what it did not allocate.
    if (capturing && !is_in_graph_) return;

    const int device = own_.device();
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    // A capture has to end with every stream joined to its first.
    const Stream last = others_.empty() || capturing
                            ? own_
                            : Stream::external(per_device<Memory>(device).frees, device);
    last.wait(own_);
    for (const Stream& other : others_) last.wait(other);
    SEAMOPS_CHECK(SEAMOPS_VENDOR(FreeAsync)(data, last.native()));
  }

  Stream own_;
  bool is_in_graph_;
  std::mutex mutex_;
  std::vector<Stream> others_;
};

Buffer::Buffer() noexcept = default;

Buffer::Buffer(size_t bytes, const Stream& stream)
    : allocation_(bytes > 0 ? std::make_unique<Allocation>(bytes, stream) : nullptr) {}

Buffer::~Buffer() = default;
Buffer::Buffer(Buffer&& other) noexcept = default;
Buffer& Buffer::operator=(Buffer&& other) noexcept = default;

void* Buffer::data() const noexcept { return allocation_ ? allocation_->data : nullptr; }

size_t Buffer::size() const noexcept { return allocation_ ? allocation_->bytes : 0; }

void Buffer::record_stream(const Stream& stream) {
  if (allocation_) allocation_->record(stream);
}

size_t reserved_bytes(int device) {
  uint64_t bytes = 0;
  SEAMOPS_CHECK(SEAMOPS_VENDOR(MemPoolGetAttribute)(
      per_device<Memory>(device).pool, SEAMOPS_VENDOR(MemPoolAttrReservedMemCurrent), &bytes));
  return bytes;
}

void release_unused_memory(int device) {
  synchronize(device);
  SEAMOPS_CHECK(SEAMOPS_VENDOR(MemPoolTrimTo)(per_device<Memory>(device).pool, 0));
}

}  // namespace seamops::runtime
