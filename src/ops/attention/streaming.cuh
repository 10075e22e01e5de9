// Takes a batch of heads (tiling.cuh) from its source, through shared memory, to its destination,
// with no dense rotation between.
#pragma once

#include <bit>

#include "gpu/staging.cuh"
#include "ops/attention/head.cuh"
#include "ops/attention/tiling.cuh"
#include "ops/attention/writer.cuh"

namespace seamops::attention {

// A subwarp's size: a power of two, which reduces faster, unless the exact size would fit at least
// 1.5 times as many subwarps in a warp.
inline int lanes_for(const Plan& plan, int vector) {
  int lanes = ceil_div(plan.widest(), 2 * vector);
  for (const Part& part : plan.parts) {
    const int block_lanes = part.block() / vector;
    if (block_lanes > 0) lanes = ceil_div(lanes, block_lanes) * block_lanes;
  }
  const auto power = static_cast<int>(std::bit_ceil<unsigned>(lanes));
  return 2 * (gpu::kWarp / lanes) < 3 * (gpu::kWarp / power) ? power : lanes;
}

// Memory does best with short batches. Long ones spread the setup where instructions are the bound,
// but then a head under a cache line would share that line with another step's.
inline int longest_batch(const Plan& plan, int subwarp_width, int lane_bytes) {
  constexpr int kCacheLine = 128;
  constexpr int kShortBatchBytes = 128;  // for a lane
  const bool bound_by_instructions = plan.parts[0].scaling != Scaling::none ||
                                     plan.total_heads() < 16 ||
                                     4 * plan.widest() <= 3 * subwarp_width;
  const bool fills_lines = plan.widest() * size_of(plan.input_type()) >= kCacheLine;
  return lesser((bound_by_instructions && fills_lines ? 2 : 1) * kShortBatchBytes / lane_bytes, 8);
}

// Whether a gamma or the table needs a kernel that is kByElements.
inline bool reads_by_elements(const Plan& plan) {
  const auto is_odd = [](const Part& part) { return part.gamma && !part.gamma.is_vectors; };
  return is_odd(plan.parts[0]) || is_odd(plan.parts[1]) ||
         (plan.rope.pairs > 0 && !plan.rope.table_is_vectors);
}

// A lane's places in shared memory for the heads of its batch.
template <class T, int kCount = kVector>
struct Stage {
  char* vector[2];
  int head_pitch;

  SEAMOPS_DEVICE char* at(int i, int c) const { return vector[c] + i * head_pitch; }

  // Asks for the whole batch at once.
  SEAMOPS_DEVICE void start_loading(const Part& part, const HeadBatch& batch,
                                    const Columns<kCount>& columns) const {
    const char* source = part.source.at(batch.token, batch.first_head);
    const int64_t step = batch.head_step * part.source.stride[1];
    const int heads = columns.active ? part.heads : 0;
#pragma unroll 1
    for (int i = 0; batch.head(i) < heads; ++i, source += step) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        gpu::start_copy<sizeof(gpu::Packed<T, kCount>)>(at(i, c),
                                                        source + columns.first[c] * sizeof(T));
      }
    }
  }

  SEAMOPS_DEVICE Head<kCount> read(int i) const {
    return {
        {gpu::unpack(gpu::load<T, kCount>(at(i, 0))), gpu::unpack(gpu::load<T, kCount>(at(i, 1)))}};
  }
};

template <class T, int kLanes, int kCount>
SEAMOPS_DEVICE void copy_staged(int count, const Stage<T, kCount>& stage,
                                HeadWriter<T, kLanes, 2, kCount>& writer) {
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    writer.write_bits({gpu::load<T, kCount>(stage.at(i, 0)), gpu::load<T, kCount>(stage.at(i, 1))});
  }
}

// Takes `count` staged heads through `transform` to the writer. Every lane takes every step, for
// the shuffles' sake; the writer drops what is not there.
template <class T, int kLanes, int kCount, class Transform>
SEAMOPS_DEVICE void write_staged(const Part& part, int count, const Stage<T, kCount>& stage,
                                 HeadWriter<T, kLanes, 2, kCount>& writer, Transform transform) {
  if (part.is_copy()) return copy_staged(count, stage, writer);
  with_scaling(part.scaling, [&](auto scaling) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      Head<kCount> head = stage.read(i);
      transform(head);
      writer.template write<scaling>(head.x, head.factor);
    }
  });
}

}  // namespace seamops::attention
