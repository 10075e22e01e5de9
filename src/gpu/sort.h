// A stable device-wide radix sort, from CUB or rocPRIM. It is slow to compile, so it has one file.
#pragma once

#include <cstddef>
#include <cstdint>

#include "seamops/runtime/stream.h"

namespace seamops::gpu {

// Two arrays of each. The input is in the first, and both are overwritten.
template <class Key>
struct SortBuffers {
  Key* keys[2];
  int32_t* values[2];
};

// Key is uint32_t or uint64_t, of which the low `bits` count.
template <class Key>
size_t sort_scratch_bytes(int device, int32_t count, int bits);

// Returns which of the two arrays the result is in.
template <class Key>
int sort_pairs(const SortBuffers<Key>& buffers, int32_t count, int bits, void* scratch,
               size_t scratch_bytes, const runtime::Stream& stream);

}  // namespace seamops::gpu
