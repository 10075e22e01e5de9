// embedding_bucket's C functions, and its CPU kernel.
#include "ops/engram/bucket.h"

#include "api/operator.h"
#include "core/overlap.h"
#include "ops/engram/checks.h"
#include "ops/engram/signature.h"

namespace seamops::engram {
namespace {

constexpr int64_t kMostOwners = int64_t{1} << 20;

struct Scratch {
  WorkspaceCutter workspace;
  IdSorter sorter;
  Buckets buckets;

  Scratch(void* memory, const BucketPlan& plan, seamops_device device)
      : workspace(memory),
        sorter(workspace, plan.ids.count, plan.ids.rows, device),
        buckets(workspace, plan.ids.count, plan.owners) {}
};

struct EmbeddingBucket {
  using Args = embedding_bucket::Args;
  static constexpr const Signature& kSignature = embedding_bucket::kSignature;
  static constexpr FaultRule kFaultRules[] = {
      {&kSignature, offsetof(Args, ids), kIdRuleText},
      {&kSignature, offsetof(Args, ids),
       "no more distinct ids for its owner than max_ids_per_rank, "},
  };

  static size_t workspace_bytes(Arguments<Args>& args) {
    const BucketPlan plan = check(args);
    return Scratch(nullptr, plan, args.device()).workspace.bytes();
  }

  static BucketPlan check(Arguments<Args>& args) {
    const Tensor ids = args.tensor(args.ids);
    expect_sortable(ids);
    const Tensor counts =
        args.tensor(args.counts).expect_dtype({DType::int64}).expect_rank(1, "[W]");
    BucketPlan plan;
    plan.ids = check_ids(ids, args.integer(args.num_rows, 0, INT64_MAX / 2));
    plan.owners = counts.size(0);
    if (plan.owners < 1 || plan.owners > kMostOwners)
      refuse("counts has shape ", counts.shape(), ", expected 1 to ", kMostOwners, " ranks");
    plan.is_packed = args.max_ids_per_rank == SEAMOPS_ABSENT;
    if (!plan.is_packed) plan.capacity = args.integer(args.max_ids_per_rank, 0, INT32_MAX);
    plan.slots = plan.is_packed ? ids.numel() : plan.owners * plan.capacity;

    const Tensor requests =
        args.tensor(args.requests).expect_dtype({DType::int64}).expect_shape({plan.slots});
    const Tensor places = args.tensor(args.places)
                              .expect_dtype({DType::int64})
                              .expect_shape(ids.shape(), " like ids");
    const Tensor sources = args.tensor(args.sources);
    if (sources) sources.expect_dtype({DType::int64}).expect_shape({plan.slots});
    expect_disjoint({&requests, &counts, &places, &sources}, {&ids});
    plan.is_lenient = args.lenient != 0;
    plan.shard_rows = WideDivisor(ceil_div(plan.ids.rows, plan.owners));
    plan.slots_each = WideDivisor(plan.capacity);
    plan.requests = requests.view<1>();
    plan.counts = counts.view<1>();
    plan.places = places.flat_rows(places.rank());
    plan.sources = sources.view<1>();
    return plan;
  }

  static void run_on_cpu(const BucketPlan& plan, void* workspace) {
    if (!plan.is_lenient) raise_id_fault(kFaultRules, plan.ids);
    const Scratch scratch(workspace, plan, SEAMOPS_CPU);
    const Buckets& buckets = scratch.buckets;
    const SortedIds sorted = scratch.sorter.sort_on_cpu(plan.ids, buckets.distinct, buckets.count);
    for (int64_t owner = 0; owner <= plan.owners; ++owner)
      buckets.starts[owner] = buckets.find_start(plan, owner);
    raise_first_fault(kFaultRules, plan.ids.count,
                      [&](int64_t i) { return buckets.place(plan, sorted, i, false); });

    int64_t kept = 0;
    for (int64_t owner = 0; owner < plan.owners; kept += buckets.requests_to(plan, owner++)) {
      buckets.kept[owner] = kept;
      plan.counts.set_index(buckets.requests_to(plan, owner), owner);
    }
    for (int64_t i = 0; i < plan.ids.count; ++i) buckets.place(plan, sorted, i, true);
    for (int64_t slot = 0; slot < plan.slots; ++slot) buckets.fill_slot(plan, slot);
  }

  static void run_on_gpu(const BucketPlan& plan, void* workspace, const runtime::Stream& stream,
                         FaultSink faults) {
    const Scratch scratch(workspace, plan, stream.device());
    const Buckets& buckets = scratch.buckets;
    const SortedIds sorted = scratch.sorter.sort_on_gpu(
        plan.ids, buckets.distinct, buckets.count, stream, plan.is_lenient ? FaultSink{} : faults);
    launch_bucket(plan, sorted, buckets, stream, faults);
  }
};

}  // namespace
}  // namespace seamops::engram

SEAMOPS_DEFINE_OPERATOR(embedding_bucket, seamops::engram::EmbeddingBucket)
