// Copies from global to shared memory that hold no registers while they are in flight.
#pragma once

#include <cstdint>

#include "runtime/vendor.h"

namespace seamops::gpu {

// Both addresses are aligned to 16 bytes.
template <int kBytes>
SEAMOPS_DEVICE void start_copy(char* shared, const char* global) {
#pragma unroll
  for (int offset = 0; offset < kBytes; offset += 16) {
#if SEAMOPS_SM >= 80
    const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared + offset));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(global + offset)
                 : "memory");
#else
    *reinterpret_cast<uint4*>(shared + offset) = *reinterpret_cast<const uint4*>(global + offset);
#endif
  }
}

// Starts a line on its way to the L2 cache. Safe before await_predecessor(): nothing is read.
SEAMOPS_DEVICE void prefetch([[maybe_unused]] const char* global) {
#if SEAMOPS_SM > 0
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global) : "memory");
#endif
}

// The same for a span, whose address and size are multiples of 16, in one instruction or not at
// all.
SEAMOPS_DEVICE void prefetch([[maybe_unused]] const char* global, [[maybe_unused]] uint32_t bytes) {
#if SEAMOPS_SM >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
#endif
}

// After this, the thread may read what it has itself asked for.
SEAMOPS_DEVICE void await_copies() {
#if SEAMOPS_SM >= 80
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace seamops::gpu
