// Dispatch on a CPU. A thread takes a range of tokens. The fp8 form quantises a token into its
// first row, and copies that to the others.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/moe/dispatch.h"

namespace seamops::moe {
namespace {

using namespace cpu;

constexpr int64_t kTile = 1024;

void quantise_token(const DispatchPlan& plan, int64_t t, int64_t row) {
  alignas(64) float values[kTile];
  for (int64_t start = 0; start < plan.width; start += plan.block) {
    const int64_t end = lesser(start + plan.block, plan.width);
    uint32_t amax = 0;
    for (int64_t i = start; i < end; i += kTile) {
      const int64_t count = lesser(end - i, kTile);
      load_row(row_of(plan.x, t, i), count, values);
      amax = greater(amax, bit_cast<uint32_t>(largest_magnitude(values, count)));
    }
    const BlockScale scale(bit_cast<float>(amax), plan);
    scale.store(plan.scales.at(row, start / plan.block), plan.scales.dtype);
    for (int64_t i = start; i < end; i += kTile) {
      const int64_t count = lesser(end - i, kTile);
      if (end - start > kTile) load_row(row_of(plan.x, t, i), count, values);
      quantise_row(values, count, scale.reciprocal, row_of(plan.out, row, i));
    }
  }
}

void dispatch_token(const DispatchPlan& plan, int64_t t) {
  int64_t first = -1;
  for (int64_t k = 0; k < plan.top_k; ++k) {
    const int64_t row = plan.links[kChoices].table.index_at(t, k);
    if (row < 0) continue;
    if (!plan.scales) {
      copy_row(row_of(plan.x, t), plan.width, row_of(plan.out, row));
    } else if (first < 0) {
      quantise_token(plan, t, first = row);
    } else {
      copy_row(row_of(plan.out, first), plan.width, row_of(plan.out, row));
      copy_row(row_of(plan.scales, first), ceil_div(plan.width, plan.block),
               row_of(plan.scales, row));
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
  parallel_for(plan.tokens, plan.top_k * row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) dispatch_token(plan, t);
  });
  parallel_for_interleaved(plan.rows(), row_bytes, [&](int64_t row) {
    if (plan.links[kRows][row] < 0) pad_row(plan, row);
  });
}

}  // namespace seamops::moe
