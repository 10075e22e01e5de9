// A block takes 32 columns of some parts, with a warp for every few parts. Where a narrow matrix
// has very many parts, a first launch leaves each slice's sum in the slice's first part.
#include "gpu/lanes.cuh"
#include "gpu/launch.cuh"
#include "rows/gpu/column_sums.h"

namespace seamops::rows {
namespace {

using gpu::kWarp;

constexpr int kMostWarps = 32;
constexpr int kBatch = 16;  // loads that a thread has in flight

struct Pass {
  float* partials;  // [sums, parts, columns], where a column is one of a group
  int64_t columns;
  int64_t tiles;  // of 32 columns, for each sum
  int64_t all_tiles;
  int64_t parts;
  int64_t slice;  // parts that a block adds up
  int64_t step;   // from one of them to the next
};

__global__ __launch_bounds__(kMostWarps* kWarp) void add_parts(const
                                                               SEAMOPS_GRID_CONSTANT RowShape shape,
                                                               Pass pass) {
  __shared__ float totals[kMostWarps][kWarp];
  const int warps = static_cast<int>(blockDim.x / kWarp);
  const int64_t first = blockIdx.y * pass.slice * pass.step;
  const int64_t end = lesser(first + pass.slice * pass.step, pass.parts);
  gpu::await_predecessor();
  for (int64_t tile = blockIdx.x; tile < pass.all_tiles; tile += gridDim.x) {
    const int sum = tile < pass.tiles ? 0 : 1;
    const int64_t column = (tile - sum * pass.tiles) * kWarp + gpu::lane();
    const bool exists = column < pass.columns && shape.column_sums[sum];
    float* const partials = pass.partials + shape.partial_sums_offset(sum, 0) + column;
    const int64_t stride = warps * pass.step;
    float total = 0;
    for (int64_t part = first + gpu::warp() * pass.step; exists && part < end;
         part += kBatch * stride) {
      float terms[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        terms[i] = part + i * stride < end ? partials[(part + i * stride) * pass.columns] : 0;
#pragma unroll
      for (int distance = 1; distance < kBatch; distance *= 2) {
#pragma unroll
        for (int i = 0; i < kBatch; i += 2 * distance) terms[i] += terms[i + distance];
      }
      total += terms[0];
    }
    totals[gpu::warp()][gpu::lane()] = total;
    __syncthreads();
    if (gpu::warp() == 0 && exists) {
      for (int warp = 1; warp < warps; ++warp) total += totals[warp][gpu::lane()];
      if (gridDim.y > 1) {
        partials[first * pass.columns] = total;
      } else {
        const int64_t group = column < shape.width ? 0 : column / shape.width;
        shape.store_total(sum, group, column - group * shape.width, total);
      }
    }
    __syncthreads();
  }
}

}  // namespace

void launch_column_sums(const RowShape& shape, float* workspace, const runtime::Stream& stream) {
  constexpr int64_t kSlice = int64_t{kMostWarps} * kBatch;
  const int64_t columns = shape.group_count * shape.width;
  const int64_t tiles = ceil_div<int64_t>(columns, kWarp);
  Pass pass{workspace, columns, tiles, shape.column_sums[1] ? 2 * tiles : tiles, shape.parts, 0, 1};
  const auto launch = [&](int64_t slice, int64_t slices) {
    pass.slice = slice;
    const auto warps =
        static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(slice, kBatch), kMostWarps));
    gpu::launch(add_parts, {lesser(pass.all_tiles, gpu::kMaxBlocks), warps * kWarp, 0, slices},
                stream, shape, pass);
  };
  if (shape.parts <= 2 * kSlice) return launch(shape.parts, 1);
  const int64_t slices = ceil_div(shape.parts, kSlice);
  launch(kSlice, slices);
  pass.step = kSlice;
  launch(slices, 1);
}

}  // namespace seamops::rows
