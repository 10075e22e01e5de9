// embedding_grad's C functions.
#include "ops/engram/grad.h"

#include "api/operator.h"
#include "core/overlap.h"
#include "ops/engram/checks.h"
#include "ops/engram/signature.h"

namespace seamops::engram {
namespace {

struct Scratch {
  WorkspaceCutter workspace;
  IdSorter sorter;
  PartialSums partial;

  Scratch(void* memory, int64_t ids, int64_t rows, int64_t width, seamops_device device)
      : workspace(memory),
        sorter(workspace, ids, rows, device),
        partial(workspace, ids, width, device == SEAMOPS_CPU) {}
};

struct EmbeddingGrad {
  using Args = embedding_grad::Args;
  static constexpr const Signature& kSignature = embedding_grad::kSignature;
  static constexpr FaultRule kFaultRules[] = {{&kSignature, offsetof(Args, ids), kIdRuleText}};

  // Returns H.
  static int64_t check_inputs(const Tensor& grad, const Tensor& ids) {
    expect_sortable(ids);
    const int64_t width =
        grad.expect_dtype(kActivationTypes).rank() > 0 ? grad.size(grad.rank() - 1) : 1;
    grad.expect_shape(ExtendedShape(ids.shape().sizes, width).shape(), " for ids");
    return width;
  }

  static size_t workspace_bytes(Arguments<Args>& args) {
    const Tensor grad = args.tensor(args.grad);
    const Tensor ids = args.tensor(args.ids);
    const int64_t width = check_inputs(grad, ids);
    return Scratch(nullptr, ids.numel(), args.integer(args.num_rows, 0), width, ids.device())
        .workspace.bytes();
  }

  static GradPlan check(Arguments<Args>& args) {
    const Tensor grad = args.tensor(args.grad);
    const Tensor ids = args.tensor(args.ids);
    const int64_t width = check_inputs(grad, ids);
    const Tensor grad_rows = args.tensor(args.grad_rows)
                                 .expect_dtype(kActivationTypes)
                                 .expect_shape({ids.numel(), width});
    const Tensor row_ids =
        args.tensor(args.row_ids).expect_dtype({DType::int64}).expect_shape({ids.numel()});
    const Tensor count = args.tensor(args.count).expect_dtype({DType::int64}).expect_rank(0, "[]");
    expect_named_dtype(grad_rows, args.out_dtype);
    expect_disjoint({&grad_rows, &row_ids, &count}, {&grad, &ids});
    return {check_ids(ids, args.integer(args.num_rows, 0)),
            width,
            static_cast<float>(args.scale),
            grad.flat_rows(ids.rank()),
            grad_rows.view<2>(),
            row_ids.view<1>(),
            &element_at<int64_t>(count.view<1>().data)};
  }

  static void run_on_cpu(const GradPlan& plan, void* workspace) {
    raise_id_fault(kFaultRules, plan.ids);
    const Scratch scratch(workspace, plan.ids.count, plan.ids.rows, plan.width, SEAMOPS_CPU);
    const SortedIds sorted = scratch.sorter.sort_on_cpu(plan.ids, plan.row_ids, plan.count);
    cpu::with_active_isa([&](auto isa) { sum_runs_on_cpu<isa>(plan, sorted, scratch.partial); });
  }

  static void run_on_gpu(const GradPlan& plan, void* workspace, const runtime::Stream& stream,
                         FaultSink faults) {
    const Scratch scratch(workspace, plan.ids.count, plan.ids.rows, plan.width, stream.device());
    const SortedIds sorted =
        scratch.sorter.sort_on_gpu(plan.ids, plan.row_ids, plan.count, stream, faults);
    launch_sum_runs(plan, sorted, scratch.partial, stream);
  }
};

}  // namespace
}  // namespace seamops::engram

SEAMOPS_DEFINE_OPERATOR(embedding_grad, seamops::engram::EmbeddingGrad)
