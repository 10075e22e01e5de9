// One block finds and counts each owner's ids, a thread an owner. Then a thread takes an id or a
// slot.
#include "gpu/fault.cuh"
#include "gpu/scan.cuh"
#include "gpu/tasks.cuh"
#include "ops/engram/bucket.h"

namespace seamops::engram {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void count_requests(const
                                                           SEAMOPS_GRID_CONSTANT BucketPlan plan,
                                                           Buckets buckets) {
  gpu::await_predecessor();
  gpu::for_each_item(plan.owners + 1, [&](int64_t owner) {
    buckets.starts[owner] = buckets.find_start(plan, owner);
  });
  __syncthreads();
  int32_t kept = 0;
  for (int64_t owner = threadIdx.x; owner - threadIdx.x < plan.owners; owner += kThreads) {
    const int64_t count = owner < plan.owners ? buckets.requests_to(plan, owner) : 0;
    const auto [before, total] = gpu::scan_block(static_cast<int32_t>(count));
    if (owner < plan.owners) {
      buckets.kept[owner] = kept + before;
      plan.counts.set_index(count, owner);
    }
    kept += total;
  }
}

__global__ void place_ids(const SEAMOPS_GRID_CONSTANT BucketPlan plan, SortedIds sorted,
                          Buckets buckets, FaultSink faults) {
  gpu::await_predecessor();
  gpu::for_each_item(plan.ids.count, [&](int64_t i) {
    if (const Fault fault = buckets.place(plan, sorted, i, true)) gpu::record(faults, fault);
  });
  gpu::for_each_item(plan.slots, [&](int64_t slot) { buckets.fill_slot(plan, slot); });
}

}  // namespace

void launch_bucket(const BucketPlan& plan, const SortedIds& sorted, const Buckets& buckets,
                   const runtime::Stream& stream, FaultSink faults) {
  gpu::launch(count_requests, {1, kThreads}, stream, plan, buckets);
  gpu::launch(place_ids, gpu::grid_for_items(greater(plan.ids.count, plan.slots), stream), stream,
              plan, sorted, buckets, faults);
}

}  // namespace seamops::engram
