// Dispatch on a CPU. A thread takes a range of tokens. The fp8 form quantises a token into its
// first row, and copies that to the others.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/moe/dispatch.h"

namespace seamops::moe {
namespace {

using namespace cpu;

constexpr int64_t kTile = 1024;

void quantise_token(const DispatchPlan& plan, Row x, Row out, Row scales) {
  alignas(64) float values[kTile];
  for (int64_t start = 0; start < plan.width; start += plan.block) {
    const int64_t end = lesser(start + plan.block, plan.width);
    uint32_t amax = 0;
    for (int64_t i = start; i < end; i += kTile) {
      const int64_t count = lesser(end - i, kTile);
      load_row(x.from(i), count, values);
      amax = greater(amax, bit_cast<uint32_t>(largest_magnitude(values, count)));
    }
    const BlockScale scale(bit_cast<float>(amax), plan);
    scale.store(scales.from(start / plan.block).data, scales.dtype);
    for (int64_t i = start; i < end; i += kTile) {
      const int64_t count = lesser(end - i, kTile);
      if (end - start > kTile) load_row(x.from(i), count, values);
      quantise_row(values, count, scale.reciprocal, out.from(i));
    }
  }
}

// The row of the choice after this one, or else this one's own.
int64_t row_after(const DispatchPlan& plan, int64_t choice) {
  const Links& rows = plan.links[kChoices];
  const int64_t next = choice + 1 < rows.count ? rows[choice + 1] : -1;
  return next >= 0 ? next : rows[choice];
}

void dispatch_token(const DispatchPlan& plan, int64_t t) {
  const Row x = row_of(plan.x, t).before(plan.x.at(lesser(t + 1, plan.tokens - 1)));
  int64_t first = -1;
  for (int64_t k = 0; k < plan.top_k; ++k) {
    const int64_t row = plan.links[kChoices].table.index_at(t, k);
    if (row < 0) continue;
    const int64_t next = row_after(plan, t * plan.top_k + k);
    const auto target = [&](const View<2>& view) {
      return row_of(view, row).before(view.at(next));
    };
    if (!plan.scales) {
      copy_row(x, plan.width, target(plan.out));
    } else if (first < 0) {
      quantise_token(plan, x, target(plan.out), row_of(plan.scales, row));
      first = row;
    } else {
      copy_row(row_of(plan.out, first), plan.width, target(plan.out));
      copy_row(row_of(plan.scales, first), ceil_div(plan.width, plan.block), target(plan.scales));
    }
  }
}

void pad_row(const DispatchPlan& plan, int64_t row) {
  zero_row(plan.width, row_of(plan.out, row));
  if (!plan.scales) return;
  const BlockScale scale(0, plan);
  for (int64_t block = 0; block * plan.block < plan.width; ++block) {
    scale.store(plan.scales.at(row, block), plan.scales.dtype);
  }
}

}  // namespace

template <>
void dispatch_on_cpu<kIsa>(const DispatchPlan& plan) {
  if (plan.width == 0) return;
  const int64_t row_bytes = plan.width * size_of(plan.x.dtype);
  const int64_t token_bytes = lesser<int64_t>(plan.top_k, 8) * row_bytes;  // kept from overflowing
  parallel_for(plan.tokens, token_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) dispatch_token(plan, t);
  });
  parallel_for_interleaved(plan.rows(), row_bytes, [&](int64_t row) {
    if (plan.links[kRows][row] < 0) pad_row(plan, row);
  });
}

}  // namespace seamops::moe
