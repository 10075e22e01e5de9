// Work for warps that never wait for each other: a *task* is one warp's share.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "gpu/lanes.cuh"
#include "gpu/launch.cuh"

namespace seamops::gpu {

inline constexpr int kTaskWarps = 4;  // the most in a block
inline constexpr int kTaskThreads = kTaskWarps * kWarp;

// Few tasks go in small blocks, so that they spread over every SM.
inline Grid grid_for_tasks(int64_t tasks, const runtime::Stream& stream,
                           int most_warps = kTaskWarps) {
  const int64_t on_each = tasks / runtime::properties(stream.device()).multiprocessors;
  const int64_t warps = lesser<int64_t>(greater<int64_t>(on_each, 1), most_warps);
  const int64_t blocks = ceil_div(tasks, warps);
  const int64_t layers = greater<int64_t>(ceil_div(blocks, kMaxBlocks), 1);
  return {.blocks = ceil_div(blocks, layers),
          .threads = static_cast<int>(warps) * kWarp,
          .layers = layers};
}

// The pieces in a warp's tile: `most`, or fewer where that is needed to give every SM some.
inline int64_t pieces_in_tile(int64_t pieces, int64_t most, const runtime::Stream& stream) {
  const int64_t spread =
      pieces / (int64_t{16} * runtime::properties(stream.device()).multiprocessors);
  return lesser(round_up<int64_t>(spread + 1, kWarp), most);
}

// With no loop over tasks, a kernel needs fewer registers.
template <class Body>
SEAMOPS_DEVICE void with_own_task(int64_t tasks, Body body) {
  const int64_t task =
      (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * (blockDim.x / kWarp) + warp();
  if (task < tasks) body(task);
}

// For kernels with one item a thread and little to do for it.
inline Grid grid_for_items(int64_t items, const runtime::Stream& stream) {
  constexpr int kThreads = 256;
  const int64_t resident = int64_t{8} * runtime::properties(stream.device()).multiprocessors;
  return {lesser(ceil_div<int64_t>(items, kThreads), resident), kThreads};
}

template <class Body>
SEAMOPS_DEVICE void for_each_item(int64_t items, Body body) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < items; i += gridDim.x * blockDim.x)
    body(i);
}

struct Span {
  int64_t row;
  int64_t first;  // piece
  int count;
};

// Cuts rows into spans of pieces, a task each. An empty row still has one, to check its indices.
class Spans {
 public:
  Spans(int64_t pieces, int span_pieces)
      : pieces_(pieces),
        span_pieces_(span_pieces),
        per_row_(ceil_div<int64_t>(pieces, span_pieces)) {}

  // Spans of whole steps, up to `most_steps`, but shorter if that is needed to fill the card.
  static Spans sharing(int64_t rows, int64_t pieces, int step, int most_steps,
                       const runtime::Stream& stream) {
    constexpr int64_t kTasksForEachSm = 256;
    const int64_t steps = greater<int64_t>(ceil_div<int64_t>(pieces, step), 1);
    const int64_t wanted = kTasksForEachSm * runtime::properties(stream.device()).multiprocessors;
    const int64_t longest = lesser<int64_t>(greater<int64_t>(rows * steps / wanted, 1), most_steps);
    return {pieces, step * static_cast<int>(ceil_div(steps, ceil_div(steps, longest)))};
  }

  SEAMOPS_INLINE int64_t tasks(int64_t rows) const { return rows * per_row_.value(); }

  SEAMOPS_DEVICE Span operator[](int64_t task) const {
    const auto [row, index] = per_row_.divide(task);
    const int64_t first = index * span_pieces_;
    return {row, first, static_cast<int>(lesser<int64_t>(pieces_ - first, span_pieces_))};
  }

 private:
  int64_t pieces_;
  int span_pieces_;
  WideDivisor per_row_;
};

}  // namespace seamops::gpu
