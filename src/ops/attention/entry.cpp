// The prologue's C functions.
#include "api/operator.h"
#include "ops/attention/prologue.h"

namespace seamops::attention {
namespace {

struct Prologue {
  using Args = attention::Args;
  static constexpr const Signature& kSignature = attention::kSignature;

  // In the order of FaultRuleIndex.
  static constexpr FaultRule kFaultRules[] = {
      {&kSignature, offsetof(Args, positions), "a row of cos_sin, from 0 to below "},
      {&kSignature, offsetof(Args, slot_mapping), "a slot of the cache, below "},
      {&kSignature, offsetof(Args, query_start_loc), "the first request to start at "},
      {&kSignature, offsetof(Args, query_start_loc), "at least the start before it, "},
      {&kSignature, offsetof(Args, query_start_loc), "at most the number of tokens, "},
      {&kSignature, offsetof(Args, seq_lens), "at least the request's count of new tokens, "},
      {&kSignature, offsetof(Args, seq_lens), "at most the number of rows in cos_sin, "},
  };

  static size_t workspace_bytes(Arguments<Args>& args) {
    if (args.rotation == nullptr) return 0;
    const Tensor rotation = args.tensor(args.rotation);
    if (rotation.device() != SEAMOPS_CPU || rotation.rank() != 2) return 0;
    const int64_t width = lesser<int64_t>(rotation.size(0), kMaxHeadWidth);
    return width * round_up(width, kRotationPadding) * sizeof(float);
  }

  static Plan check(Arguments<Args>& args) { return attention::check(args); }

  static void run_on_cpu(const Plan& plan, void* workspace) {
    raise_first_fault(kFaultRules, plan.tokens.check_count(),
                      [&](int64_t i) { return plan.tokens.find_fault(i); });
    cpu::with_active_isa(
        [&](auto isa) { run_cpu_kernel<isa>(plan, static_cast<float*>(workspace)); });
  }

  static void run_on_gpu(const Plan& plan, void* /*workspace*/, const runtime::Stream& stream,
                         FaultSink faults) {
    launch_gpu_kernel(plan, stream, faults);
  }
};

}  // namespace
}  // namespace seamops::attention

SEAMOPS_DEFINE_OPERATOR(qkv_norm_rope_cache, seamops::attention::Prologue)
