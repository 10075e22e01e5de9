// moe_route on a GPU. Each warp owns a consecutive slice of the choices, and a counter for each
// expert. It counts its slice; the block turns the counts into each warp's first rank; and the warp
// goes over its slice again, 32 choices at a time, to place them in order. With many choices, a
// first kernel gives each block's counts to the others. Only integers are added atomically, so the
// result is deterministic.
#include <bit>

#include "gpu/fault.cuh"
#include "gpu/launch.cuh"
#include "gpu/scan.cuh"
#include "ops/moe/route.h"

namespace seamops::moe {
namespace {

using gpu::kWarp;

struct Sharing {
  Divisor slice;          // choices for each warp
  int expert_bits;        // that tell the experts apart
  int32_t* block_counts;  // [blocks, experts], or null with no first kernel

  // Calls `body(choice, id)` for the warp's slice, in step. Past the end, the id is -1.
  template <class Body>
  SEAMOPS_DEVICE void for_each_choice(const RoutePlan& plan, Body body) const {
    const int64_t start = int64_t{blockIdx.x * (blockDim.x / kWarp) + gpu::warp()} * slice.value();
    const auto end = static_cast<uint32_t>(lesser<int64_t>(start + slice.value(), plan.choices));
    for (auto first = static_cast<uint32_t>(lesser<int64_t>(start, end)); first < end;
         first += kWarp) {
      const uint32_t choice = first + gpu::lane();
      body(choice, (choice < end ? plan.fetch_id(choice) : FetchedIndex()).value());
    }
  }
};

template <class Body>
SEAMOPS_DEVICE void in_block(int count, Body body) {
  for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) body(i);
}

SEAMOPS_DEVICE void count_slice(const RoutePlan& plan, const Sharing& sharing, int32_t* counts) {
  sharing.for_each_choice(plan, [&](uint32_t /*choice*/, int64_t id) {
    if (const int32_t expert = plan.local_expert(id); expert >= 0) atomicAdd(&counts[expert], 1);
  });
}

__global__ __launch_bounds__(RouteGrid::kMostWarps* kWarp) void count_choices(
    const SEAMOPS_GRID_CONSTANT RoutePlan plan, const SEAMOPS_GRID_CONSTANT Sharing sharing) {
  auto* const counts = reinterpret_cast<int32_t*>(gpu::shared_memory());
  gpu::await_predecessor();
  in_block(plan.experts, [&](int expert) { counts[expert] = 0; });
  __syncthreads();
  count_slice(plan, sharing, counts);
  __syncthreads();
  in_block(plan.experts, [&](int expert) {
    sharing.block_counts[blockIdx.x * plan.experts + expert] = counts[expert];
  });
}

// One block's counters.
struct Counters {
  int32_t* earlier;  // [experts]: choices in earlier blocks
  int32_t* count;    // [experts]: those in later blocks, and in the end the rows kept
  int32_t* ranks;    // [warps, experts]: a warp's count, and then its next rank
  int32_t* start;    // [experts + 1]

  SEAMOPS_DEVICE Counters(int32_t* memory, int experts)
      : earlier(memory),
        count(earlier + experts),
        ranks(count + experts),
        start(ranks + blockDim.x / kWarp * experts) {}
};

SEAMOPS_DEVICE void add_other_blocks(const RoutePlan& plan, const Sharing& sharing,
                                     const Counters& counters) {
  // A task is 32 experts in up to 16 blocks, all of whose loads are in flight at once.
  constexpr uint32_t kBlocks = 16;
  const uint32_t batches = ceil_div<uint32_t>(gridDim.x, kBlocks);
  const uint32_t tasks = ceil_div(plan.experts, kWarp) * batches;
  for (uint32_t task = gpu::warp(); task < tasks; task += blockDim.x / kWarp) {
    const int expert = static_cast<int>(task / batches * kWarp) + gpu::lane();
    if (expert >= plan.experts) continue;
    int32_t earlier = 0;
    int32_t later = 0;
#pragma unroll
    for (uint32_t i = 0; i < kBlocks; ++i) {
      const uint32_t block = task % batches * kBlocks + i;
      const int32_t count =
          block < gridDim.x ? sharing.block_counts[block * plan.experts + expert] : 0;
      earlier += block < blockIdx.x ? count : 0;
      later += block > blockIdx.x ? count : 0;
    }
    atomicAdd(&counters.earlier[expert], earlier);
    atomicAdd(&counters.count[expert], later);
  }
}

// Counts every choice, each for its own warp or for the blocks before or after this one.
SEAMOPS_DEVICE void count_all(const RoutePlan& plan, const Sharing& sharing,
                              const Counters& counters) {
  constexpr int kBatch = 4;
  const uint32_t own_first = blockIdx.x * (blockDim.x / kWarp) * sharing.slice.value();
  for (uint32_t first = threadIdx.x; first < static_cast<uint32_t>(plan.choices);
       first += kBatch * blockDim.x) {
    FetchedIndex ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t choice = first + i * blockDim.x;
      if (choice < static_cast<uint32_t>(plan.choices)) ids[i] = plan.fetch_id(choice);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t choice = first + i * blockDim.x;
      const uint32_t owner = sharing.slice.divide(choice - own_first).quotient;
      int32_t* const counts = choice < own_first           ? counters.earlier
                              : owner < blockDim.x / kWarp ? counters.ranks + owner * plan.experts
                                                           : counters.count;
      if (const int32_t expert = plan.local_expert(ids[i].value()); expert >= 0)
        atomicAdd(&counts[expert], 1);
    }
  }
}

