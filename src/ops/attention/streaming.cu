// The main kernel. A group of lanes takes a run of heads (tiling.cuh). Each lane asks for its two
// chunks of every head at once, into shared memory of its own, and follows the position to its
// cosines and sines while they arrive. Then it takes the heads in turn through norm, RoPE and the
// store. Each byte crosses the bus once, and there is no barrier. The last blocks check the
// indices.
#include <bit>

#include "gpu/launch.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/streaming.cuh"

namespace seamops::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * gpu::kWarp;
constexpr int kResidentBlocks = 6;

template <class T, int kLanes, int kCount = kChunk>
__global__ SEAMOPS_LAUNCH_BOUNDS(kThreads, kResidentBlocks) void streaming_prologue(
    const SEAMOPS_GRID_CONSTANT Plan plan, const SEAMOPS_GRID_CONSTANT Tiling tiling, int lanes,
    FaultSink faults) {
  if (blockIdx.x >= tiling.blocks()) {
    gpu::await_predecessor();
    return record_faults(plan.tokens, faults, blockIdx.x - tiling.blocks(),
                         gridDim.x - tiling.blocks());
  }
  const gpu::LaneGroup<kLanes> group(lanes);
  const Run run = tiling.run(blockIdx.x, group.index(), kWarps * group.per_warp());
  const Part& part = plan.parts[run.part];
  const Columns<kCount> columns(plan, part, group.rank());
  constexpr int kChunkBytes = sizeof(gpu::Packed<T, kCount>);
  char* const own = gpu::shared_memory() + threadIdx.x * kChunkBytes;
  const Stage<T, kCount> stage{{own, own + kThreads * kChunkBytes}, 2 * kThreads * kChunkBytes};
  gpu::await_predecessor();

  // The position goes first: it would queue behind the heads, and the angles wait for it.
  const Gamma gamma(part, columns);
  const Token token = plan.tokens.locate(run.token);
  stage.start_loading(part, run, columns);
  const Angles angles(plan, columns, token);
  HeadWriter<T, kLanes, 2, kCount> writer(part, tiling.place_of(part, run.token, token),
                                          run.first_head, run.head_step, columns.first,
                                          columns.active, group);
  const HeadTransform transform(plan, part, columns, gamma, angles, group);
  gpu::await_copies();
  write_staged(part, run.length, stage, writer, [&](auto& head) { transform.apply(head); });
}

// A power of two, which reduces faster, unless a warp could hold half as many groups again.
int lanes_for(const Plan& plan, int chunk) {
  int lanes = ceil_div(plan.widest(), 2 * chunk);
  for (const Part& part : plan.parts) {
    const int block_lanes = kMxBlock / chunk;
    if (part.scaling == Scaling::mx) lanes = ceil_div(lanes, block_lanes) * block_lanes;
  }
  const auto power = static_cast<int>(std::bit_ceil<unsigned>(lanes));
  return 2 * (gpu::kWarp / lanes) < 3 * (gpu::kWarp / power) ? power : lanes;
}

// Memory does best with short runs. Long ones spread the setup where instructions are the bound,
// but then a head under a cache line would share that line with another step's.
int longest_run(const Plan& plan, int group_width, int lane_bytes) {
  constexpr int kCacheLine = 128;
  constexpr int kShortRunBytes = 128;  // for a lane
  const bool bound_by_instructions = plan.parts[0].scaling != Scaling::none ||
                                     plan.total_heads() < 16 ||
                                     4 * plan.widest() <= 3 * group_width;
  const bool fills_lines = plan.widest() * size_of(plan.input_type()) >= kCacheLine;
  return lesser((bound_by_instructions && fills_lines ? 2 : 1) * kShortRunBytes / lane_bytes, 8);
}

template <class T>
auto kernel_for(int lanes, int chunk) {
  if (chunk != kChunk) return streaming_prologue<T, gpu::kAnyLanes, kChunk / 2>;
  switch (lanes) {
    case 4: return streaming_prologue<T, 4>;
    case 8: return streaming_prologue<T, 8>;
    case 16: return streaming_prologue<T, 16>;
    default: return streaming_prologue<T, gpu::kAnyLanes>;
  }
}

}  // namespace

bool try_launch_streaming(const Plan& plan, int chunk, const runtime::Stream& stream,
                          FaultSink faults) {
  const int lanes = lanes_for(plan, chunk);
  if (lanes > gpu::kWarp) return false;
  const int groups = kWarps * (gpu::kWarp / lanes);
  const int lane_bytes = 2 * chunk * size_of(plan.input_type());
  const int64_t resident_groups =
      int64_t{runtime::properties(stream.device()).multiprocessors} * kResidentBlocks * groups;
  const Tiling tiling(
      plan, groups,
      Tiling::run_length(plan, resident_groups, longest_run(plan, lanes * 2 * chunk, lane_bytes)));
  const gpu::Grid grid{tiling.blocks() + ceil_div<int64_t>(plan.tokens.check_count(), kThreads),
                       kThreads, static_cast<size_t>(kThreads * lane_bytes * tiling.longest_run())};
  if (grid.blocks > gpu::kMaxBlocks) return false;
  with_activation_type(plan.input_type(), [&]<class T>(T) {
    gpu::launch(kernel_for<T>(lanes, chunk), grid, stream, plan, tiling, lanes, faults);
  });
  return true;
}

}  // namespace seamops::attention
