// The sorter's GPU half. After the sort, a block counts the distinct ids that start in its tile,
// and then, knowing the other tiles' counts, numbers them.
#include "gpu/fault.cuh"
#include "gpu/scan.cuh"
#include "gpu/sort.h"
#include "gpu/tasks.cuh"
#include "ops/engram/distinct.h"

namespace seamops::engram {
namespace {

using gpu::kWarp;

constexpr int kThreads = 256;
constexpr int kPerThread = 4;

template <class Key>
__global__ void make_keys(const SEAMOPS_GRID_CONSTANT Ids ids, Key* keys, int32_t* positions,
                          FaultSink faults) {
  gpu::await_predecessor();
  gpu::for_each_item(ids.count, [&](int64_t i) {
    const int64_t id = ids[i];
    keys[i] = ids.is_row(id) ? id : ids.rows;
    positions[i] = static_cast<int32_t>(i);
    if (const Fault fault = ids.fault_of(i, id); fault && faults.cell != nullptr)
      gpu::record(faults, fault);
  });
}

template <class Key>
struct Tiles {
  const Key* keys;
  Key padding;
  int32_t count;
  int32_t each;  // a multiple of a block's step
  int32_t* starts;

  // Calls `body(first, keys, fresh)` in step. A thread's keys are a warp's width apart, so that its
  // warp's accesses are contiguous. For each there is a ballot of the lanes where a new id starts.
  template <class Body>
  SEAMOPS_DEVICE void for_each_step(Body body) const {
    const auto key_at = [&](int32_t i) { return i >= 0 && i < count ? keys[i] : padding; };
    const auto tile = static_cast<int32_t>(blockIdx.x) * each;
    for (int32_t step = tile; step < lesser(tile + each, count); step += kThreads * kPerThread) {
      const int32_t first = step + gpu::warp() * kWarp * kPerThread + gpu::lane();
      Key own[kPerThread];
      Key previous[kPerThread];
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        own[i] = key_at(first + i * kWarp);
        previous[i] = key_at(first + i * kWarp - 1);
      }
      uint32_t fresh[kPerThread];
#pragma unroll
      for (int i = 0; i < kPerThread; ++i)
        fresh[i] = vendor::ballot(own[i] != previous[i] && own[i] != padding);
      body(first, own, fresh);
    }
  }
};

// The warp's count, in its last lane alone: a scan then gives every lane the earlier warps' sum.
SEAMOPS_DEVICE int32_t count_for_warp(const uint32_t* fresh) {
  int32_t count = 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) count += __popc(fresh[i]);
  return gpu::lane() == kWarp - 1 ? count : 0;
}

template <class Key>
__global__ __launch_bounds__(kThreads) void count_distinct(Tiles<Key> tiles) {
  gpu::await_predecessor();
  int32_t found = 0;
  tiles.for_each_step([&](int32_t /*first*/, const Key* /*keys*/, const uint32_t* fresh) {
    found += count_for_warp(fresh);
  });
  found = gpu::scan_block(found).total;
  if (threadIdx.x == 0) tiles.starts[blockIdx.x] = found;
}

template <class Key>
__global__ __launch_bounds__(kThreads) void number_distinct(Tiles<Key> tiles, int32_t* ranks,
                                                            View<1> distinct, int64_t* count) {
  gpu::await_predecessor();
  int32_t earlier = 0;
  int32_t all = 0;
  for (uint32_t tile = threadIdx.x; tile < gridDim.x && tiles.count > 0; tile += kThreads) {
    earlier += tile < blockIdx.x ? tiles.starts[tile] : 0;
    all += tiles.starts[tile];
  }
  earlier = gpu::scan_block(earlier).total;
  all = gpu::scan_block(all).total;
  if (blockIdx.x == 0 && threadIdx.x == 0) *count = all;
  tiles.for_each_step([&](int32_t first, const Key* keys, const uint32_t* fresh) {
    const auto [before, total] = gpu::scan_block(count_for_warp(fresh));
    int32_t found = earlier + before;
    earlier += total;
#pragma unroll
    for (int i = 0; i < kPerThread; found += __popc(fresh[i++])) {
      const int32_t place = first + i * kWarp;
      if (place >= tiles.count) break;
      const bool starts = (fresh[i] >> gpu::lane() & 1) != 0;
      const int32_t rank = found + gpu::rank_among(fresh[i]) - (starts ? 0 : 1);
      if (starts) element_at<int64_t>(distinct.at(rank)) = static_cast<int64_t>(keys[i]);
      if (place >= all) element_at<int64_t>(distinct.at(place)) = -1;
      ranks[place] = keys[i] != tiles.padding ? rank : -1;
    }
  });
}

}  // namespace

template <class Key>
SortedIds IdSorter::sort_keys_on_gpu(const Ids& ids, const View<1>& distinct, int64_t* count,
                                     const runtime::Stream& stream, FaultSink faults) const {
  const auto total = static_cast<int32_t>(ids.count);
  const gpu::SortBuffers<Key> buffers{
      {reinterpret_cast<Key*>(keys_[0]), reinterpret_cast<Key*>(keys_[1])},
      {positions_[0], positions_[1]}};
  gpu::launch(make_keys<Key>, gpu::grid_for_items(total, stream), stream, ids, buffers.keys[0],
              positions_[0], faults);
  const int sorted =
      total > 0 ? gpu::sort_pairs(buffers, total, bits_, scratch_, scratch_bytes_, stream) : 0;

  const int32_t each = round_up(ceil_div(greater(total, 1), kMostTiles), kThreads * kPerThread);
  const Tiles<Key> tiles{buffers.keys[sorted], static_cast<Key>(ids.rows), total, each,
                         tile_counts_};
  const int32_t blocks = ceil_div(total, each);
  gpu::launch(count_distinct<Key>, {blocks, kThreads}, stream, tiles);
  gpu::launch(number_distinct<Key>, {greater(blocks, 1), kThreads}, stream, tiles,
              positions_[1 - sorted], distinct, count);
  return {positions_[sorted], positions_[1 - sorted]};
}

SortedIds IdSorter::sort_on_gpu(const Ids& ids, const View<1>& distinct, int64_t* count,
                                const runtime::Stream& stream, FaultSink faults) const {
  return wide_keys_ ? sort_keys_on_gpu<uint64_t>(ids, distinct, count, stream, faults)
                    : sort_keys_on_gpu<uint32_t>(ids, distinct, count, stream, faults);
}

}  // namespace seamops::engram
