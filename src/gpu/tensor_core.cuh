// 16-bit matrix tiles on NVIDIA's tensor cores, from sm_80 on. A whole warp makes each call.
// Elsewhere these do nothing, and has_tensor_cores() sends the work to a portable kernel.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "gpu/launch.cuh"

namespace seamops::gpu {

inline bool has_tensor_cores(const runtime::DeviceProperties& device) {
  return running_architecture(device) >= 80;
}

// A 16 x 16 tile as four 8 x 8 quarters: top left, bottom left, top right, bottom right.
struct Tile {
  uint32_t quarter[4];
};

// Lane i gives the shared-memory address of row i % 16, from column 8 * (i / 16).
template <bool kForRightOperand>
SEAMOPS_DEVICE Tile load_tile([[maybe_unused]] const char* row) {
  Tile tile{};
#if SEAMOPS_SM >= 80
  auto& [a, b, c, d] = tile.quarter;
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (kForRightOperand) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(address)
                 : "memory");
  }
#endif
  return tile;
}

// Adds `left` times eight columns (`half` 0 or 1) of `right`. Lane i holds columns 2 * (i % 4) and
// the next, of row i / 4 in `top` and of row i / 4 + 8 in `bottom`.
template <class T>
SEAMOPS_DEVICE void multiply_add([[maybe_unused]] const Tile& left,
                                 [[maybe_unused]] const Tile& right, [[maybe_unused]] int half,
                                 [[maybe_unused]] float* top, [[maybe_unused]] float* bottom) {
#if SEAMOPS_SM >= 80
#define SEAMOPS_MMA(type)                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                    \
      ".f32 "                                                                                   \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])                            \
      : "r"(left.quarter[0]), "r"(left.quarter[1]), "r"(left.quarter[2]), "r"(left.quarter[3]), \
        "r"(right.quarter[2 * half]), "r"(right.quarter[2 * half + 1]))
  if constexpr (std::is_same_v<T, BFloat16>) {
    SEAMOPS_MMA("bf16");
  } else {
    SEAMOPS_MMA("f16");
  }
#undef SEAMOPS_MMA
#endif
}

}  // namespace seamops::gpu
