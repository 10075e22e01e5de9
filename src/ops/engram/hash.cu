// A thread takes one head of one token, through all the orders.
#include "gpu/fault.cuh"
#include "gpu/tasks.cuh"
#include "ops/engram/hash.h"

namespace seamops::engram {
namespace {

__global__ void hash_tokens(const SEAMOPS_GRID_CONSTANT HashPlan plan, WideDivisor heads,
                            FaultSink faults) {
  gpu::await_predecessor();
  gpu::for_each_item(plan.count * heads.value(), [&](int64_t item) {
    const auto [t, head] = heads.divide(item);
    if (const Fault fault = plan.hash(t, static_cast<int>(head), static_cast<int>(head) + 1))
      gpu::record(faults, fault);
  });
  gpu::for_each_item(plan.check_count(), [&](int64_t i) {
    if (const Fault fault = plan.find_fault(i)) gpu::record(faults, fault);
  });
}

}  // namespace

void launch_hash(const HashPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const WideDivisor heads(plan.heads);
  const int64_t items = greater(plan.count * heads.value(), plan.check_count());
  gpu::launch(hash_tokens, gpu::grid_for_items(items, stream), stream, plan, heads, faults);
}

}  // namespace seamops::engram
