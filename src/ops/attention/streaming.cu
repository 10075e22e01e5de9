// The main kernel. A group of D/16 lanes takes a run of heads (tiling.cuh). Each lane asks for its
// 16 elements of every head at once, into shared memory of its own, and follows the position to its
// cosines and sines while they arrive. Then it takes the heads in turn through norm, RoPE and the
// store. Each byte crosses the bus once, and there is no barrier. The last blocks check the
// indices.
#include <bit>
#include <cstdlib>

#include "gpu/launch.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/streaming.cuh"

namespace seamops::attention {
namespace {

#ifndef TUNE_THREADS
#define TUNE_THREADS 128
#endif
#ifndef TUNE_BLOCKS
#define TUNE_BLOCKS 6
#endif
constexpr int kThreads = TUNE_THREADS;
constexpr int kResidentBlocks = TUNE_BLOCKS;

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
  const Columns columns(plan, plan.parts[run.part], threadIdx.x % kLanes);
  constexpr int kChunkBytes = sizeof(gpu::Packed<T>);
  char* const own = gpu::shared_memory() + threadIdx.x * kChunkBytes;
  const Stage<T> stage{{own, own + kThreads * kChunkBytes}, 2 * kThreads * kChunkBytes};
  gpu::await_predecessor();
  stream_run<T, kLanes>(plan, tiling, run, columns, stage);
}

// Long runs spread the setup over more heads; short ones spread a small call over every SM.
int choose_run_length(const Plan& plan, int lanes, const runtime::Device& device) {
  if (const char* forced = std::getenv("TUNE_RUN"); forced && *forced != '0')
    return std::atoi(forced);
  const int longest = 8 / size_of(plan.input_type());
  const int64_t resident_groups =
      int64_t{device.multiprocessors} * kResidentBlocks * kThreads / lanes;
  return static_cast<int>(
      lesser<int64_t>(ceil_div(plan.tokens.count * plan.total_heads(), resident_groups), longest));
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
  const Tiling tiling(plan, kThreads / lanes,
                      choose_run_length(plan, lanes, runtime::device(stream.device)));
  const gpu::Grid grid{
      tiling.blocks() + ceil_div<int64_t>(plan.tokens.check_count(), kThreads), kThreads,
      size_t{kThreads} * kLaneWidth * size_of(plan.input_type()) * tiling.longest_run()};
  if (grid.blocks > gpu::kMaxBlocks) return false;
  with_activation_type(plan.input_type(), [&]<class T>(T) {
    gpu::launch(kernel_for<T>(lanes), grid, stream, plan, tiling, faults);
  });
  return true;
}

}  // namespace seamops::attention
