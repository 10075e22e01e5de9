// Combine and its backward on a CPU. A thread takes a range of tokens, and sums a tile of columns
// at a time in a buffer that stays in L1.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/moe/combine.h"

namespace seamops::moe {
namespace {

using namespace cpu;

constexpr int64_t kTile = 4096;

template <class Body>
void for_each_tile(int64_t width, Body body) {
  for (int64_t first = 0; first < width; first += kTile) body(first, lesser(width - first, kTile));
}

// Calls `body(j, row)` for each of the token's entries that is not skipped.
template <class Body>
void for_each_entry(const Table& table, int64_t t, Body body) {
  for (int32_t j = 0; j < table.width; ++j) {
    if (const int64_t row = table.rows.index_at(t, j); row >= 0) body(j, row);
  }
}

int64_t token_bytes(const Table& table, int64_t width) {
  return lesser<int64_t>(table.width + 1, 9) * width * 2 + table.width;
}

void invert(const Table& table, const Inverse& inverse) {
  const auto for_all = [&](auto body) {
    for (int64_t t = 0; t < table.tokens; ++t) {
      for_each_entry(table, t, [&](int32_t j, int64_t row) { body(t * table.width + j, row); });
    }
  };
  std::memset(inverse.counts, 0, table.row_count * sizeof(int32_t));
  for_all([&](int64_t /*entry*/, int64_t row) { ++inverse.counts[row]; });
  int32_t listed = 0;
  for (int64_t row = 0; row < table.row_count; listed += inverse.counts[row++])
    inverse.ends[row] = listed;
  for_all([&](int64_t entry, int64_t row) {
    inverse.entries[inverse.ends[row]++] = static_cast<int32_t>(entry);
  });
}

void write_row_gradient(const CombineBackwardPlan& plan, const Inverse& inverse, int64_t row) {
  alignas(64) float sums[kTile];
  for_each_tile(plan.width, [&](int64_t first, int64_t count) {
    std::memset(sums, 0, count * sizeof(float));
    for (int32_t i = inverse.start(row); i < inverse.ends[row]; ++i) {
      const int32_t t = inverse.entries[i] / plan.table.width;
      const float weight = plan.scale * plan.table.score(t, inverse.entries[i] % plan.table.width);
      add_row(row_of(plan.grad, t, first), count, weight, sums);
    }
    store_row(sums, count, row_of(plan.grad_rows, row, first));
  });
}

float score_gradient(const CombineBackwardPlan& plan, int64_t t, int64_t row) {
  // Short tiles keep the sum's chains short too.
  constexpr int64_t kDotTile = 512;
  alignas(64) float grad[kDotTile];
  alignas(64) float values[kDotTile];
  float sum = 0;
  for (int64_t first = 0; first < plan.width; first += kDotTile) {
    const int64_t count = lesser(plan.width - first, kDotTile);
    load_row(row_of(plan.grad, t, first), count, grad);
    load_row(row_of(plan.rows, row, first), count, values);
    sum += dot(grad, values, count);
  }
  return plan.scale * sum;
}

}  // namespace

template <>
void combine_on_cpu<kIsa>(const CombinePlan& plan) {
  const Table& table = plan.table;
  parallel_for(table.tokens, token_bytes(table, plan.width), [&](int64_t begin, int64_t end) {
    alignas(64) float sums[kTile];
    for (int64_t t = begin; t < end; ++t) {
      for_each_tile(plan.width, [&](int64_t first, int64_t count) {
        std::memset(sums, 0, count * sizeof(float));
        for_each_entry(table, t, [&](int32_t j, int64_t row) {
          add_row(row_of(plan.rows, row, first), count, table.score(t, j), sums);
        });
        if (plan.scale != 1) scale_values(sums, count, plan.scale);
        if (plan.residual) add_row(row_of(plan.residual, t, first), count, 1, sums);
        store_row(sums, count, row_of(plan.out, t, first));
      });
    }
  });
}

template <>
void combine_backward_on_cpu<kIsa>(const CombineBackwardPlan& plan, const Inverse& inverse) {
  const Table& table = plan.table;
  if (plan.grad_rows) invert(table, inverse);
  // A row is written by its first entry, while that token's gradient is in cache.
  parallel_for(table.tokens, 2 * token_bytes(table, plan.width), [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      if (plan.grad_scores) zero_row(table.width, row_of(plan.grad_scores, t));
      for_each_entry(table, t, [&](int32_t j, int64_t row) {
        if (plan.grad_scores)
          store_float(plan.grad_scores.at(t, j), plan.grad_scores.dtype,
                      score_gradient(plan, t, row));
        if (plan.grad_rows && inverse.entries[inverse.start(row)] == t * table.width + j) {
          write_row_gradient(plan, inverse, row);
        }
      });
    }
  });
  if (!plan.grad_rows || plan.width == 0) return;
  parallel_for_interleaved(table.row_count, 2 * plan.width, [&](int64_t row) {
    if (inverse.counts[row] == 0) zero_row(plan.width, row_of(plan.grad_rows, row));
  });
}

}  // namespace seamops::moe
