// The kernel for a small batch of usual rows: 16-bit tensors with one axis of rows and one row of
// weights, and a result that is plain or in e4m3 with fp32 scales. core/pins.h says why it exists.
//
// A plan that wants it has a member `describe(Usual& usual)`, which calls
//
//   usual.takes(tensors...)     for the rows, pairs of rows, weights and result that it is given
//   usual.lacks(tensors...)     for those that a usual call leaves out
//   usual.has(option, value)    for each option that the formula branches on
//   usual.reduces()             if the formula itself reduces along the row
#pragma once

#include "core/pins.h"
#include "rows/gpu/held_row.cuh"

namespace seamops::rows {

enum class UsualResult : uint8_t { plain, fp8_blocks, fp8_rows };

template <class T, UsualResult kResult>
class UsualPins {
 public:
  template <class Plan>
  SEAMOPS_INLINE UsualPins(Plan& plan, Layout& layout) {
    plan.describe(*this);
    pins_(plan.shape.group_count, 1);
    pins_(layout.lane_bits, 5);
    layout.rows_ahead = UINT32_MAX;
    if (kResult == UsualResult::fp8_blocks) pins_(layout.block_lane_bits, 4);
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

  template <class... Tensors>
  SEAMOPS_INLINE void lacks(Tensors&... tensors) {
    (pins_(tensors.dtype, DType::none), ...);
  }

  template <class Option>
  SEAMOPS_INLINE void has(Option& option, std::type_identity_t<Option> value) {
    pins_(option, value);
  }

  SEAMOPS_INLINE void reduces() { is_reduced_ = true; }

 private:
  SEAMOPS_INLINE void pin_one_axis(FlatRows& rows) {
    pins_.only_if(rows.axes <= 1);
    rows.axes = 1;
  }

  SEAMOPS_INLINE void pin(Weights& weights) { pins_(weights.dtype, kHalfType<T>); }

  SEAMOPS_INLINE void pin(FlatRows& rows) {
    pin_one_axis(rows);
    pins_(rows.dtype, kHalfType<T>);
    pins_(rows.first.stride[0], sizeof(T));
  }

  SEAMOPS_INLINE void pin(Pair<FlatRows>& pair) { takes(pair.first, pair.second); }

  SEAMOPS_INLINE void pin(QuantizedRows& result) {
    pins_(result.given_scale, nullptr);
    if (kResult == UsualResult::plain) {
      pins_(result.quantizer.dtype, DType::none);
      return pin(result.values);
    }
    is_reduced_ |= kResult == UsualResult::fp8_rows;
    pins_.to_format(result.quantizer, DType::e4m3fn, DType::float32);
    pins_.either(result.quantizer.rule, ScaleRule::amax, ScaleRule::power_of_two);
    pins_(result.is_one_block, kResult == UsualResult::fp8_rows);
    pins_(result.scales.layout, ScaleLayout::strided);
    pins_(result.scales.has_padding, false);
    pins_(result.scales.group_bits, 0);
    pin_one_axis(result.values);
    pin_one_axis(result.scales.starts);
  }

  Pins pins_;
  bool is_reduced_ = false;
};

template <class Plan, class T, UsualResult kResult, int kSlots>
static __global__ SEAMOPS_LAUNCH_BOUNDS(1024, 1) void usual_row_kernel(
    const SEAMOPS_GRID_CONSTANT Plan given_plan, const SEAMOPS_GRID_CONSTANT Layout given_layout) {
  Plan plan = given_plan;
  Layout layout = given_layout;
  const UsualPins<T, kResult> pins(plan, layout);
  if (plan.shape.is_reduced) __builtin_assume(layout.warps > 1);
  HeldRow<T, kSlots, 0, 0, true> row(plan.shape, layout);
  row.move_to(row.worker(), 0);
  gpu::await_predecessor();
  plan(row);
}

template <class T, UsualResult kResult, int kSlots, class Plan>
bool try_launch_pinned(const Plan& plan, const runtime::Stream& stream) {
  if (plan.shape.is_reduced && plan.shape.width > int64_t{kWarp} * kWarp * kVector * kSlots)
    return false;
  Layout layout(plan.shape, kSlots, kWarp, nullptr,
                runtime::properties(stream.device()).multiprocessors);
  Plan pinned_plan = plan;
  Layout pinned_layout = layout;
  if (!UsualPins<T, kResult>(pinned_plan, pinned_layout).hold()) return false;
  gpu::launch(usual_row_kernel<Plan, T, kResult, kSlots>, layout.grid, stream, plan, layout);
  return true;
}

// The batch must be small, and its rows must move as vectors of T.
template <class T, class Plan>
bool try_launch_usual(const Plan& plan, const runtime::Stream& stream) {
  using enum UsualResult;
  if constexpr (requires { plan.out.quantizer; }) {
    if (plan.out.quantizer && !plan.out.is_one_block)
      return try_launch_pinned<T, fp8_blocks, 1>(plan, stream);
    if (plan.out.quantizer) {
      return try_launch_pinned<T, fp8_rows, 1>(plan, stream) ||
             try_launch_pinned<T, fp8_rows, 2>(plan, stream);
    }
  }
  return try_launch_pinned<T, plain, 1>(plan, stream);
}

}  // namespace seamops::rows
