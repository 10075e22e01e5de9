// A checked call, in the form that kernels want. A Q head and a token's KV are both *rows*: a
// *front*, and then a *tail* of R elements that *turn*, which is to say that RoPE rotates them.
#pragma once

#include <cstdint>

#include "cpu/isa.h"
#include "ops/attention/plan.h"
#include "seamops/runtime/stream.h"

namespace seamops::mla {

using attention::HeadGamma;
using attention::HeadNorm;
using attention::Place;
using attention::Token;

// Kernels stage a row in a buffer of fixed size.
inline constexpr int kMaxWidth = attention::kMaxValueWidth;
inline constexpr int kMaxTail = attention::kMaxHeadWidth;

// Where a row's front or its tail goes.
struct Destination : View<4> {  // block, row, head, element
  bool is_copy = false;         // of the source's bits
};

struct Rows {
  int32_t heads = 0;  // 0 when there is nothing to do
  int32_t front_width = 0;
  int32_t width = 0;
  // How many elements, from the first: none, the front's, or all.
  int32_t normed = 0;
  int32_t quantized = 0;
  bool paged = false;
  bool in_place = false;
  HeadNorm norm;
  HeadGamma gamma;
  View<3> source;  // token, head, element
  Destination front;
  Destination tail;
};

struct Turn {
  View<2> table;  // absent where the tail does not turn
  int32_t pairs = 0;
  // Whether a pair's members are neighbours, or else half a tail apart.
  bool reads_adjacent = true;
  bool writes_adjacent = true;
  float direction = 1;
};

// Of the KV row.
struct Store {
  Quantizer quantizer;
  int32_t block = 1;   // elements under one scale
  int32_t blocks = 0;  // in a row
  int32_t spare = 0;   // places after its scales, which are zeroed
  const float* given_scale = nullptr;
  View<3> scales;  // block, row, scale

  SEAMOPS_INLINE float load_given_scale() const {
    return given_scale != nullptr ? *given_scale : 1;
  }
};

struct Plan {
  static constexpr int kKv = 0;
  static constexpr int kQ = 1;

  attention::Tokens tokens;
  WideDivisor block_size;
  Turn turn;
  Store store;
  Rows rows[2];

  // The row is negative for a token that writes nothing.
  SEAMOPS_INLINE Place place_of(const Rows& which, int64_t t, const Token& token) const {
    if (!which.paged) return {0, t};
    if (token.slot < 0) return {0, -1};
    const auto [block, row] = block_size.divide(token.slot);
    return {block, row};
  }
};

// mla_cpu.cpp
template <cpu::Isa isa>
void run_cpu_kernel(const Plan& plan);

// held.cu. It says no to a plan that is past its limits.
bool try_launch_held(const Plan& plan, const runtime::Stream& stream, FaultSink faults);

// staged.cu
void launch_staged(const Plan& plan, const runtime::Stream& stream, FaultSink faults);

}  // namespace seamops::mla
