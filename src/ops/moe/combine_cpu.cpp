// Combine and its backward on a CPU. A thread takes a range of tokens, and sums a tile of columns
// at a time in a buffer that stays in cache. While it reads one row it asks for the next.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/moe/combine.h"

namespace seamops::moe {
namespace {

using namespace cpu;

constexpr int64_t kTile = 8192;

template <class Body>
void for_each_tile(int64_t width, Body body) {
  for (int64_t first = 0; first < width; first += kTile) body(first, lesser(width - first, kTile));
}

struct Entry {
  int32_t j;
  int64_t row;  // negative past the token's last
};

Entry first_entry_from(const Table& table, int64_t t, int32_t j) {
  for (; t < table.tokens && j < table.width; ++j) {
    if (const int64_t row = table.rows.index_at(t, j); row >= 0) return {j, row};
  }
  return {j, -1};
}

// Calls `body(j, row, next_row)` for each of the token's entries that is not skipped.
template <class Body>
void for_each_entry(const Table& table, int64_t t, Body body) {
  for (Entry entry = first_entry_from(table, t, 0); entry.row >= 0;) {
    const Entry next = first_entry_from(table, t, entry.j + 1);
    const int64_t next_row = next.row >= 0 ? next.row : first_entry_from(table, t + 1, 0).row;
    body(entry.j, entry.row, next_row >= 0 ? next_row : entry.row);
    entry = next;
  }
}

int64_t token_bytes(const Table& table, int64_t width) {
  return lesser<int64_t>(table.width + 1, 9) * width * 2 + table.width;
}

void invert(const Table& table, const Inverse& inverse) {
  const auto for_all = [&](auto body) {
    for (int64_t t = 0; t < table.tokens; ++t) {
      for_each_entry(table, t, [&](int32_t j, int64_t row, int64_t /*next*/) {
        body(t * table.width + j, row);
      });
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

// The gradients that come from one thread's tokens.
class Backward {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the tile is filled as far as used
  Backward(const CombineBackwardPlan& plan, const Inverse& inverse)
      : plan_(plan), inverse_(inverse) {}

  // A row is written by its first entry, while that token's gradient is in cache.
  void run(int64_t t) {
    const Table& table = plan_.table;
    if (plan_.grad_scores) zero_row(table.width, row_of(plan_.grad_scores, t));
    for_each_entry(table, t, [&](int32_t j, int64_t row, int64_t next) {
      if (plan_.grad_scores) {
        store_float(plan_.grad_scores.at(t, j), plan_.grad_scores.dtype,
                    score_gradient(t, row, next));
      }
      if (!plan_.grad_rows) return;
      if (inverse_.counts[row] == 1) {
        write_own_row(t, j, row, next);
      } else if (inverse_.entries[inverse_.start(row)] == t * table.width + j) {
        write_shared_row(row);
      }
    });
  }

 private:
  // A tile of the token's gradient. One that fits a tile is widened once for all its entries.
  const float* gradient(int64_t t, int64_t first, int64_t count) {
    if (t != staged_token_ || plan_.width > kTile) {
      const int64_t next = lesser(t + 1, plan_.table.tokens - 1);
      load_row(row_of(plan_.grad, t, first).before(plan_.grad.at(next, first)), count, staged_);
    }
    staged_token_ = t;
    return staged_;
  }

  float score_gradient(int64_t t, int64_t row, int64_t next) {
    constexpr int64_t kChain = 512;  // short sums keep the error near a pairwise sum's
    float sum = 0;
    for_each_tile(plan_.width, [&](int64_t first, int64_t count) {
      const float* const grad = gradient(t, first, count);
      const Row values = row_of(plan_.rows, row, first).before(plan_.rows.at(next, first));
      for (int64_t i = 0; i < count; i += kChain)
        sum += dot(values.from(i), grad + i, lesser(count - i, kChain));
    });
    return plan_.scale * sum;
  }

  void write_own_row(int64_t t, int32_t j, int64_t row, int64_t next) {
    for_each_tile(plan_.width, [&](int64_t first, int64_t count) {
      store_row(gradient(t, first, count), count, plan_.scale * plan_.table.score(t, j),
                row_of(plan_.grad_rows, row, first).before(plan_.grad_rows.at(next, first)));
    });
  }

  void write_shared_row(int64_t row) const {
    const Table& table = plan_.table;
    alignas(64) float sums[kTile];
    for_each_tile(plan_.width, [&](int64_t first, int64_t count) {
      std::memset(sums, 0, count * sizeof(float));
      for (int32_t i = inverse_.start(row); i < inverse_.ends[row]; ++i) {
        const int32_t t = inverse_.entries[i] / table.width;
        const float weight = plan_.scale * table.score(t, inverse_.entries[i] % table.width);
        add_row(row_of(plan_.grad, t, first), count, weight, sums);
      }
      store_row(sums, count, row_of(plan_.grad_rows, row, first));
    });
  }

  alignas(64) float staged_[kTile];
  int64_t staged_token_ = -1;
  const CombineBackwardPlan& plan_;
  const Inverse& inverse_;
};

}  // namespace

template <>
void combine_on_cpu<kIsa>(const CombinePlan& plan) {
  const Table& table = plan.table;
  parallel_for(table.tokens, token_bytes(table, plan.width), [&](int64_t begin, int64_t end) {
    alignas(64) float sums[kTile];
    for (int64_t t = begin; t < end; ++t) {
      for_each_tile(plan.width, [&](int64_t first, int64_t count) {
        std::memset(sums, 0, count * sizeof(float));
        for_each_entry(table, t, [&](int32_t j, int64_t row, int64_t next) {
          add_row(row_of(plan.rows, row, first).before(plan.rows.at(next, first)), count,
                  table.score(t, j), sums);
        });
        const auto own_row = [&](const View<2>& view) {
          return row_of(view, t, first).before(view.at(lesser(t + 1, end - 1), first));
        };
        if (plan.residual) {
          read_row(own_row(plan.residual), count, [&]<class V>(int64_t i, V residual) {
            store_as(sums + i, load_as<V>(sums + i) * plan.scale + residual);
          });
        }
        store_row(sums, count, plan.residual ? 1 : plan.scale, own_row(plan.out));
      });
    }
  });
}

template <>
void combine_backward_on_cpu<kIsa>(const CombineBackwardPlan& plan, const Inverse& inverse) {
  const Table& table = plan.table;
  if (plan.grad_rows) invert(table, inverse);
  parallel_for(table.tokens, 2 * token_bytes(table, plan.width), [&](int64_t begin, int64_t end) {
    Backward backward(plan, inverse);
    for (int64_t t = begin; t < end; ++t) backward.run(t);
  });
  if (!plan.grad_rows || plan.width == 0) return;
  parallel_for_interleaved(table.row_count, 2 * plan.width, [&](int64_t row) {
    if (inverse.counts[row] == 0) zero_row(plan.width, row_of(plan.grad_rows, row));
  });
}

}  // namespace seamops::moe
