#include "gpu/sort.h"
#include "runtime/status.h"
#include "seamops/runtime/device.h"

#ifdef SEAMOPS_WITH_HIP
#include <rocprim/device/device_radix_sort.hpp>
#else
#include <cub/device/device_radix_sort.cuh>
#endif

namespace seamops::gpu {
namespace {

// With no scratch memory, it only sets `scratch_bytes`.
template <class Key>
int run(const SortBuffers<Key>& buffers, int32_t count, int bits, void* scratch,
        size_t& scratch_bytes, vendor::Stream stream) {
#ifdef SEAMOPS_WITH_HIP
  rocprim::double_buffer<Key> keys(buffers.keys[0], buffers.keys[1]);
  rocprim::double_buffer<int32_t> values(buffers.values[0], buffers.values[1]);
  SEAMOPS_CHECK(
      rocprim::radix_sort_pairs(scratch, scratch_bytes, keys, values, count, 0, bits, stream));
  return keys.current() == buffers.keys[0] ? 0 : 1;
#else
  cub::DoubleBuffer<Key> keys(buffers.keys[0], buffers.keys[1]);
  cub::DoubleBuffer<int32_t> values(buffers.values[0], buffers.values[1]);
  SEAMOPS_CHECK(cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, values, count, 0,
                                                bits, stream));
  return keys.selector;
#endif
}

}  // namespace

template <class Key>
size_t sort_scratch_bytes(int device, int32_t count, int bits) {
  const runtime::DeviceGuard guard(device);
  size_t bytes = 0;
  run<Key>({}, count, bits, nullptr, bytes, nullptr);
  return bytes;
}

template <class Key>
int sort_pairs(const SortBuffers<Key>& buffers, int32_t count, int bits, void* scratch,
               size_t scratch_bytes, const runtime::Stream& stream) {
  return run(buffers, count, bits, scratch, scratch_bytes, stream.native());
}

template size_t sort_scratch_bytes<uint32_t>(int, int32_t, int);
template size_t sort_scratch_bytes<uint64_t>(int, int32_t, int);
template int sort_pairs(const SortBuffers<uint32_t>&, int32_t, int, void*, size_t,
                        const runtime::Stream&);
template int sort_pairs(const SortBuffers<uint64_t>&, int32_t, int, void*, size_t,
                        const runtime::Stream&);

}  // namespace seamops::gpu
