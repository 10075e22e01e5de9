// The threads that share a row: a subwarp, which is a power of two of a warp's lanes, or all the
// warps of a block. A row that is not reduced is cut into spans, with a subwarp for each.
#pragma once

#include <bit>

#include "gpu/launch.cuh"
#include "rows/gpu/arithmetic.cuh"

namespace seamops::rows {

using gpu::kWarp;

// Shared memory starts with two buffers for a reduction's partial results, which are used in turn.
inline constexpr int kMostPartials = 2 * kWarp;
inline constexpr int kPartialsBytes = 2 * kMostPartials * sizeof(uint64_t);

// How a call is spread over the grid. A *task* is one span of one worker's rows (workers.cuh).
struct Layout {
  int lane_bits = 0;        // of a subwarp
  int block_lane_bits = 0;  // of the lanes that share a scale
  int warps = 1;            // that share a row
  int warp_bits = 0;
  int task_bits = 0;  // a thread's index, shifted by this, is its task among the block's
  int tasks_per_block = 1;
  bool is_staged = false;  // whether a worker's next row is copied to shared memory during this one
  uint32_t rows_ahead = UINT32_MAX;  // the prefetch distance; by default there is no prefetch
  int64_t span_width = 0;
  WideDivisor spans;    // of a row
  int64_t workers = 0;  // each takes one row, or a part of a group's rows
  float* workspace = nullptr;
  gpu::Grid grid{};

  // With `slots` vectors in each thread where the row allows, and at most `most_warps` on it.
  Layout(const RowShape& shape, int slots, int most_warps, void* memory, int multiprocessors)
      : span_width(shape.width), workspace(static_cast<float*>(memory)) {
    const auto bits_for = [](int64_t count) {
      return static_cast<int>(std::bit_width<uint64_t>(count - 1));
    };
    const int64_t threads =
        greater<int64_t>(ceil_div<int64_t>(shape.width, int64_t{kVector} * slots), slots);
    const bool scans = shape.parts > 0 && shape.has_group_bound;
    block_lane_bits = bits_for(ceil_div<int64_t>(shape.block, kVector));
    lane_bits = scans ? 5 : lesser(greater(bits_for(threads), block_lane_bits), 5);
    if (shape.is_reduced) {
      warps = static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(threads, kWarp), most_warps));
    } else if (threads > kWarp) {
      // Fewer lanes, if their spans then fill the row exactly.
      const auto span_of = [&](int bits) { return (int64_t{kVector} * slots) << bits; };
      for (int bits = 5; bits >= greater(block_lane_bits, 3) && !scans; --bits) {
        if (shape.width % span_of(bits) != 0 || span_of(bits) % shape.block != 0) continue;
        lane_bits = bits;
        break;
      }
      span_width = round_up(span_of(lane_bits), shape.block);
      spans = WideDivisor(ceil_div(shape.width, span_width));
    }
    // Where workers search for their rows (Scan, in workers.cuh), skipped rows are one more group.
    workers = shape.parts == 0 ? shape.rows : shape.summing_workers() + (scans ? shape.parts : 0);

    const int64_t tasks = workers * spans.value();
    warp_bits = bits_for(warps);
    task_bits = lane_bits + warp_bits;
    grid.threads = warps * kWarp;
    grid.shared_bytes = shape.is_reduced ? kPartialsBytes : 0;
    if (warps == 1) {
      // Few warps go in small blocks, so that they spread over every multiprocessor.
      const int64_t on_each = (tasks << lane_bits) / kWarp / multiprocessors;
      grid.threads *= static_cast<int>(lesser<int64_t>(greater<int64_t>(on_each, 1), 4));
      tasks_per_block = grid.threads >> lane_bits;
    }
    const int64_t blocks = ceil_div<int64_t>(tasks, tasks_per_block);
    grid.layers = greater<int64_t>(ceil_div(blocks, gpu::kMaxBlocks), 1);
    grid.blocks = ceil_div(blocks, grid.layers);
  }

  // Whether a task's number fits the 32-bit arithmetic of a held row.
  bool is_narrow() const {
    return grid.layers == 1 && workers * spans.value() < Divisor::kLimit / 2;
  }

  // Blocks that wait at a barrier or compute have no loads in flight, and a prefetch makes up for
  // that. Narrow rows need none, what is skipped must not be read, and the row ahead must be easy
  // to find.
  void plan_prefetch(const RowShape& shape, int multiprocessors) {
    constexpr int64_t kElementsAhead =
        8192;  // for each multiprocessor; three times that is too far
    if (shape.group_of || !shape.has_one_axis || lane_bits < 5 || shape.parts > 0) return;
    rows_ahead = greater<uint32_t>(kElementsAhead * multiprocessors / shape.width, 1);
  }
};

template <class Value>
SEAMOPS_DEVICE Value shuffle_xor(Value value, int mask) {
  struct Words {
    uint32_t word[sizeof(Value) / 4];
  };
  auto words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = vendor::shuffle_xor(word, mask);
  return bit_cast<Value>(words);
}

// Over a subwarp of 2^bits lanes, neighbours first, from the distance kFirstMask on.
template <int kFirstMask = 1, class Value, class Combine>
SEAMOPS_DEVICE Value reduce_in_subwarp(Value value, int bits, Combine combine) {
  // Selects cost less than branches, which would have to bring the lanes together again.
#pragma unroll
  for (int bit = 0; bit < 5; ++bit) {
    if (1 << bit < kFirstMask) continue;
    const Value other = shuffle_xor(value, 1 << bit);
    if (bit < bits) value = combine(value, other);
  }
  return value;
}

// What held and streamed rows have in common.
class RowThreads {
 protected:
  SEAMOPS_DEVICE RowThreads(const RowShape& shape, const Layout& layout)
      : shape_(shape),
        layout_(layout),
        rank_(static_cast<int>(threadIdx.x & ((1U << layout.task_bits) - 1))) {}

  // Null if nobody wants that sum.
  SEAMOPS_DEVICE float* partial_sums(int sum, int64_t worker) const {
    if (!shape_.column_sums[sum] || worker >= shape_.summing_workers()) return nullptr;
    return layout_.workspace + shape_.partial_sums_offset(sum, worker);
  }

  // Room for the warps' partial results. Two take turns, so a reduction needs one barrier.
  template <class Value>
  SEAMOPS_DEVICE Value* next_partials() {
    static_assert(sizeof(Value) <= sizeof(uint64_t));
    turn_ ^= 1;
    return reinterpret_cast<Value*>(all_partials() + turn_ * kMostPartials);
  }

  // Each warp gives the same value in all its lanes.
  template <class Value, class Combine>
  SEAMOPS_DEVICE Value across_warps(Value value, Combine combine, Value none) {
    if (layout_.warps == 1) return value;
    Value* const partials = next_partials<Value>();
    if (gpu::lane() == 0) partials[threadIdx.x / kWarp] = value;
    __syncthreads();
    const int bits = layout_.warp_bits;
    const int warp = gpu::lane() & ((1 << bits) - 1);
    return reduce_in_subwarp(warp < layout_.warps ? partials[warp] : none, bits, combine);
  }

  const RowShape& shape_;
  const Layout& layout_;
  int rank_;  // among the row's threads

 private:
  static SEAMOPS_DEVICE uint64_t* all_partials() {
    return reinterpret_cast<uint64_t*>(gpu::shared_memory());
  }

  int turn_ = 0;
};

}  // namespace seamops::rows
