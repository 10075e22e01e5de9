// The C functions of engram_gate.
#include "ops/engram/gate.h"

#include "api/operator.h"
#include "core/overlap.h"
#include "ops/engram/checks.h"
#include "ops/engram/signature.h"
#include "rows/planner.h"

namespace seamops::engram {
namespace {

using rows::expect_gradient;
using rows::expect_like;

// `value`, [..., H], seen as [..., G, H].
Tensor for_each_branch(const seamops_tensor& value, int64_t branches) {
  seamops_tensor repeated = value;
  const int axis = repeated.rank++ - 1;
  repeated.shape[axis + 1] = std::exchange(repeated.shape[axis], branches);
  repeated.strides[axis + 1] = std::exchange(repeated.strides[axis], 0);
  return {"value", &repeated};
}

template <class Args>
float not_negative(const Arguments<Args>& args, const double& member) {
  if (args.finite(member) < 0)
    refuse(args.name_of(member), " is ", member, ", expected at least 0");
  return static_cast<float>(member);
}

struct CheckedInputs {
  Tensor hidden, key, value, query_gamma, key_gamma, mask;
  int64_t branches;
  rows::Planner planner;

  template <class Args>
  CheckedInputs(Arguments<Args>& args, GateInputs& plan)
      : hidden(expect_branches(args.tensor(args.hidden))),
        key(expect_like(args.tensor(args.key).expect_given(), hidden)),
        value(args.tensor(args.value).expect_dtype(kActivationTypes)),
        query_gamma(args.tensor(args.query_gamma).expect_dtype(kFloatTypes)),
        key_gamma(args.tensor(args.key_gamma).expect_dtype(kFloatTypes)),
        mask(args.tensor(args.mask)),
        branches(hidden.size(hidden.rank() - 2)),
        planner(plan.shape, hidden.shape(), hidden.dtype()) {
    const auto sizes = hidden.shape().sizes;
    value.expect_shape(ExtendedShape(sizes.first(sizes.size() - 2), sizes.back()).shape(),
                       ", that of hidden without its branches");
    for (const Tensor* gamma : {&query_gamma, &key_gamma})
      gamma->expect_shape(Shape(sizes.last(2)), ", the last two sizes of hidden");
    const auto width = static_cast<double>(greater<int64_t>(sizes.back(), 1));
    plan.shape.is_reduced = true;
    plan.eps = not_negative(args, args.eps);
    plan.min_score = not_negative(args, args.min_score);
    plan.gamma_offset = args.finite(args.gamma_offset);
    plan.reciprocal_width = static_cast<float>(1 / width);
    plan.score_scale = static_cast<float>(1 / std::sqrt(width));
    plan.adds_hidden = args.add_hidden != 0;
    plan.mask = check_mask(mask, hidden, hidden.rank() - 2);
    plan.query_gamma = planner.weights(query_gamma);
    plan.key_gamma = planner.weights(key_gamma);
    plan.value = planner.rows(for_each_branch(*args.value, branches));
    plan.hidden = planner.rows(hidden);
    plan.key = planner.rows(key);
  }

  void expect_apart(std::initializer_list<const Tensor*> outputs, const Tensor& grad = {}) const {
    expect_disjoint(outputs, {&grad, &hidden, &key, &value, &query_gamma, &key_gamma, &mask});
  }

 private:
  static Tensor expect_branches(const Tensor& tensor) {
    if (tensor.expect_dtype(kActivationTypes).rank() < 2) tensor.expect_rank(2, "[..., G, H]");
    return tensor;
  }
};

struct EngramGate : rows::RowOperator<EngramGate> {
  using Args = engram_gate::Args;
  static constexpr const Signature& kSignature = engram_gate::kSignature;

  static GatePlan check(Arguments<Args>& args) {
    GatePlan plan;
    CheckedInputs in(args, plan);
    const Tensor out = expect_like(args.tensor(args.out).expect_given(), in.hidden);
    in.expect_apart({&out});
    plan.out = in.planner.rows(out);
    return plan;
  }
};

struct BackwardPlans {
  GateBackwardPlan branches;
  ValueGradientPlan value;  // with no grad_value unless it is needed

  // In the workspace, the gates follow the partial sums. These two functions count in floats.
  int64_t gates_offset() const { return branches.shape.partial_sums_offset(1, 0); }
  int64_t workspace_size() const {
    return gates_offset() + (value.grad_value ? branches.shape.rows : 0);
  }

  template <class Run>
  void run_each(void* workspace, Run run) {
    if (!value.grad_value) return run(branches);
    value.gates = branches.gates = static_cast<float*>(workspace) + gates_offset();
    run(branches);
    run(value);
  }
};

struct EngramGateBackward {
  using Args = engram_gate_backward::Args;
  using Rows = rows::RowOperator<EngramGate>;
  static constexpr const Signature& kSignature = engram_gate_backward::kSignature;
  static constexpr const FaultRule* kFaultRules = nullptr;

  static BackwardPlans check(Arguments<Args>& args) {
    BackwardPlans plans;
    GateBackwardPlan& plan = plans.branches;
    CheckedInputs in(args, plan);
    const Tensor grad = expect_like(args.tensor(args.grad).expect_given(), in.hidden);
    const Tensor for_hidden = expect_gradient(args.tensor(args.grad_hidden), in.hidden);
    const Tensor for_key = expect_gradient(args.tensor(args.grad_key), in.key);
    const Tensor for_value = expect_gradient(args.tensor(args.grad_value), in.value);
    const Tensor for_query_gamma =
        expect_gradient(args.tensor(args.grad_query_gamma), in.query_gamma);
    const Tensor for_key_gamma = expect_gradient(args.tensor(args.grad_key_gamma), in.key_gamma);
    in.expect_apart({&for_hidden, &for_key, &for_value, &for_query_gamma, &for_key_gamma}, grad);
    plan.grad = in.planner.rows(grad);
    plan.grad_hidden = in.planner.rows(for_hidden);
    plan.grad_key = in.planner.rows(for_key);
    if (in.branches == 1) {
      plan.grad_value = in.planner.rows(for_value);
    } else {
      rows::Planner planner(plans.value.shape, in.value.shape(), in.value.dtype());
      plans.value.branches = in.branches;
      plans.value.mask = plan.mask;
      plans.value.grad = planner.rows(grad);
      plans.value.grad_value = planner.rows(for_value);
    }
    in.planner.sum_columns_of_product(
        args.device(), {plan.query_gamma, plan.key_gamma}, plan.gamma_offset,
        {rows::as_weights(for_query_gamma), rows::as_weights(for_key_gamma)});
    return plans;
  }

  static size_t workspace_bytes(Arguments<Args>& args) {
    return sizeof(float) * check(args).workspace_size();
  }

  static void run_on_cpu(BackwardPlans plans, void* workspace) {
    plans.run_each(workspace, [&](const auto& plan) { Rows::run_on_cpu(plan, workspace); });
  }

  template <class Plans>  // so that a build with no GPU back end never names its kernels
  static void run_on_gpu(Plans plans, void* workspace, const runtime::Stream& stream,
                         FaultSink faults) {
    plans.run_each(workspace,
                   [&](const auto& plan) { Rows::run_on_gpu(plan, workspace, stream, faults); });
  }
};

}  // namespace
}  // namespace seamops::engram

SEAMOPS_DEFINE_OPERATOR(engram_gate, seamops::engram::EngramGate)
SEAMOPS_DEFINE_OPERATOR(engram_gate_backward, seamops::engram::EngramGateBackward)
