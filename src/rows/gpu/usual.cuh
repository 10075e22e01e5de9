// Kernels with their options pinned (core/pins.h), for the usual calls: 16-bit tensors with one
// axis of rows, and a result that is plain, in e4m3 with fp32 scales, or in NVFP4 or MXFP4. The
// kernel for small batches takes bf16 and fp16, and has no fp4. The one for large batches takes
// only bf16, and exists only where instructions and not memory set the time.
//
// A plan that wants them has a member `describe(Usual& usual)`, which calls
//
//   usual.takes(tensors...)     for the rows, pairs of rows, weights and result that it is given
//   usual.may_take(rows...)     for those that may also be absent
//   usual.lacks(tensors...)     for those that a usual call leaves out
//   usual.repeats(rows)         for rows that are given with two axes
//   usual.has_one_axis(rows)    for any other FlatRows that the formula reads
//   usual.has_fp8(quantized)    for a quantised input
//   usual.has(option, value)    for each option that the formula branches on
//   usual.has_groups()          if the weights may have more than one row
//   usual.reduces()             if the formula itself reduces along the row
#pragma once

#include "core/pins.h"
#include "rows/gpu/held_row.cuh"
#include "rows/gpu/workers.cuh"

namespace seamops::rows {

enum class UsualResult : uint8_t { plain, fp8_blocks, fp8_rows, nvfp4, mxfp4 };

constexpr bool is_fp4(UsualResult result) { return result >= UsualResult::nvfp4; }

template <class T, UsualResult kResult>
class UsualPins {
 public:
  template <class Plan>
  SEAMOPS_INLINE UsualPins(Plan& plan, Layout& layout) {
    plan.describe(*this);
    if (!has_groups_) pins_(plan.shape.group_count, 1);
    pins_(layout.lane_bits, 5);
    layout.rows_ahead = UINT32_MAX;
    if (kResult == UsualResult::fp8_blocks) pins_(layout.block_lane_bits, 4);
    if (is_fp4(kResult)) pins_(layout.block_lane_bits, kResult == UsualResult::nvfp4 ? 1 : 2);
    pins_(plan.shape.is_reduced, is_reduced_);
    if (!is_reduced_) {
      pins_(layout.task_bits, 5);
      return;
    }
    // A block has one row. Zeros for the warps that it lacks change no reduction.
    pins_.only_if(layout.warps > 1);
    layout.warp_bits = 5;
    layout.task_bits = 10;
    layout.tasks_per_block = 1;
    layout.spans = {};
  }

  bool hold() const { return pins_.hold(); }

  template <class... Tensors>
  SEAMOPS_INLINE void takes(Tensors&... tensors) {
    (pin(tensors), ...);
  }

  template <class... Rows>
  SEAMOPS_INLINE void may_take(Rows&... rows) {
    (pin_if_given(rows), ...);
  }

  SEAMOPS_INLINE void repeats(FlatRows& rows) {
    pins_(rows.dtype, kHalfType<T>);
    pins_(rows.first.stride[0], sizeof(T));
  }

  SEAMOPS_INLINE void has_one_axis(FlatRows& rows) {
    pins_.only_if(rows.axes <= 1);
    rows.axes = 1;
  }

  template <class... Tensors>
  SEAMOPS_INLINE void lacks(Tensors&... tensors) {
    (pins_(tensors.dtype, DType::none), ...);
  }

  SEAMOPS_INLINE void has_fp8(QuantizedRows& rows) {
    pins_.to_format(rows.quantizer, DType::e4m3fn, DType::float32);
    pins_.either(rows.quantizer.rule, ScaleRule::amax, ScaleRule::power_of_two);
    pins_(rows.scales.layout, ScaleLayout::strided);
    pins_(rows.scales.has_padding, false);
    pins_(rows.scales.group_bits, 0);
    has_one_axis(rows.values);
    has_one_axis(rows.scales.starts);
  }

  template <class Option>
  SEAMOPS_INLINE void has(Option& option, std::type_identity_t<Option> value) {
    pins_(option, value);
  }

  SEAMOPS_INLINE void has_groups() { has_groups_ = true; }
  SEAMOPS_INLINE void reduces() { is_reduced_ = true; }

 private:
  SEAMOPS_INLINE void pin_if_given(FlatRows& rows) {
    has_one_axis(rows);
    pins_.either(rows.dtype, DType::none, kHalfType<T>);
    pins_.only_if(!rows || rows.element_stride() == sizeof(T));
    rows.first.stride[0] = sizeof(T);
  }

  SEAMOPS_INLINE void pin(Weights& weights) { pins_(weights.dtype, kHalfType<T>); }

  SEAMOPS_INLINE void pin(FlatRows& rows) {
    has_one_axis(rows);
    repeats(rows);
  }

  SEAMOPS_INLINE void pin(Pair<FlatRows>& pair) { takes(pair.first, pair.second); }

  SEAMOPS_INLINE void pin(QuantizedRows& result) {
    if (kResult != UsualResult::nvfp4) pins_(result.given_scale, nullptr);
    if (kResult == UsualResult::plain) {
      pins_(result.quantizer.dtype, DType::none);
      return pin(result.values);
    }
    is_reduced_ |= kResult == UsualResult::fp8_rows;
    pins_(result.is_one_block, kResult == UsualResult::fp8_rows);
    if (!is_fp4(kResult)) return has_fp8(result);
    constexpr bool kIsMx = kResult == UsualResult::mxfp4;
    pins_.to_format(result.quantizer, DType::e2m1x2, kIsMx ? DType::e8m0 : DType::e4m3fn);
    pins_(result.quantizer.rule, kIsMx ? ScaleRule::power_of_two : ScaleRule::two_level);
    has_one_axis(result.values);
    has_one_axis(result.scales.starts);
  }

