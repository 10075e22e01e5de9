// Chooses the GPU kernel.
#include "core/divisor.h"
#include "core/quantizer.h"
#include "gpu/encode.cuh"
#include "ops/attention/kernels.cuh"
#include "ops/attention/prologue.h"

namespace seamops::attention {
namespace {

bool fits_subwarps(const Part& part, const ExtendedPlan& plan, int vector) {
  if (part.heads == 0) return true;
  // A lane's two vectors start at multiples of a vector, or of a scale's block, within each half.
  const int unit = greater(part.block(), vector);
  const int pairs = plan.rotary_pairs(part);
  const int start = part.gets_rope ? plan.rope_start : 0;
  return part.width > 0 && part.width % (2 * unit) == 0 && pairs % unit == 0 && start % unit == 0 &&
         moves_in_vectors(part.source, vector) &&
         moves_in_vectors(part.destination, vector / part.quantizer.format.codes_per_byte()) &&
         (part.scaling != Scaling::fixed_per_channel || moves_in_vectors(part.scale, vector));
}

bool fits_subwarps(const ExtendedPlan& plan, int vector, const runtime::DeviceProperties& device) {
  for (const Part& part : plan.parts) {
    if (!fits_subwarps(part, plan, vector) || !gpu::is_native(part.destination.dtype, device))
      return false;
  }
  // Q and K have the same bits whether or not V is copied, so they take the same kernel.
  if (plan.skips_v && plan.parts[2].width % (2 * vector) != 0) return false;
  return plan.tokens.count > 0 && plan.total_heads() > 0 &&
         greater(greater(plan.tokens.count, plan.tokens.capacity), plan.block_size) <
             Divisor::kLimit;
}

bool try_launch_on_subwarps(const ExtendedPlan& plan, const runtime::Stream& stream,
                            FaultSink faults) {
  const auto fits = [&](int vector) {
    return fits_subwarps(plan, vector, runtime::properties(stream.device()));
  };
  if (plan.is_extended)
    return !plan.rotation && fits(gpu::kVector) && try_launch_extended(plan, stream, faults);
  if (plan.rotation) return fits(gpu::kVector) && try_launch_rotating(plan, stream, faults);
  if (fits(gpu::kVector)) {
    return try_launch_usual(plan, stream, faults) ||
           try_launch_streaming(plan, gpu::kVector, stream, faults);
  }
  return fits(gpu::kVector / 2) && try_launch_streaming(plan, gpu::kVector / 2, stream, faults);
}

}  // namespace

void launch_gpu_kernel(const ExtendedPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  if (!try_launch_on_subwarps(plan, stream, faults)) launch_generic(plan, stream, faults);
}

}  // namespace seamops::attention
