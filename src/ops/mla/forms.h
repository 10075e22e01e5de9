// How held.cu deals out its blocks, and the cache formats for which it has a kernel with pinned
// options (core/pins.h).
#pragma once

#include <bit>

#include "core/pins.h"
#include "ops/mla/plan.h"

namespace seamops::mla {

struct Tiling {
  uint32_t kv_blocks;
  uint32_t row_blocks;  // with those of KV
  uint32_t blocks;      // with those of whole rows
  Divisor heads;        // of Q
  Divisor batches;      // of a few heads, in a token; neighbouring ones take neighbouring heads
  Divisor vectors;      // that are touched in a Q head
  int first_column;     // of those
  int block_bits;       // a quantised block has 2 to this power elements
};

// A released model's cache, for which the kernel has an instance with every option pinned. Its
// rows are bf16, with a tail of 64 elements in adjacent pairs.
struct Form {
  int front_width;
  int quantized = 0;
  unsigned block = 1;
  DType codes = DType::none;
  DType scales = DType::none;
};

inline constexpr int kUsualTail = 64;
inline constexpr int kV3Latent = 512;  // Q's heads have no norm
inline constexpr int kV4Latent = 448;  // Q's heads are as wide as the KV row, and may have a norm

inline constexpr Form kForms[] = {
    {kV3Latent},                                                            // plain
    {kV3Latent, kV3Latent, 128, DType::e4m3fn, DType::float32},             // fp8-656
    {kV4Latent, kV4Latent, 64, DType::e4m3fn, DType::e8m0},                 // fp8-584
    {kV4Latent, kV4Latent + kUsualTail, 32, DType::e4m3fn, DType::e8m0},    // fp8-528
    {kV4Latent, kV4Latent + kUsualTail, 16, DType::e2m1x2, DType::e4m3fn},  // fp4-288
};

// Returns whether the call has that form.
template <int kIndex>
SEAMOPS_INLINE bool pin(Plan& plan, Tiling& tiling) {
  constexpr Form kForm = kForms[kIndex];
  Pins pins;
  pins.either(plan.tokens.axes, 0, 1);
  pins(plan.tokens.starts.dtype, DType::none);
  pins.either(plan.turn.pairs, 0, kUsualTail / 2);
  pins(plan.turn.reads_adjacent, true);
  pins(plan.turn.writes_adjacent, true);
  pins(plan.turn.direction, 1);
  pins.only_if(plan.turn.table.dtype != DType::float16);
  plan.turn.table.dtype =
      plan.turn.table.dtype == DType::float32 ? DType::float32 : DType::bfloat16;

  Rows& kv = plan.rows[Plan::kKv];
  pins(kv.source.dtype, DType::bfloat16);
  pins(kv.front_width, kForm.front_width);
  pins(kv.width, kForm.front_width + kUsualTail);
  pins(kv.quantized, kForm.quantized);
  pins.either(kv.normed, 0, kForm.front_width == kV3Latent ? kV3Latent : kV4Latent + kUsualTail);
  pins.either(kv.gamma.dtype, DType::none, DType::bfloat16);
  pins(kv.paged, true);
  if (kForm.quantized == 0) {
    pins(kv.front.dtype, DType::bfloat16);
    pins(plan.store.spare, 0);
  }
  if (kForm.quantized <= kForm.front_width) pins(kv.tail.dtype, DType::bfloat16);
  if (kForm.quantized > 0) {
    Quantizer& quantizer = plan.store.quantizer;
    pins.to_format(quantizer, kForm.codes, kForm.scales);
    if (kForm.scales == DType::float32) {
      pins.either(quantizer.rule, ScaleRule::amax, ScaleRule::power_of_two);
    } else {
      pins(quantizer.rule,
           kForm.scales == DType::e8m0 ? ScaleRule::power_of_two : ScaleRule::two_level);
    }
    if (kForm.scales != DType::e4m3fn) pins(plan.store.given_scale, nullptr);
    pins(tiling.block_bits, std::countr_zero(kForm.block));
  }

  Rows& q = plan.rows[Plan::kQ];
  if (kForm.front_width == kV3Latent) {
    pins(tiling.row_blocks, tiling.kv_blocks);
    return pins.hold();
  }
  // These matter only to heads that are normed.
  Pins normed;
  normed(q.normed, kV4Latent + kUsualTail);
  normed(q.gamma.dtype, DType::none);
  normed(q.quantized, 0);
  normed(q.paged, false);
  normed(q.front.dtype, DType::bfloat16);
  normed(q.tail.dtype, DType::bfloat16);
  normed(q.front.is_copy, false);
  normed(q.tail.is_copy, false);
  Pins widths;
  widths(q.front_width, kV4Latent);
  widths(q.width, kV4Latent + kUsualTail);
  return pins.hold() && (q.heads == 0 || widths.hold()) &&
         (tiling.row_blocks == tiling.kv_blocks || normed.hold());
}

}  // namespace seamops::mla
