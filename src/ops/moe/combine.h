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

// The table inverted, from rows to entries: the entries that name each row, in ascending order,
// which fixes the order of a row's sum. A GPU lists only the rows that several entries share.
struct Inverse {
  // What a GPU's blocks tell each other.
  struct Notes {
    uint64_t rivals;  // two entries that share a row, if any do
    struct {
      int32_t listed;  // how much of `entries` has been given out
      int32_t chunks;  // of LongRows
      int32_t split_rows;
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

// What a GPU needs for rows that many entries name. Such a row's list is put in order through
// *buckets*, each for a range of entries, and is summed in *chunks*, which different warps take. A
// row with several chunks is *split*: their sums wait in fp32, and are then added in order.
struct LongRows {
  static constexpr int32_t kLeastEntries = 32;
  static constexpr int32_t kBucketEntries = 16;  // on average, at least

  struct Chunk {
    int64_t row;
    int32_t index;
  };

  int32_t chunk_entries;  // at least, in a split row, and fewer than twice as many
  int64_t pitch;          // of `sums`

  // Those of a row whose list starts at i start at i / kBucketEntries and at i / chunk_entries.
  int32_t* buckets;
  float* sums;

  Chunk* chunks;
  int64_t* split_rows;

  LongRows(WorkspaceCutter& workspace, int64_t table_entries, int64_t width)
      : chunk_entries(chunk_entries_for(table_entries, width)),
        pitch(round_up<int64_t>(width, 4)),
        buckets(workspace.take<int32_t>(table_entries / kBucketEntries)),
        sums(workspace.take<float>(
            table_entries / chunk_entries < 2 ? 0 : table_entries / chunk_entries * pitch)),
        chunks(workspace.take<Chunk>(table_entries / kLeastEntries)),
        split_rows(workspace.take<int64_t>(table_entries / chunk_entries / 2)) {}

  SEAMOPS_INLINE int32_t chunks_in(int32_t count) const {
    return greater(count / chunk_entries, 1);
  }

 private:
  static int32_t chunk_entries_for(int64_t table_entries, int64_t width) {
    constexpr int64_t kMostSums = 1024;
    constexpr int64_t kMostFloats = 4 << 20;
    const int64_t sums =
        greater<int64_t>(lesser(kMostFloats / greater<int64_t>(width, 1), kMostSums), 1);
    const int64_t entries = greater<int64_t>(ceil_div(table_entries, sums), kLeastEntries);
    return static_cast<int32_t>(lesser<int64_t>(entries, INT32_MAX));
  }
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
                             const LongRows& long_rows, const runtime::Stream& stream,
                             FaultSink faults);

}  // namespace seamops::moe
