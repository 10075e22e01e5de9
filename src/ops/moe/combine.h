// moe_combine and its backward.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/view.h"
#include "core/workspace.h"
#include "cpu/isa.h"
#include "seamops/runtime/stream.h"

namespace seamops::moe {

// Which rows each token sums, and by what weights. An *entry* is counted as t * width + j.
struct Table {
  int64_t tokens = 0;
  int32_t width = 0;
  int64_t row_count = 0;
  View<2> rows;
  View<2> scores;

  SEAMOPS_INLINE int64_t entries() const { return tokens * width; }
  SEAMOPS_INLINE bool is_row(int64_t row) const {
    return static_cast<uint64_t>(row) < static_cast<uint64_t>(row_count);
  }
  SEAMOPS_INLINE float score(int64_t t, int64_t j) const {
    return scores ? scores.float_at(t, j) : 1;
  }

  SEAMOPS_INLINE Fault fault_of(int64_t t, int64_t j, int64_t row) const {
    return row >= row_count ? Fault{0, t * width + j, row, row_count} : Fault{};
  }
};

struct CombinePlan {
  Table table;
  int64_t width = 0;
  float scale = 1;
  View<2> rows;
  View<2> residual;
  View<2> out;
};

struct CombineBackwardPlan {
  Table table;
  int64_t width = 0;
  float scale = 1;
  View<2> grad;
  View<2> rows;
  View<2> grad_rows;
  View<2> grad_scores;
};

// The table turned around: the entries that name each row, in ascending order, which fixes the
// order of a row's sum. A GPU lists only the rows that several entries share.
struct Inverse {
  // What a GPU's blocks tell each other.
  struct Notes {
    uint64_t rivals;  // two entries that share a row, if any do
    struct {
      int32_t listed;  // how much of `entries` has been given out
      int32_t parts_drawn;
      int32_t parts_done;
    } progress;
  };

  int32_t* counts;     // [rows]
  int32_t* ends;       // [rows]: where each row's list ends
  int32_t* entries;    // the lists
  int32_t* unordered;  // the lists, as a GPU first fills them
  Notes* notes;

  Inverse(WorkspaceCutter& workspace, int64_t rows, int64_t table_entries)
      : counts(workspace.take<int32_t>(rows)),
        ends(workspace.take<int32_t>(rows)),
        entries(workspace.take<int32_t>(table_entries)),
        unordered(workspace.take<int32_t>(table_entries)),
        notes(workspace.take<Notes>(1)) {}

  SEAMOPS_INLINE int32_t start(int64_t row) const { return ends[row] - counts[row]; }
};

// combine_cpu.cpp
template <cpu::Isa isa>
void combine_on_cpu(const CombinePlan& plan);
template <cpu::Isa isa>
void combine_backward_on_cpu(const CombineBackwardPlan& plan, const Inverse& inverse);

// combine.cu
void launch_combine(const CombinePlan& plan, const runtime::Stream& stream, FaultSink faults);

// combine_backward.cu
void launch_combine_backward(const CombineBackwardPlan& plan, const Inverse& inverse,
                             const runtime::Stream& stream, FaultSink faults);

}  // namespace seamops::moe