  Pins pins_;
  bool has_groups_ = false;
  bool is_reduced_ = false;
};

template <class Plan, class T, UsualResult kResult, int kSlots>
static __global__ SEAMOPS_LAUNCH_BOUNDS(1024, 1) void small_usual_kernel(
    const SEAMOPS_GRID_CONSTANT Plan given_plan, const SEAMOPS_GRID_CONSTANT Layout given_layout) {
  Plan plan = given_plan;
  Layout layout = given_layout;
  const UsualPins<T, kResult> pins(plan, layout);
  if (plan.shape.is_reduced) __builtin_assume(layout.warps > 1);
  HeldRow<T, kSlots, 0, 0, Fit::small> row(plan.shape, layout);
  row.move_to(row.worker(), row.own_group());
  gpu::await_predecessor();
  plan(row);
}

// With no options left, a formula that sums no columns fits the fewest registers.
template <class Plan>
inline constexpr int kLargeUsualThreads =
    most_threads(Plan::kColumnSums > 0 ? Plan::kRegisters : 64);

template <class Plan, UsualResult kResult, int kSlots>
static __global__ SEAMOPS_LAUNCH_BOUNDS(kLargeUsualThreads<Plan>, 1) void large_usual_kernel(
    const SEAMOPS_GRID_CONSTANT Plan given_plan, const SEAMOPS_GRID_CONSTANT Layout given_layout) {
  Plan plan = given_plan;
  Layout layout = given_layout;
  const UsualPins<BFloat16, kResult> pins(plan, layout);
  if (plan.shape.is_reduced) __builtin_assume(layout.warps > 1);
  constexpr Fit kFit = Plan::kColumnSums > 0 ? Fit::exact : Fit::any;
  run_worker<HeldRow<BFloat16, kSlots, Plan::kColumnSums, Plan::kStagedLoads, kFit>>(plan, layout,
                                                                                     {});
}

template <class T, UsualResult kResult, class Plan>
bool is_usual(Plan plan, Layout layout) {
  return UsualPins<T, kResult>(plan, layout).hold();
}

template <class T, UsualResult kResult, int kSlots, class Plan>
bool try_launch_small(const Plan& plan, const runtime::Stream& stream) {
  const auto layout = held_layout<kSlots, 1024>(
      plan, nullptr, runtime::properties(stream.device()).multiprocessors);
  if (!layout || !is_usual<T, kResult>(plan, *layout)) return false;
  gpu::launch(small_usual_kernel<Plan, T, kResult, kSlots>, layout->grid, stream, plan, *layout);
  return true;
}

template <class T, class Plan>
bool try_launch_small(const Plan& plan, const runtime::Stream& stream) {
  using enum UsualResult;
  if constexpr (requires { plan.out.quantizer; }) {
    if (plan.out.quantizer && !plan.out.is_one_block)
      return try_launch_small<T, fp8_blocks, 1>(plan, stream);
    if (plan.out.quantizer) {
      return try_launch_small<T, fp8_rows, 1>(plan, stream) ||
             try_launch_small<T, fp8_rows, 2>(plan, stream);
    }
  }
  return try_launch_small<T, plain, 1>(plan, stream);
}

template <UsualResult kResult, class Plan, int kSlots = Plan::kSlots>
bool try_launch_large(const Plan& plan, void* workspace, const runtime::Stream& stream) {
  const runtime::DeviceProperties& device = runtime::properties(stream.device());
  auto layout =
      held_layout<kSlots, kLargeUsualThreads<Plan>>(plan, workspace, device.multiprocessors);
  if (!layout || !is_usual<BFloat16, kResult>(plan, *layout)) return false;
  if (Plan::kColumnSums > 0 && plan.shape.width != int64_t{layout->grid.threads} * kSlots * kVector)
    return false;
  plan_staging<kSlots>(plan, *layout, device);
  if (kSlots > Plan::kSlots && !layout->is_staged) return false;
  gpu::launch(large_usual_kernel<Plan, kResult, kSlots>, layout->grid, stream, plan, *layout);
  return true;
}

// The rows must move as vectors of one type.
template <class Plan>
bool try_launch_usual(const Plan& plan, bool is_small, void* workspace,
                      const runtime::Stream& stream) {
  using enum UsualResult;
  if constexpr (requires(Plan copy, UsualPins<BFloat16, plain> usual) { copy.describe(usual); }) {
    if constexpr (Plan::kHasSmallKernel) {
      if (is_small) {
        return plan.shape.vector_type == DType::bfloat16 ? try_launch_small<BFloat16>(plan, stream)
                                                         : try_launch_small<Float16>(plan, stream);
      }
    }
    if constexpr (requires { plan.out.quantizer; }) {
      if (!plan.out.quantizer) return false;
      if (plan.out.is_one_block) return try_launch_large<fp8_rows>(plan, workspace, stream);
      return try_launch_large<fp8_blocks>(plan, workspace, stream) ||
             try_launch_large<nvfp4>(plan, workspace, stream) ||
             try_launch_large<mxfp4>(plan, workspace, stream);
    } else if constexpr (Plan::kIsBoundByInstructions) {
      if constexpr (Plan::kHasWideKernel) {
        if (plan.shape.width > int64_t{kLargeUsualThreads<Plan>} * Plan::kSlots * kVector)
          return try_launch_large<plain, Plan, 2 * Plan::kSlots>(plan, workspace, stream);
      }
      return try_launch_large<plain>(plan, workspace, stream);
    }
  }
  return false;
}

}  // namespace seamops::rows
