// Chooses the GPU kernel.
#include "core/divisor.h"
#include "core/scaling.h"
#include "gpu/quantise.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/prologue.h"

namespace seamops::attention {
namespace {

template <int kRank>
bool loads_in_chunks(const View<kRank>& view) {
  return view.dtype != DType::float64 && view.rows_align_to(16);
}

bool fits_lane_groups(const Part& part, const Rope& rope) {
  if (part.heads == 0) return true;
  // A lane's two chunks start at multiples of 8, or of an MX block, within each half.
  const int unit = part.scaling == Scaling::mx ? kMxBlock : 8;
  const int pairs = part.gets_rope ? rope.pairs : 0;
  return part.width > 0 && part.width <= kMaxHeadWidth && part.width % (2 * unit) == 0 &&
         pairs % unit == 0 && loads_in_chunks(part.source) &&
         part.destination.rows_align_to(part.scaling == Scaling::none ? 16 : 8) &&
         (!part.gamma || loads_in_chunks(part.gamma)) &&
         (!part.gets_rope || loads_in_chunks(rope.table)) &&
         (part.scaling != Scaling::fixed_per_channel || loads_in_chunks(part.scale));
}

bool fits_lane_groups(const Plan& plan, const runtime::DeviceProperties& device) {
  for (const Part& part : plan.parts) {
    if (!fits_lane_groups(part, plan.rope) ||
        !gpu::quantises_chunks(part.destination.dtype, device))
      return false;
  }
  return plan.tokens.count > 0 && plan.total_heads() > 0 &&
         greater(greater(plan.tokens.count, plan.tokens.capacity), plan.block_size) <
             Divisor::kLimit;
}

}  // namespace

void launch_gpu_kernel(const Plan& plan, const runtime::Stream& stream, FaultSink faults) {
  const auto try_launch = plan.rotation ? try_launch_rotating : try_launch_streaming;
  if (!fits_lane_groups(plan, runtime::properties(stream.device())) ||
      !try_launch(plan, stream, faults)) {
    launch_generic(plan, stream, faults);
  }
}

}  // namespace seamops::attention
