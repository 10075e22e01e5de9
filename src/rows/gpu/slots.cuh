// Access to a thread's slots, which are its vectors of a row (held_threads.cuh), and reductions of
// all of them at once.
#pragma once

#include "rows/gpu/threads.cuh"

namespace seamops::rows {

// These copy by words, since a compiler takes a cast of so many bytes through local memory.
template <int kCount, class T, int kAll>
SEAMOPS_DEVICE gpu::Packed<T, kCount> get_slot(const gpu::Packed<T, kAll>& all, int slot) {
  constexpr int kWords = sizeof(T) * kCount / 4;
  gpu::Packed<T, kCount> one;
#pragma unroll
  for (int i = 0; i < kWords; ++i) one.word[i] = all.word[slot * kWords + i];
  return one;
}

template <class T, int kAll, int kCount>
SEAMOPS_DEVICE void set_slot(gpu::Packed<T, kAll>& all, int slot,
                             const gpu::Packed<T, kCount>& one) {
  constexpr int kWords = sizeof(T) * kCount / 4;
#pragma unroll
  for (int i = 0; i < kWords; ++i) all.word[slot * kWords + i] = one.word[i];
}

template <int kAll>
SEAMOPS_DEVICE void set_slot(gpu::Floats<kAll>& all, int slot, const gpu::Floats<>& one) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) all[slot * kVector + i] = one[i];
}

// The slot whose result reduce_slots leaves in this lane. It is its own inverse.
template <int kSlots>
SEAMOPS_DEVICE int slot_of_lane(int lane) {
  static_assert(kSlots == 1 || kSlots == 2 || kSlots == 4);
  return kSlots == 4 ? (lane & 1) << 1 | (lane >> 1 & 1) : lane & (kSlots - 1);
}

// Reduces each slot over a subwarp of 2^bits lanes, which are at least kSlots, neighbours first. At
// each of the first steps a lane hands half of its slots to its neighbour, so all the slots
// together take few more shuffles than one.
template <int kMask = 1, class Value, int kSlots, class Combine>
SEAMOPS_DEVICE Value reduce_slots(const Value (&values)[kSlots], int bits, Combine combine) {
  if constexpr (kSlots == 1) {
    return reduce_in_subwarp<kMask>(values[0], bits, combine);
  } else {
    const bool is_upper = (threadIdx.x & kMask) != 0;
    Value kept[kSlots / 2];
#pragma unroll
    for (int i = 0; i < kSlots / 2; ++i) {
      const Value low = values[i];
      const Value high = values[kSlots / 2 + i];
      kept[i] = combine(is_upper ? high : low, shuffle_xor(is_upper ? low : high, kMask));
    }
    return reduce_slots<2 * kMask>(kept, bits, combine);
  }
}

// Combines what reduce_slots left in the lanes, neighbouring slots first.
template <int kSlots, class Value, class Combine>
SEAMOPS_DEVICE Value combine_slots(Value value, Combine combine) {
#pragma unroll
  for (int mask = kSlots / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

SEAMOPS_DEVICE uint32_t low_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
SEAMOPS_DEVICE uint32_t high_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

// In each slot, from sixteen consecutive 16-bit elements to the even ones and the odd ones.
template <class T, int kCount>
SEAMOPS_DEVICE void deinterleave(gpu::Packed<T, kCount>& first, gpu::Packed<T, kCount>& second) {
  const Pair<gpu::Packed<T, kCount>> in{first, second};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const uint32_t* const pair = (i % 4 < 2 ? in.first : in.second).word + i / 4 * 4 + i % 2 * 2;
    first.word[i] = low_halves(pair[0], pair[1]);
    second.word[i] = high_halves(pair[0], pair[1]);
  }
}

template <class T, int kCount>
SEAMOPS_DEVICE void interleave(gpu::Packed<T, kCount>& first, gpu::Packed<T, kCount>& second) {
  const Pair<gpu::Packed<T, kCount>> in{first, second};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    uint32_t* const pair = (i % 4 < 2 ? first : second).word + i / 4 * 4 + i % 2 * 2;
    pair[0] = low_halves(in.first.word[i], in.second.word[i]);
    pair[1] = high_halves(in.first.word[i], in.second.word[i]);
  }
}

}  // namespace seamops::rows
