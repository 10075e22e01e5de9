// Turns a row operator's checked tensors into its plan, and runs that plan.
#pragma once

#include <type_traits>

#include "core/quantization.h"
#include "cpu/isa.h"
#include "rows/shape.h"
#include "seamops/runtime/stream.h"

namespace seamops::rows {

// Each function notes in the shape whether its tensor can move as vectors. A tensor may be absent.
class Planner {
 public:
  // For rows of the shape [..., width] and, usually, the dtype `dtype`.
  Planner(RowShape& shape, Shape sizes, DType dtype);

  // Rows of width 0 are passed over, unless something else has an element for each of them.
  void keep_empty_rows() { shape_.rows = all_rows_; }

  FlatRows rows(const Tensor& tensor);

  // [width], or [groups, width].
  Weights weights(const Tensor& tensor);

  // Of a tensor twice as wide as the shape: its two halves, or its even and its odd elements.
  Pair<FlatRows> split(FlatRows rows, bool interleaved) const;
  Pair<Weights> split(Weights weights, bool interleaved) const;

  QuantizedRows result(const CheckedRows& checked);
  QuantizedRows source(const CheckedRows& checked);  // for a formula's `dequantize`

  // Call it last, with where the formula's sums down the columns go.
  void sum_columns(seamops_device device, Weights first, Weights second = {});
  // Where the formula's one sum is the gradient of the product of two weights, each plus `offset`.
  void sum_columns_of_product(seamops_device device, Pair<Weights> factors, float offset,
                              Pair<Weights> gradients);

 private:
  void expect_vectors(bool are_vectors, bool have_one_type = true);

  RowShape& shape_;
  int64_t all_rows_ = 1;
};

// [..., H], in an activation type.
Tensor expect_rows(const Tensor& tensor);

// If it is given: with the shape of `rows`, in any activation type.
Tensor expect_like(const Tensor& tensor, const Tensor& rows);

// If it is given: with the shape and dtype of `input`, which must be given too.
Tensor expect_gradient(const Tensor& gradient, const Tensor& input);

// [width] or [groups, width], for `sum_columns`.
Weights as_weights(const Tensor& tensor);

// A *_rows.cpp file defines these two for its plans.
template <cpu::Isa isa, class Plan>
void run_rows_on_cpu(const Plan& plan, void* workspace);

template <class Plan>
void launch_rows(const Plan& plan, void* workspace, const runtime::Stream& stream,
                 FaultSink faults);

// The rest of what api/operator.h asks of `Op`, whose `check` gives a plan. An operator with a
// `group_of` has one fault rule. One with several kernels has a `with_variant` of its own.
template <class Op>
struct RowOperator {  // NOLINT(bugprone-crtp-constructor-accessibility): only static members
  static constexpr const FaultRule* kFaultRules = nullptr;

  template <class Plan, class Run>
  static void with_variant(const Plan& plan, Run run) {
    run(plan);
  }

  // Only a backward sums down columns.
  template <class Args>
    requires requires(Args args) { args.grad; }
  static size_t workspace_bytes(Arguments<Args>& args) {
    const RowShape shape = Op::check(args).shape;
    return sizeof(float) * shape.partial_sums_offset(shape.column_sums[1] ? 2 : 1, 0);
  }

  template <class Plan>
  static void run_on_cpu(const Plan& plan, void* workspace) {
    const RowShape& shape = plan.shape;
    if constexpr (std::is_array_v<decltype(Op::kFaultRules)>) {
      raise_first_fault(Op::kFaultRules, shape.has_group_bound ? shape.rows : 0, [&](int64_t row) {
        return shape.fault_of(row, shape.group_of.index_at(row));
      });
    }
    Op::with_variant(plan, [&](const auto& variant) {
      cpu::with_active_isa([&](auto isa) { run_rows_on_cpu<isa>(variant, workspace); });
    });
  }

  template <class Plan>
  static void run_on_gpu(const Plan& plan, void* workspace, const runtime::Stream& stream,
                         FaultSink faults) {
    Op::with_variant(plan,
                     [&](const auto& variant) { launch_rows(variant, workspace, stream, faults); });
  }
};

}  // namespace seamops::rows