// Turns one expert's counts into each warp's first rank, and returns the rows that it keeps.
SEAMOPS_DEVICE int32_t rank_warps(const RoutePlan& plan, const Counters& counters, int expert) {
  constexpr int kBatch = RouteGrid::kWarpBatch;
  int32_t rank = counters.earlier[expert];
  for (int32_t* ranks = counters.ranks + expert; ranks < counters.start;
       ranks += kBatch * plan.experts) {
    int32_t counts[kBatch];
#pragma unroll
    for (int w = 0; w < kBatch; ++w) counts[w] = ranks[w * plan.experts];
#pragma unroll
    for (int w = 0; w < kBatch; rank += counts[w++]) ranks[w * plan.experts] = rank;
  }
  return counters.count[expert] = lesser(rank + counters.count[expert], plan.capacity);
}

SEAMOPS_DEVICE void find_starts(const RoutePlan& plan, const Counters& counters) {
  int32_t rows = 0;
  for (int first = 0; first < plan.experts; first += static_cast<int>(blockDim.x)) {
    const int expert = first + static_cast<int>(threadIdx.x);
    const int32_t count = expert < plan.experts ? rank_warps(plan, counters, expert) : 0;
    const auto [before, total] = gpu::scan_block(plan.padded(count));
    if (expert < plan.experts) counters.start[expert] = rows + before;
    rows += total;
  }
  if (threadIdx.x == 0) counters.start[plan.experts] = rows;
}

SEAMOPS_DEVICE void place_slice(const RoutePlan& plan, const Sharing& sharing,
                                const Counters& counters, const FaultSink& faults) {
  int32_t* const ranks = counters.ranks + gpu::warp() * plan.experts;
  sharing.for_each_choice(plan, [&](uint32_t choice, int64_t id) {
    const int32_t expert = plan.local_expert(id);
    uint32_t alike = vendor::ballot(expert >= 0);
    for (int bit = 0; bit < sharing.expert_bits; ++bit) {
      const bool set = (expert >> bit & 1) != 0;
      alike &= vendor::ballot(set) ^ (set ? 0U : ~0U);
    }
    const int32_t rank = expert >= 0 ? ranks[expert] + gpu::rank_among(alike) : INT32_MAX;
    vendor::sync_wave();
    if (expert >= 0 && alike >> gpu::lane() == 1) ranks[expert] = rank + 1;  // the last of them
    vendor::sync_wave();
    if (choice >= static_cast<uint32_t>(plan.choices)) return;
    const int32_t row = rank < plan.capacity ? counters.start[expert] + rank : -1;
    plan.place(choice, row);
    if (row >= 0) element_at<int32_t>(plan.row_expert.at(row)) = expert;
    if (const Fault fault = plan.fault_of(choice, id)) gpu::record(faults, fault);
  });
}

// The rows after each expert's own, and those after the last expert's.
SEAMOPS_DEVICE void mark_padding(const RoutePlan& plan, const Counters& counters) {
  const auto mark = [&](uint32_t first, uint32_t end, uint32_t step) {
    for (uint32_t row = first; row < end; row += step) {
      element_at<int32_t>(plan.source.at(row)) = element_at<int32_t>(plan.row_expert.at(row)) = -1;
    }
  };
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t threads = gridDim.x * blockDim.x;
  mark(counters.start[plan.experts] + thread, plan.rows, threads);
  if (plan.align.value() == 1) return;
  for (int expert = static_cast<int>(thread / kWarp); expert < plan.experts;
       expert += static_cast<int>(threads / kWarp)) {
    mark(counters.start[expert] + counters.count[expert] + gpu::lane(), counters.start[expert + 1],
         kWarp);
  }
}

__global__ __launch_bounds__(RouteGrid::kMostWarps* kWarp) void place_choices(
    const SEAMOPS_GRID_CONSTANT RoutePlan plan, const SEAMOPS_GRID_CONSTANT Sharing sharing,
    FaultSink faults) {
  const Counters counters(reinterpret_cast<int32_t*>(gpu::shared_memory()), plan.experts);
  in_block(static_cast<int>(counters.start - counters.earlier),
           [&](int i) { counters.earlier[i] = 0; });
  __syncthreads();
  gpu::await_predecessor();

  if (sharing.block_counts == nullptr) {
    count_all(plan, sharing, counters);
  } else {
    count_slice(plan, sharing, counters.ranks + gpu::warp() * plan.experts);
    add_other_blocks(plan, sharing, counters);
  }
  __syncthreads();
  find_starts(plan, counters);
  __syncthreads();
  place_slice(plan, sharing, counters, faults);
  mark_padding(plan, counters);
  if (blockIdx.x > 0) return;
  in_block(plan.experts + 1, [&](int expert) {
    element_at<int32_t>(plan.offsets.at(expert)) = counters.start[expert];
    if (expert < plan.experts) element_at<int32_t>(plan.counts.at(expert)) = counters.count[expert];
  });
}

}  // namespace

void launch_route(const RoutePlan& plan, int32_t* workspace, const runtime::Stream& stream,
                  FaultSink faults) {
  const RouteGrid route(plan.choices, plan.experts);
  const auto warp_choices =
      ceil_div<uint32_t>(greater(plan.choices, 1), route.blocks * route.warps);
  const Sharing sharing{
      .slice = Divisor(round_up<uint32_t>(warp_choices, kWarp)),
      .expert_bits = static_cast<int>(std::bit_width<uint32_t>(greater(plan.experts, 1) - 1)),
      .block_counts = route.counts_first && plan.experts > 0 ? workspace : nullptr};
  const gpu::Grid grid{route.blocks, route.warps * kWarp, route.counters * sizeof(int32_t)};
  if (route.counts_first) gpu::launch(count_choices, grid, stream, plan, sharing);
  gpu::launch(place_choices, grid, stream, plan, sharing, faults);
}

}  // namespace seamops::moe
