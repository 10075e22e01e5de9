// The main kernel. A group of D/16 lanes takes a run of heads (tiling.cuh). Each lane asks for its
// 16 elements of every head at once, into shared memory of its own, and follows the position to its
// cosines and sines while they arrive. Then it takes the heads in turn through norm, RoPE and the
// store. Each byte crosses the bus once, and there is no barrier. The last blocks check the
// indices.
#include <bit>

#include "gpu/launch.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/streaming.cuh"

namespace seamops::attention {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 6;
constexpr int kStagedBytesPerLane = 256;

template <class T, int kLanes>
__global__ SEAMOPS_LAUNCH_BOUNDS(kThreads, kResidentBlocks) void streaming_prologue(
    const SEAMOPS_GRID_CONSTANT Plan plan, const SEAMOPS_GRID_CONSTANT Tiling tiling,
    FaultSink faults) {
  if (blockIdx.x >= tiling.blocks()) {
    gpu::await_predecessor();
    return record_faults(plan.tokens, faults, blockIdx.x - tiling.blocks(),
                         gridDim.x - tiling.blocks());
  }
  const Run run = tiling.run(blockIdx.x, threadIdx.x / kLanes, kThreads / kLanes);
  const Part& part = plan.parts[run.part];
  const Columns columns(plan, part, threadIdx.x % kLanes);
  constexpr int kChunkBytes = sizeof(gpu::Packed<T>);
  char* const own = gpu::shared_memory() + threadIdx.x * kChunkBytes;
  const Stage<T> stage{{own, own + kThreads * kChunkBytes}, 2 * kThreads * kChunkBytes};
  gpu::await_predecessor();

  // In the order that overlaps the loads most: only the angles have to wait for another.
  stage.start_loading(part, run, columns);
  const Gamma gamma(part, columns);
  const Token token = plan.tokens.locate(run.token);
  const Angles angles(plan, columns, token);
  HeadWriter<T, kLanes, 2> writer(part, tiling.place_of(part, run.token, token), run.first_head,
                                  run.head_step, columns.first, columns.active);
  const HeadTransform<kLanes> transform(plan, part, columns, gamma, angles);
  write_run(part, run, stage, writer, [&](Floats<>(&x)[2]) { return transform.apply(x); });
}

template <class T>
auto kernel_for(int lanes) {
  switch (lanes) {
    case 4: return streaming_prologue<T, 4>;
    case 8: return streaming_prologue<T, 8>;
    case 16: return streaming_prologue<T, 16>;
    default: return streaming_prologue<T, 32>;
  }
}

}  // namespace

bool try_launch_streaming(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  const int lanes = greater<int>(std::bit_ceil<unsigned>(plan.widest() / kLaneWidth), 4);
  const int groups = kThreads / lanes;
  const int lane_bytes = kLaneWidth * size_of(plan.input_type());
  const int64_t resident_groups =
      int64_t{runtime::properties(stream.device()).multiprocessors} * kResidentBlocks * groups;
  const Tiling tiling(plan, groups,
                      Tiling::run_length(plan, resident_groups, kStagedBytesPerLane / lane_bytes));
  const gpu::Grid grid{tiling.blocks() + ceil_div<int64_t>(plan.tokens.check_count(), kThreads),
                       kThreads, static_cast<size_t>(kThreads * lane_bytes * tiling.longest_run())};
  if (grid.blocks > gpu::kMaxBlocks) return false;
  with_activation_type(plan.input_type(), [&]<class T>(T) {
    gpu::launch(kernel_for<T>(lanes), grid, stream, plan, tiling, faults);
  });
  return true;
}

}  // namespace seamops::attention
