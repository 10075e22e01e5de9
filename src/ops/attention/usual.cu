// The streaming kernel for a decode step of the usual model: core/pins.h says why it exists. Heads
// turn whole, by NeoX pairs and one row of positions, after any norm. They are stored as they are,
// or in e4m3 with a given scale. A subwarp takes one head.
#include "core/pins.h"
#include "gpu/launch.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/streaming.cuh"

namespace seamops::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarp;
constexpr int kResidentBlocks = 6;

// What a block needs of the plan.
template <class T, int kLanes>
struct Usual {
  static constexpr DType kType = kHalfType<T>;

  Pins pins;
  HeadNorm norm;
  Tokens tokens;
  Rope rope;
  Part part;

  SEAMOPS_INLINE Usual(const Plan& plan, int index)
      : norm(plan.norm), tokens(plan.tokens), rope(plan.rope), part(plan.parts[index]) {
    pins(norm.after_rope, false);
    pins(tokens.axes, 1);
    pins(tokens.starts.dtype, DType::none);
    pins(rope.pairs, kLanes * kVector);
    pins(rope.adjacent, false);
    pins(rope.has_three_axes, false);
    pins.either(rope.table.dtype, kType, DType::float32);
    pins(part.width, 2 * kLanes * kVector);
    pins(part.source.dtype, kType);
    pins(part.gets_rotation, false);
    pins.either(part.gamma.dtype, kType, DType::none);
    pins.either(part.scaling, Scaling::none, Scaling::fixed);
    pins.only_if(part.scaling == Scaling::none || part.quantizer.dtype == DType::e4m3fn);
    part.quantizer.dtype = DType::e4m3fn;
    part.quantizer.format = code_format(DType::e4m3fn);
  }
};

template <class T, int kLanes>
__global__ SEAMOPS_LAUNCH_BOUNDS(kThreads, kResidentBlocks) void usual_prologue(
    const SEAMOPS_GRID_CONSTANT Plan plan, const SEAMOPS_GRID_CONSTANT Tiling tiling,
    FaultSink faults) {
  const gpu::Subwarp<kLanes> subwarp;
  const HeadBatch batch = tiling.batch(blockIdx.x, subwarp.index(), kThreads / kLanes);
  const Usual<T, kLanes> usual(plan, batch.part);
  if (__builtin_expect(blockIdx.x >= tiling.blocks(), 0)) {
    gpu::await_predecessor();
    return record_faults(usual.tokens, faults, blockIdx.x - tiling.blocks(),
                         gridDim.x - tiling.blocks());
  }
  const Part& part = usual.part;
  const Columns<> columns(part.width, usual.rope.pairs, subwarp.rank());
  const char* const source = part.source.at(batch.token, batch.first_head);
  gpu::await_predecessor();

  gpu::Packed<T> packed[2] = {};
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    if (batch.first_head < part.heads)
      packed[c] = gpu::load<T>(source + columns.first[c] * sizeof(T));
  }
  const Gamma<kVector, false> gamma(part.gamma, columns);
  const Token token = usual.tokens.locate(batch.token);
  HeadWriter<T, kLanes, 2> writer(part, tiling.place_of(part, batch.token, token), batch.first_head,
                                  batch.head_step, columns.first, true, subwarp);
  if (part.is_copy()) return writer.write_bits(packed);
  Head<> head{{gpu::unpack(packed[0]), gpu::unpack(packed[1])}};
  if (part.gets_rope) {
    const Angles<kVector, false> angles(usual.rope, columns, token);
    HeadTransform(usual.norm, usual.rope, part.gamma, columns, gamma, angles, subwarp).apply(head);
  }
  if (part.scaling == Scaling::none)
    return writer.template write<Scaling::none>(head.x, head.factor);
  writer.template write<Scaling::fixed>(head.x, head.factor);
}

template <class T, int kLanes>
bool try_launch(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  for (int index = 0; index < Plan::kParts; ++index) {
    const Part& part = plan.parts[index];
    if (part.heads > 0 &&
        (!Usual<T, kLanes>(plan, index).pins.hold() || (part.gamma && !part.gets_rope)))
      return false;
  }
  constexpr int kSubwarps = kThreads / kLanes;
  const int multiprocessors = runtime::properties(stream.device()).multiprocessors;
  if (plan.tokens.count * plan.total_heads() >
      int64_t{multiprocessors} * kResidentBlocks * kSubwarps)
    return false;
  const Tiling tiling(plan, kSubwarps, 1);
  const int64_t blocks = tiling.blocks() + ceil_div<int64_t>(plan.tokens.check_count(), kThreads);
  gpu::launch(usual_prologue<T, kLanes>, {blocks, kThreads}, stream, plan, tiling, faults);
  return true;
}

}  // namespace

bool try_launch_usual(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  if (reads_by_elements(plan)) return false;
  return try_launch<BFloat16, 8>(plan, stream, faults) ||
         try_launch<BFloat16, 4>(plan, stream, faults) ||
         try_launch<Float16, 8>(plan, stream, faults) ||
         try_launch<Float16, 4>(plan, stream, faults);
}

}  // namespace seamops::attention
