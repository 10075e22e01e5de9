// A block scans a tile of one row, four consecutive lengths a thread at each step. Where a row has
// several tiles, a first kernel sums each. A library's scan would not do: this one takes many
// strided rows in a launch, and finds the length at which the sum overflows.
#include "gpu/fault.cuh"
#include "gpu/launch.cuh"
#include "gpu/scan.cuh"
#include "ops/jagged/offsets.h"

namespace seamops::jagged {
namespace {

using Sum = unsigned long long;
constexpr int kPerThread = OffsetsGrid::kPerThread;

struct Tiles {
  WideDivisor per_row;
  int64_t lengths;  // in each
  uint64_t* sums;
};

// One thread's lengths in a step. A negative one counts as 0.
struct Lengths {
  int64_t value[kPerThread];
  Sum sum = 0;

  SEAMOPS_DEVICE Lengths(const View<1>& row, int64_t first, int64_t end) {
    FetchedIndex fetched[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      fetched[i] = first + i < end ? row.fetch_index(first + i) : FetchedIndex(0);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) sum += greater<int64_t>(value[i] = fetched[i].value(), 0);
  }
};

template <bool kOnlySums>
__global__ __launch_bounds__(OffsetsGrid::kMostThreads) void scan_tiles(
    const SEAMOPS_GRID_CONSTANT OffsetsPlan plan, Tiles tiles, FaultSink faults) {
  gpu::await_predecessor();
  for (int64_t block = blockIdx.x; block < plan.rows * tiles.per_row.value(); block += gridDim.x) {
    const auto [row, tile] = tiles.per_row.divide(block);
    const View<1> source = plan.lengths[row];
    const View<1> out = plan.out[row];
    const int64_t end = lesser((tile + 1) * tiles.lengths, plan.count);
    Sum earlier = 0;
    if (!kOnlySums && tile > 0)
      earlier =
          gpu::scan_block<Sum>(threadIdx.x < tile ? tiles.sums[block - tile + threadIdx.x] : 0)
              .total;
    if (!kOnlySums && tile == 0 && threadIdx.x == 0) out.set_index(0, 0);

    for (int64_t step = tile * tiles.lengths; step < end; step += blockDim.x * kPerThread) {
      const int64_t first = step + threadIdx.x * kPerThread;
      const Lengths lengths(source, first, end);
      const auto [before, total] = gpu::scan_block(lengths.sum);
      Sum sum = earlier + before;
      earlier += total;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (kOnlySums || first + i >= end) break;
        if (const Fault fault = plan.fault_of(row * plan.count + first + i, lengths.value[i], sum))
          gpu::record(faults, fault);
        sum += greater<int64_t>(lengths.value[i], 0);
        out.set_index(static_cast<int64_t>(sum), first + i + 1);
      }
    }
    if (kOnlySums && threadIdx.x == 0) tiles.sums[block] = earlier;
  }
}

}  // namespace

void launch_offsets(const OffsetsPlan& plan, uint64_t* tile_sums, const runtime::Stream& stream,
                    FaultSink faults) {
  constexpr int64_t kMostBlocks = 1 << 20;
  const OffsetsGrid shape(plan.rows, plan.count);
  const Tiles tiles{WideDivisor(shape.tiles), ceil_div(plan.count, shape.tiles), tile_sums};
  const gpu::Grid grid{lesser(plan.rows * shape.tiles, kMostBlocks), shape.threads};
  if (shape.tiles > 1) gpu::launch(scan_tiles<true>, grid, stream, plan, tiles, faults);
  gpu::launch(scan_tiles<false>, grid, stream, plan, tiles, faults);
}

}  // namespace seamops::jagged
