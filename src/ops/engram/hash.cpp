// ngram_hash's C functions, and its CPU kernel. That is scalar, since 64-bit division has no vector
// instruction.
#include "ops/engram/hash.h"

#include "api/operator.h"
#include "core/overlap.h"
#include "cpu/parallel.h"
#include "ops/engram/checks.h"
#include "ops/engram/signature.h"

namespace seamops::engram {
namespace {

constexpr int64_t kMaxOrder = 64;
constexpr int64_t kMaxHeads = 1024;

void hash_on_cpu(const HashPlan& plan, int64_t t) {
  const View<1> ids = plan.out[t];
  uint64_t first_id = 0;
  plan.for_each_mix(t, [&](const HashPlan::Mix& mix) {
    for (int head = 0; head < plan.heads; ++head) {
      const int64_t size = plan.table_size(mix.order, head);
      plan.write_id(ids, mix, head, size, first_id);
      first_id += size;
    }
  });
}

struct NgramHash {
  using Args = ngram_hash::Args;
  static constexpr const Signature& kSignature = ngram_hash::kSignature;

  // In the order of HashRule.
  static constexpr FaultRule kFaultRules[] = {
      {&kSignature, offsetof(Args, offsets), kOffsetDecreasesText},
      {&kSignature, offsetof(Args, offsets), kOffsetPastTokensText},
      {&kSignature, offsetof(Args, tokens), "a token of token_map, below "},
      {&kSignature, offsetof(Args, history), "a token of token_map, below "},
      {&kSignature, offsetof(Args, table_sizes), "at least "},
  };

  static HashPlan check(Arguments<Args>& args) {
    const Tensor tokens = args.tensor(args.tokens).expect_dtype(kIndexTypes);
    const Tensor multipliers = args.tensor(args.multipliers).expect_dtype({DType::int64});
    const Tensor sizes = args.tensor(args.table_sizes).expect_dtype({DType::int64});
    const Tensor token_map = args.tensor(args.token_map);
    const Tensor offsets = args.tensor(args.offsets);
    const Tensor history = args.tensor(args.history);
    const Tensor out = args.tensor(args.out).expect_dtype({DType::int64});

    tokens.expect_rank(offsets ? 1 : 2, offsets ? "[T] with offsets" : "[B, S], or offsets");
    const int64_t orders = multipliers.expect_rank(1, "[N]").size(0);
    const int64_t heads = sizes.expect_rank(2, "[N - 1, heads]").size(1);
    if (orders < 1 || orders > kMaxOrder)
      refuse("multipliers has shape ", multipliers.shape(), ", expected 1 to ", kMaxOrder,
             " of them");
    if (heads > kMaxHeads)
      refuse("table_sizes has ", heads, " heads, expected at most ", kMaxHeads);
    sizes.expect_shape({orders - 1, heads}, " for the orders of multipliers");
    const Sequences sequences = check_sequences(tokens, offsets);
    if (history) history.expect_dtype(kIndexTypes).expect_shape({sequences.count, orders - 1});
    if (token_map)
      args.integer(args.pad_id, 0,
                   token_map.expect_dtype(kIndexTypes).expect_rank(1, "[vocabulary]").size(0) - 1);
    if (args.boundary_id_given == 0 && args.boundary_id != 0)
      refuse("boundary_id is ", args.boundary_id, ", expected 0 without boundary_id_given");
    out.expect_shape(ExtendedShape(tokens.shape().sizes, sizes.numel()).shape());
    expect_disjoint({&out}, {&tokens, &multipliers, &sizes, &token_map, &offsets, &history});
    return {.sequences = sequences,
            .orders = static_cast<int32_t>(orders),
            .heads = static_cast<int32_t>(heads),
            .pad_id = args.pad_id,
            .boundary_id = args.boundary_id_given != 0 ? args.integer(args.boundary_id, 0) : -1,
            .vocabulary = token_map.numel(),
            .tokens = tokens.flat_rows(tokens.rank()),
            .out = out.flat_rows(tokens.rank()),
            .multipliers = multipliers.view<1>(),
            .sizes = sizes.view<2>(),
            .token_map = token_map.view<1>(),
            .history = history.view<2>()};
  }

  static void run_on_cpu(const HashPlan& plan, void* /*workspace*/) {
    raise_first_fault(kFaultRules, plan.check_count(),
                      [&](int64_t i) { return plan.find_fault(i); });
    if (plan.token_map) {
      raise_first_fault(kFaultRules, plan.sequences.tokens, [&](int64_t t) {
        return plan.for_each_mix(t, [](const HashPlan::Mix& /*mix*/) {});
      });
    }
    cpu::parallel_for(plan.sequences.tokens, int64_t{64} * plan.orders * plan.heads,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t t = begin; t < end; ++t) hash_on_cpu(plan, t);
                      });
  }

  static void run_on_gpu(const HashPlan& plan, void* /*workspace*/, const runtime::Stream& stream,
                         FaultSink faults) {
    launch_hash(plan, stream, faults);
  }
};

}  // namespace
}  // namespace seamops::engram

SEAMOPS_DEFINE_OPERATOR(ngram_hash, seamops::engram::NgramHash)
