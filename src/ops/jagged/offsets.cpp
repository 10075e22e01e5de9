// The C functions of lengths_to_offsets, and its CPU kernel.
#include "ops/jagged/offsets.h"

#include <utility>

#include "api/operator.h"
#include "core/overlap.h"
#include "ops/jagged/signature.h"

namespace seamops::jagged {
namespace {

int64_t count_rows(const Tensor& lengths) {
  if (lengths.expect_dtype(kIndexTypes).rank() == 0)
    refuse("lengths has shape [], expected [..., B]");
  int64_t rows = 1;
  for (int axis = 0; axis + 1 < lengths.rank(); ++axis) rows *= lengths.size(axis);
  return rows;
}

struct LengthsToOffsets {
  using Args = lengths_to_offsets::Args;
  static constexpr const Signature& kSignature = lengths_to_offsets::kSignature;

  // In the order of LengthRule.
  static constexpr FaultRule kFaultRules[] = {
      {&kSignature, offsetof(Args, lengths), "at least "},
      {&kSignature, offsetof(Args, lengths), "a sum that its dtype holds, so at most "},
  };

  static size_t workspace_bytes(Arguments<Args>& args) {
    const Tensor lengths = args.tensor(args.lengths);
    const int64_t rows = count_rows(lengths);
    const int64_t tiles = OffsetsGrid(rows, lengths.size(lengths.rank() - 1)).tiles;
    return lengths.device() == SEAMOPS_CPU || tiles == 1 ? 0 : rows * tiles * sizeof(uint64_t);
  }

  static OffsetsPlan check(Arguments<Args>& args) {
    const Tensor lengths = args.tensor(args.lengths);
    const Tensor out = args.tensor(args.out);
    const int64_t rows = count_rows(lengths);
    const int last = lengths.rank() - 1;
    out.expect_dtype({lengths.dtype()}, " like lengths");
    out.expect_shape(
        ExtendedShape(lengths.shape().sizes.first(last), lengths.size(last) + 1).shape());
    expect_disjoint({&out}, {&lengths});
    return {rows, lengths.size(last), lengths.flat_rows(last), out.flat_rows(last)};
  }

  static void run_on_cpu(const OffsetsPlan& plan, void* /*workspace*/) {
    for (int64_t row = 0; row < plan.rows; ++row) {
      const View<1> lengths = plan.lengths[row];
      uint64_t sum = 0;
      raise_first_fault(kFaultRules, plan.count, [&](int64_t i) {
        const int64_t length = lengths.index_at(i);
        return plan.fault_of(row * plan.count + i, length, std::exchange(sum, sum + length));
      });
    }
    for (int64_t row = 0; row < plan.rows; ++row) {
      const View<1> lengths = plan.lengths[row];
      const View<1> out = plan.out[row];
      int64_t sum = 0;
      out.set_index(sum, 0);
      for (int64_t i = 0; i < plan.count; ++i) out.set_index(sum += lengths.index_at(i), i + 1);
    }
  }

  static void run_on_gpu(const OffsetsPlan& plan, void* workspace, const runtime::Stream& stream,
                         FaultSink faults) {
    launch_offsets(plan, static_cast<uint64_t*>(workspace), stream, faults);
  }
};

}  // namespace
}  // namespace seamops::jagged

SEAMOPS_DEFINE_OPERATOR(lengths_to_offsets, seamops::jagged::LengthsToOffsets)
