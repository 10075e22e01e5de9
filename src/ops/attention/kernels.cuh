// The prologue's GPU kernels. A forward call launches exactly one.
#pragma once

#include "gpu/fault.cuh"
#include "ops/attention/backward.h"
#include "ops/attention/plan.h"
#include "seamops/runtime/stream.h"

namespace seamops::attention {

template <int kRank>
bool moves_in_vectors(const View<kRank>& view, int vector) {
  return view.dtype != DType::float64 &&
         view.rows_align_to(lesser(vector * size_of(view.dtype), 16));
}

// Each try_launch needs a plan that passes prologue.cu's fits_subwarps(), and returns false if it
// is past that kernel's own limits. The streaming kernel takes vectors of eight elements or of
// four, the others of eight.
bool try_launch_streaming(const Plan& plan, int vector, const runtime::Stream& stream,
                          FaultSink faults);
bool try_launch_usual(const Plan& plan, const runtime::Stream& stream, FaultSink faults);
bool try_launch_rotating(const Plan& plan, const runtime::Stream& stream, FaultSink faults);
bool try_launch_extended(const ExtendedPlan& plan, const runtime::Stream& stream, FaultSink faults);

void launch_generic(const ExtendedPlan& plan, const runtime::Stream& stream, FaultSink faults);
void launch_generic_backward(const BackwardPlan& plan, float* workspace,
                             const runtime::Stream& stream, FaultSink faults);

// Block `block` of `blocks` checks its share of the index values. Keeping this apart leaves the
// threads that move data only to treat a bad value as padding.
SEAMOPS_DEVICE void record_faults(const Tokens& tokens, const FaultSink& faults, int64_t block,
                                  int64_t blocks) {
  for (int64_t i = block * blockDim.x + threadIdx.x; i < tokens.check_count();
       i += blocks * blockDim.x) {
    if (const Fault fault = tokens.find_fault(i)) gpu::record(faults, fault);
  }
}

}  // namespace seamops::attention
