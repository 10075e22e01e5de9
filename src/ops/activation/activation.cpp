// The C functions of gated_activation and its backward.
#include <cmath>

#include "api/operator.h"
#include "core/overlap.h"
#include "ops/activation/plans.h"
#include "ops/activation/signature.h"
#include "rows/planner.h"

namespace seamops::activation {
namespace {

constexpr const char* kExpertRule = "a row of bias, below ";

// The arguments that the forward and the backward share.
class CheckedInputs {
 public:
  Tensor x, up, bias, row_expert;

  template <class Args>
  CheckedInputs(Arguments<Args>& args, Inputs& plan)
      : x(rows::expect_rows(args.tensor(args.x))),
        up(args.tensor(args.x_up)),
        bias(args.tensor(args.bias)),
        row_expert(args.tensor(args.row_expert)),
        split_(up ? SEAMOPS_SPLIT_NONE : args.split),
        shape_(x.shape().sizes.first(x.rank() - 1), x_width() / (is_packed() ? 2 : 1)),
        planner_(plan.shape, shape_.shape(), x.dtype()) {
    if (up) {
      up.expect_dtype({x.dtype()}, " like the gate").expect_shape(x.shape(), " like the gate");
      bias.expect_absent(" with a separate gate and up");
      if (args.split != SEAMOPS_SPLIT_HALVES) {
        refuse("split is '", kSplits[args.split],
               "' for a separate gate and up, expected its default");
      }
    } else if (is_packed() && x_width() % 2 != 0) {
      refuse("x has shape ", x.shape(), ", expected an even width, for the gate and the up");
    }
    check_numbers(args, plan);
    if (row_expert) {
      planner_.keep_empty_rows();
      row_expert.expect_dtype(kIndexTypes)
          .expect_shape({plan.shape.rows}, ", one for each row of x");
    }
    if (bias && bias.expect_dtype(kFloatTypes).rank() == 2) {
      row_expert.expect_given(" with a bias for each expert");
      bias.expect_shape({bias.size(0), x_width()});
      plan.shape.has_group_bound = true;
    } else if (bias) {
      bias.expect_shape({x_width()}, ", or a row of that width for each expert");
    }
    plan.shape.group_of = row_expert.view<1>();
    plan.x = split(x, up);
    plan.bias = split(planner_.weights(bias));
    if (bias && bias.dtype() != x.dtype()) plan.shape.vector_type = DType::none;
  }

  Shape result_shape() const { return shape_.shape(); }
  rows::Planner& planner() { return planner_; }

  rows::Pair<FlatRows> split(const Tensor& first, const Tensor& second) {
    if (!is_packed()) return {planner_.rows(first), planner_.rows(second)};
    return planner_.split(planner_.rows(first), split_ == SEAMOPS_SPLIT_INTERLEAVED);
  }

  rows::Pair<rows::Weights> split(const rows::Weights& weights) const {
    if (!is_packed()) return {weights, {}};
    return planner_.split(weights, split_ == SEAMOPS_SPLIT_INTERLEAVED);
  }

 private:
  bool is_packed() const { return split_ != SEAMOPS_SPLIT_NONE; }
  int64_t x_width() const { return x.size(x.rank() - 1); }

  template <class Args>
  void check_numbers(const Arguments<Args>& args, Inputs& plan) const {
    plan.activation = args.activation;
    plan.alpha = args.finite(args.alpha);
    const bool has_up = up || is_packed();
    // Adding -0 changes nothing, where +0 would change the sign of a zero.
    plan.up_offset = !has_up ? 1 : args.up_offset == 0 ? -0.0F : args.finite(args.up_offset);
    plan.limit = args.limit == -1 ? INFINITY : static_cast<float>(args.limit);
    if (!(plan.limit >= 0)) refuse("limit is ", args.limit, ", expected at least 0");
    if (args.alpha != 1 && args.activation != SEAMOPS_ACTIVATION_SILU) {
      refuse("alpha is ", args.alpha, " for '", kActivations[args.activation],
             "', expected 1 unless the activation is 'silu'");
    }
    if (args.up_offset != 0 && !has_up) {
      refuse("up_offset is ", args.up_offset, ", expected 0 where there is no up");
    }
  }

  int32_t split_;
  ExtendedShape shape_;
  rows::Planner planner_;
};

struct Forward : rows::RowOperator<Forward> {
  using Args = gated_activation::Args;
  static constexpr const Signature& kSignature = gated_activation::kSignature;
  static constexpr FaultRule kFaultRules[] = {
      {&kSignature, offsetof(Args, row_expert), kExpertRule}};

  static ForwardTensors check(Arguments<Args>& args) {
    ForwardTensors plan;
    CheckedInputs in(args, plan);
    const CheckedRows out = check_result(args, in.result_shape(), in.x.dtype());
    expect_disjoint({&out.values, &out.scales},
                    {&in.x, &in.up, &in.bias, &in.row_expert, &out.given_scale});
    plan.out = in.planner().result(out);
    return plan;
  }

  template <class Run>
  static void with_variant(const ForwardTensors& plan, Run run) {
    const bool is_plain =
        !plan.bias.first && !plan.shape.group_of && std::isinf(plan.limit) && plan.up_offset == 0;
    is_plain ? run(PlainForwardPlan{plan}) : run(ForwardPlan{plan});
  }
};

struct Backward : rows::RowOperator<Backward> {
  using Args = gated_activation_backward::Args;
  static constexpr const Signature& kSignature = gated_activation_backward::kSignature;
  static constexpr FaultRule kFaultRules[] = {
      {&kSignature, offsetof(Args, row_expert), kExpertRule}};

  static BackwardTensors check(Arguments<Args>& args) {
    BackwardTensors plan;
    CheckedInputs in(args, plan);
    const Tensor grad =
        args.tensor(args.grad).expect_dtype(kActivationTypes).expect_shape(in.result_shape());
    const Tensor grad_x = rows::expect_gradient(args.tensor(args.grad_x).expect_given(), in.x);
    const Tensor grad_up = rows::expect_gradient(args.tensor(args.grad_x_up), in.up);
    const Tensor grad_bias = rows::expect_gradient(args.tensor(args.grad_bias), in.bias);
    if (in.up) grad_up.expect_given(" with x_up");
    expect_disjoint({&grad_x, &grad_up, &grad_bias},
                    {&grad, unless_replaced(in.x, grad_x), unless_replaced(in.up, grad_up),
                     &in.bias, &in.row_expert});
    plan.grad = in.planner().rows(grad);
    plan.grad_x = in.split(grad_x, grad_up);
    const auto [for_gate, for_up] = in.split(rows::as_weights(grad_bias));
    in.planner().sum_columns(grad.device(), for_gate, for_up);
    return plan;
  }

  template <class Run>
  static void with_variant(const BackwardTensors& plan, Run run) {
    plan.shape.parts > 0 ? run(BackwardPlan<true>{plan}) : run(BackwardPlan<false>{plan});
  }
};

}  // namespace
}  // namespace seamops::activation

SEAMOPS_DEFINE_OPERATOR(gated_activation, seamops::activation::Forward)
SEAMOPS_DEFINE_OPERATOR(gated_activation_backward, seamops::activation::Backward)
