// How the dispatch kernels share out their work. A warp takes a span of one token's columns, and
// the same span of a few output rows. Half of its lanes find the token's rows, while the other half
// find which of those few are padding. The warp reads the span once and writes it to all the
// token's rows, and sends zeros the same way to the padding.
#pragma once

#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/tasks.cuh"
#include "ops/moe/dispatch.h"

namespace seamops::moe {

using gpu::kWarp;
using gpu::Packed;

inline constexpr int kHalf = kWarp / 2;

// Some rows, each known to one of `lanes`.
struct Targets {
  uint32_t lanes;
  int64_t row;

  template <class Body>
  SEAMOPS_DEVICE void for_each(Body body) const {
    for (uint32_t left = lanes; left != 0;) body(vendor::shuffle(row, gpu::take_first(left)));
  }
};

// A *share* is a token, if there is one left, and `rows_each` rows.
struct Shares {
  gpu::Spans spans;
  int64_t tasks;
  int rows_each;

  Shares(const DispatchPlan& plan, const gpu::Spans& cut) : spans(cut) {
    const int64_t shares = greater(plan.tokens, ceil_div<int64_t>(plan.rows(), kHalf));
    tasks = spans.tasks(shares);
    rows_each = static_cast<int>(ceil_div(plan.rows(), greater<int64_t>(shares, 1)));
  }

  // Calls `send(targets, is_padding)` for the token's rows, and last for the padding.
  template <class Send>
  SEAMOPS_DEVICE void for_each_targets(const DispatchPlan& plan, const gpu::Span& span,
                                       const FaultSink& faults, Send send) const {
    const Side side = gpu::lane() < kHalf ? kChoices : kRows;
    const int64_t entries_each = side == kChoices ? plan.top_k : rows_each;
    for (int64_t first = greater<int64_t>(plan.top_k - 1, 0) / kHalf * kHalf; first >= 0;
         first -= kHalf) {
      const int64_t own = first + gpu::lane() % kHalf;
      const int64_t entry = span.row * entries_each + own;
      const bool present = own < entries_each && entry < plan.links[side].count;
      const Link link = present ? plan.follow(side, entry) : Link{};
      if (link.fault && span.first == 0) gpu::record(faults, link.fault);
      const int64_t row = side == kChoices ? link.target : present && link.target < 0 ? entry : -1;
      const uint32_t lanes = vendor::ballot(row >= 0 && span.count > 0);
#pragma unroll 1
      for (int shift = 0; shift < kWarp; shift += kHalf) {
        if (const Targets targets{lanes & 0xffffU << shift, row}; targets.lanes != 0)
          send(targets, shift > 0);
      }
    }
  }
};

// The length of even spans, in units of `unit_bytes`: at most `most`, or fewer where that is needed
// to give every SM some. If nearly all the tasks fit on the card at once, no later ones even out
// the load, so each task's writes are then capped too.
inline int span_length(const DispatchPlan& plan, int64_t units, int64_t unit_bytes, int64_t least,
                       int64_t most, const runtime::Stream& stream) {
  constexpr int64_t kShortTaskBytes = 48 << 10;
  const runtime::DeviceProperties& device = runtime::properties(stream.device());
  const int64_t for_each_sm = plan.tokens * units / device.multiprocessors;
  int64_t spread = for_each_sm / 8;
  if (2 * for_each_sm * unit_bytes < 3 * static_cast<int64_t>(device.max_shared_bytes)) {
    spread = lesser(spread, kShortTaskBytes / unit_bytes / greater<int64_t>(plan.top_k, 1));
  }
  const int64_t spans = ceil_div(units, lesser(greater(spread, least), most));
  return static_cast<int>(lesser(
      round_up(ceil_div(units, greater<int64_t>(spans, 1)) + (units == 0 ? 1 : 0), least), most));
}

}  // namespace seamops::moe
