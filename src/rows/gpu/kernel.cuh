// Runs a formula on a GPU, with the first kernel that takes the call: one with pinned options
// (usual.cuh), one that holds the row in registers (held_row.cuh, then mixed_row.cuh), or one that
// reads it again for each pass (streamed_row.cuh).
#pragma once

#include "rows/gpu/column_sums.h"
#include "rows/gpu/held_row.cuh"
#include "rows/gpu/mixed_row.cuh"
#include "rows/gpu/streamed_row.cuh"
#include "rows/gpu/usual.cuh"
#include "rows/gpu/workers.cuh"
#include "rows/planner.h"

namespace seamops::rows {

template <int kSlots, int kRegisters, class Plan>
bool try_launch_held(const Plan& plan, void* workspace, const runtime::Stream& stream,
                     FaultSink faults) {
  constexpr int kThreads = most_threads(kRegisters);
  const RowShape& shape = plan.shape;
  const runtime::DeviceProperties& device = runtime::properties(stream.device());
  auto found = held_layout<kSlots, kThreads>(plan, workspace, device.multiprocessors);
  if (!found) return false;
  Layout& layout = *found;
  if (Plan::kPrefetches) layout.plan_prefetch(shape, device.multiprocessors);
  plan_staging<kSlots>(plan, layout, device);
  const auto launch = [&]<class T>(T) {
    gpu::launch(
        row_kernel<Plan, HeldRow<T, kSlots, Plan::kColumnSums, Plan::kStagedLoads>, kThreads, 1>,
        layout.grid, stream, plan, layout, faults);
  };
  shape.vector_type == DType::bfloat16 ? launch(BFloat16{}) : launch(Float16{});
  return true;
}

template <class Plan>
bool try_launch_held(const Plan& plan, void* workspace, const runtime::Stream& stream,
                     FaultSink faults) {
  const runtime::DeviceProperties& device = runtime::properties(stream.device());
  const RowShape& shape = plan.shape;
  if (shape.vector_type == DType::none) return false;
  if constexpr (requires { plan.out.quantizer; }) {
    if (!gpu::is_native(plan.out.quantizer.dtype, device)) return false;
  }
  constexpr int64_t kElementsToFill = int64_t{1024} * kVector;  // one multiprocessor
  const bool is_small = shape.rows * shape.width <= kElementsToFill * device.multiprocessors;
  if (try_launch_usual(plan, is_small, workspace, stream)) return true;
  if constexpr (Plan::kHasSmallKernel) {
    if (is_small && try_launch_held<1, 64>(plan, workspace, stream, faults)) return true;
  }
  if (try_launch_held<Plan::kSlots, Plan::kRegisters>(plan, workspace, stream, faults)) return true;
  if constexpr (Plan::kHasWideKernel)
    return try_launch_held<2 * Plan::kSlots, Plan::kRegisters>(plan, workspace, stream, faults);
  return false;
}

template <class Plan>
bool try_launch_mixed(const Plan& plan, void* workspace, const runtime::Stream& stream,
                      FaultSink faults) {
  constexpr int kThreads = most_threads(Plan::kRegisters);
  if (!plan.shape.has_vectors) return false;
  const auto layout = held_layout<kMixedSlots, kThreads>(
      plan, workspace, runtime::properties(stream.device()).multiprocessors);
  if (layout) {
    gpu::launch(row_kernel<Plan, MixedRow<Plan::kColumnSums>, kThreads, 1>, layout->grid, stream,
                plan, *layout, faults);
  }
  return layout.has_value();
}

template <class Plan>
void launch_streamed(const Plan& plan, void* workspace, const runtime::Stream& stream,
                     FaultSink faults) {
  if constexpr (requires { plan.general(); }) {
    launch_streamed(plan.general(), workspace, stream, faults);
  } else {
    constexpr int kWarps = StreamedRow::kMostWarps;
    const RowShape& shape = plan.shape;
    // A reduction wants a thread for each vector. Otherwise longer spans spread the setup.
    const int slots = shape.is_reduced || shape.width <= kWarp * kVector ? 1 : 4;
    const Layout layout(shape, slots, kWarps, workspace,
                        runtime::properties(stream.device()).multiprocessors);
    gpu::launch(row_kernel < Plan, StreamedRow, kWarps * kWarp, Plan::kColumnSums == 0 ? 3 : 2 >,
                layout.grid, stream, plan, layout, faults);
  }
}

template <class Plan>
void launch_rows(const Plan& plan, void* workspace, const runtime::Stream& stream,
                 FaultSink faults) {
  bool is_launched = try_launch_held(plan, workspace, stream, faults);
  if constexpr (Plan::kHasMixedKernel)
    is_launched = is_launched || try_launch_mixed(plan, workspace, stream, faults);
  if (!is_launched) launch_streamed(plan, workspace, stream, faults);
  if (plan.shape.parts > 0) launch_column_sums(plan.shape, static_cast<float*>(workspace), stream);
}

}  // namespace seamops::rows
