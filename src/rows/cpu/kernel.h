// Runs a formula on a CPU. A thread takes a range of rows, or of workers where columns are summed.
#pragma once

#include <cstring>

#include "cpu/parallel.h"
#include "rows/cpu/row.h"
#include "rows/planner.h"

namespace seamops::rows {
inline namespace SEAMOPS_ISA {

inline int64_t group_of(const RowShape& shape, int64_t row) {
  return shape.group_of ? shape.group_for(shape.group_of.index_at(row))
                        : shape.groups.divide(row).remainder;
}

inline void add_parts(const RowShape& shape, int sum, const float* workspace) {
  constexpr int64_t kTile = 64;
  const int64_t columns = shape.group_count * shape.width;
  const float* const partials = workspace + shape.partial_sums_offset(sum, 0);
  cpu::parallel_for(
      ceil_div(columns, kTile), 4 * kTile * shape.parts, [&](int64_t begin, int64_t end) {
        for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
          const int64_t count = lesser(columns - first, kTile);
          double totals[kTile] = {};
          for (int64_t part = 0; part < shape.parts; ++part) {
            for (int64_t i = 0; i < count; ++i) totals[i] += partials[part * columns + first + i];
          }
          for (int64_t i = 0; i < count; ++i) {
            shape.store_total(sum, (first + i) / shape.width, (first + i) % shape.width,
                              static_cast<float>(totals[i]));
          }
        }
      });
}

// A part is a run of consecutive rows, with a worker's partial sums for each group.
template <class Run>
void run_in_parts(const RowShape& shape, float* workspace, int64_t row_bytes, Run run) {
  const int64_t groups = shape.groups.value();
  const int64_t rows_each = ceil_div(shape.rows, shape.parts);
  const auto partials_of = [&](int sum, int64_t worker) {
    return shape.column_sums[sum] ? workspace + shape.partial_sums_offset(sum, worker) : nullptr;
  };
  cpu::parallel_for(shape.parts, rows_each * row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      for (int sum = 0; sum < kMostColumnSums && shape.width > 0; ++sum) {
        if (float* const partials = partials_of(sum, part * groups))
          std::memset(partials, 0, sizeof(float) * groups * shape.width);
      }
      for (int64_t row = part * rows_each; row < lesser((part + 1) * rows_each, shape.rows);
           ++row) {
        const int64_t group = group_of(shape, row);
        float* partials[kMostColumnSums] = {};
        for (int sum = 0; sum < kMostColumnSums && group >= 0; ++sum)
          partials[sum] = partials_of(sum, part * groups + group);
        run(row, group, partials);
      }
    }
  });
  for (int sum = 0; sum < kMostColumnSums; ++sum) {
    if (shape.column_sums[sum]) add_parts(shape, sum, workspace);
  }
}

// Everything is inlined into this, which is where the formula's lambdas become one loop.
template <class Plan>
[[gnu::flatten, gnu::noinline]] void run_row(const Plan& plan, int64_t row, int64_t group,
                                             float* const* partial_sums) {
  CpuRow own(plan.shape, row, group, partial_sums);
  plan(own);
}

template <class Plan>
void run_general(const Plan& plan, void* workspace) {
  const RowShape& shape = plan.shape;
  const int64_t row_bytes = 8 * shape.width;
  const auto run = [&](int64_t row, int64_t group, float* const* partial_sums) {
    run_row(plan, row, group, partial_sums);
  };
  if (shape.parts > 0) return run_in_parts(shape, static_cast<float*>(workspace), row_bytes, run);
  cpu::parallel_for(shape.rows, row_bytes, [&](int64_t begin, int64_t end) {
    float* const none[kMostColumnSums] = {};
    for (int64_t row = begin; row < end; ++row) run(row, group_of(shape, row), none);
  });
}

}  // namespace SEAMOPS_ISA

template <cpu::Isa isa, class Plan>
void run_rows_on_cpu(const Plan& plan, void* workspace) {
  if constexpr (requires { plan.general(); }) {
    run_general(plan.general(), workspace);
  } else {
    run_general(plan, workspace);
  }
}

}  // namespace seamops::rows
