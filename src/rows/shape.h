// The layer for row kernels. An operator writes its formula once, for one row, and this layer runs
// it on GPUs and CPUs, for any width, dtype and strides. CONTRIBUTING.md walks through one.
//
// A *plan* is a struct with a RowShape `shape`, the operator's tensors and numbers, and
//
//   template <class Row> SEAMOPS_FORMULA void operator()(Row& row) const;
//
// which is defined in a file named *_rows.cpp. formula.h says what a Row can do.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/quantized_rows.h"

#ifdef SEAMOPS_GPU_SOURCE
#define SEAMOPS_FORMULA __attribute__((device, always_inline)) inline
#else
#define SEAMOPS_FORMULA __attribute__((always_inline)) inline
#endif

namespace seamops::rows {

inline constexpr int kVector = 8;  // the elements that a GPU thread moves at once
inline constexpr int kMostColumnSums = 2;

// A vector for each group of rows, [groups, width], such as a gamma.
using Weights = View<2>;

struct RowShape {
  int64_t rows = 0;
  int64_t width = 0;

  // A row's group picks its weights. It is the row's number modulo `groups`, unless `group_of` has
  // it. There, a negative number skips the row, which then reads as zeros.
  WideDivisor groups;
  int64_t group_count = 1;  // the same, but unlike a divisor it may be 0
  View<1> group_of;
  bool has_group_bound =
      false;  // whether `group_of` is held to `groups`, or only says what to skip

  // Whether anything is reduced along a row. If not, a GPU may cut it into spans.
  bool is_reduced = false;
  int64_t block = 1;  // of a quantised result, which a span never cuts

  // Whether every tensor moves as aligned vectors. A GPU can then hold a row in registers;
  // otherwise it reads the row again for each pass.
  bool has_vectors = true;
  DType vector_type = DType::none;  // the 16-bit dtype of all of those, if they have one
  bool has_one_axis = true;         // whether each tensor's rows are one stride apart

  // Where the sums down the columns go. A *worker* sums its part of a group's rows, in order, into
  // the workspace, and the parts are then added up, in order too.
  Weights column_sums[kMostColumnSums];
  int64_t parts = 0;  // of each group; 0 if no sum is wanted

  // Set where the one sum is the gradient of (first + offset) * (second + offset). Each factor's
  // own is then that sum times the other factor, and the first's goes to `column_sums`.
  struct {
    Weights first;
    Weights second;
    Weights grad_second;
    float offset = 0;
  } product;

  SEAMOPS_INLINE void store_total(int sum, int64_t group, int64_t column, float total) const {
    const auto store = [&](const Weights& out, const Weights& factor) {
      const float scale = factor ? factor.float_at(group, column) + product.offset : 1;
      if (out) store_float(out.at(group, column), out.dtype, total * scale);
    };
    store(column_sums[sum], product.second);
    store(product.grad_second, product.first);
  }

  SEAMOPS_INLINE int64_t summing_workers() const { return parts * groups.value(); }

  // In floats, from the workspace's start.
  SEAMOPS_INLINE int64_t partial_sums_offset(int sum, int64_t worker) const {
    return (sum * summing_workers() + worker) * width;
  }

  SEAMOPS_INLINE Fault fault_of(int64_t row, int64_t index) const {
    return has_group_bound && index >= group_count ? Fault{0, row, index, group_count} : Fault{};
  }

  // Negative for a row that is skipped, or at fault.
  SEAMOPS_INLINE int64_t group_for(int64_t index) const {
    if (index < 0 || (has_group_bound && index >= group_count)) return -1;
    return has_group_bound ? index : 0;
  }
};

// What a plan has unless it says otherwise. A plan that is a faster special case of another gives
// that one from `general()`, and so needs no kernel of its own for odd layouts or CPUs.
struct RowPlan {
  static constexpr int kColumnSums = 0;  // how many of `shape.column_sums` the formula adds to
  static constexpr bool kReadsGroups = false;  // whether `shape.group_of` may be set

  // How many vectors of each tensor a GPU thread holds, and the registers that this takes.
  static constexpr int kSlots = 4;
  static constexpr int kRegisters = 80;
  // With sums down the columns: how many tensors the formula loads, if their next row is to be
  // staged.
  static constexpr int kStagedLoads = 0;
  // Whether rows too wide for kSlots get a kernel with twice as many, even if its registers spill.
  static constexpr bool kHasWideKernel = false;
  // Whether the formula calls `sum`, whose fixed order limits the width that a GPU can hold.
  static constexpr bool kSumsAlongRows = true;
  // Whether a block prefetches a later block's row. That slows a formula with many tensors.
  static constexpr bool kPrefetches = true;
  // Whether small batches get a kernel with one slot, which is over sooner.
  static constexpr bool kHasSmallKernel = true;
  // Whether large batches with a plain result get a kernel with pinned options. The plan then needs
  // the `describe` of gpu/usual.cuh. Small batches and quantised results get such a kernel whenever
  // it has one.
  static constexpr bool kIsBoundByInstructions = false;
  // Whether rows with no `vector_type` are held too, as gpu/mixed_row.cuh does it.
  static constexpr bool kHasMixedKernel = false;

  RowShape shape;
};

template <class Value>
struct Pair {
  Value first;
  Value second;
};

}  // namespace seamops::rows
