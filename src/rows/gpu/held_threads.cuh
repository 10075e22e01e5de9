// How a row that is held in registers is spread over threads. Each thread has kSlots *slots*, each
// with one vector of every tensor that the formula loads. A subwarp covers consecutive columns, and
// within a slot neighbouring lanes have neighbouring vectors.
//
// A formula sees all of a thread's slots as one Vector. So it takes each of its branches once, with
// straight code between them, and its `at` carries no position.
#pragma once

#include "rows/gpu/slots.cuh"

namespace seamops::rows {

// What a kernel knows of its batch.
enum class Fit : uint8_t {
  any,
  small,  // the time of a single row counts
  exact,  // a block has one row at a time, which fills all its slots and is not skipped
};

// The Row of formula.h, without the loads and stores, which HeldRow and MixedRow add.
template <int kSlots, int kColumnSums, Fit kFit>
class HeldThreads : public RowThreads {
 public:
  using Vector = gpu::Floats<kSlots * kVector>;
  struct At {};
  static constexpr bool kIsForSmallBatches = kFit == Fit::small;
  static constexpr bool kTakesIdleTurns = kFit != Fit::exact;

  SEAMOPS_DEVICE HeldThreads(const RowShape& shape, const Layout& layout)
      : RowThreads(shape, layout), step_(kVector << layout.lane_bits) {
    // The last rows go first. The kernel before wrote them last, so L2 may still hold them.
    const uint32_t block =
        kIsForSmallBatches || kColumnSums > 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const auto [worker, span] = layout.spans.narrow().divide(block * layout.tasks_per_block +
                                                             (threadIdx.x >> layout.task_bits));
    const int lane = rank_ & (kWarp - 1);
    worker_ = worker;
    column_ =
        (((static_cast<int>(span) << layout.lane_bits) + rank_ - lane) * kSlots + lane) * kVector;
    if (kColumnSums > 0) gpu::keep_in_register(column_);
  }

  SEAMOPS_DEVICE int64_t worker() const { return worker_; }
  SEAMOPS_DEVICE int64_t own_group() const {
    return shape_.group_count == 1 ? 0 : shape_.groups.narrow().divide(worker_).remainder;
  }
  SEAMOPS_DEVICE int64_t index() const { return row_; }
  SEAMOPS_DEVICE bool is_first_of_row() const { return column_ == 0; }
  SEAMOPS_DEVICE bool is_skipped() const { return kFit != Fit::exact && group_ < 0; }

  // A thread with no row left still runs the formula, for the others' sake, and touches no memory.
  SEAMOPS_DEVICE void move_to(int64_t row, int64_t group) {
    row_ = static_cast<uint32_t>(row);
    group_ = static_cast<int>(group);
    columns_left_ = row_ < static_cast<uint32_t>(shape_.rows) ? width() - column_ : 0;
  }

  template <class Body>
  SEAMOPS_DEVICE void for_each(Body body) const {
    body(At{});
  }

  template <class Expression>
  SEAMOPS_DEVICE auto remember(Expression expression) const {
    if constexpr (kStaysInStage) {
      return expression;
    } else {
      return [values = expression(At{})](At) { return values; };
    }
  }

  // A worker's rows are all of one group.
  template <class Expression>
  SEAMOPS_DEVICE auto remember_for_group(Expression expression) {
    if (is_first_turn()) of_group_ = expression(At{});
    return [this](At) { return of_group_; };
  }

  template <class Expression>
  SEAMOPS_DEVICE auto sum(Expression expression) {
    const auto values = expression(At{});
    const decltype(sum_of(values, 0)) zero{};
    std::remove_const_t<decltype(zero)> terms[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      terms[slot] = is_own(slot) ? sum_of(values, slot) : zero;
    const auto of_warp =
        combine_slots<kSlots>(reduce_slots(terms, layout_.lane_bits, Add{}), Add{});
    // The last zero makes -0 into +0, as the padding of another layout would.
    return Add{}(across_warps(of_warp, Add{}, zero), zero);
  }

  SEAMOPS_DEVICE void add_to_columns(int sum, At, const Vector& values) {
    if (is_own(0)) sums_[sum] = sums_[sum] + values;
  }

  SEAMOPS_DEVICE void start_column_sums() {}

  SEAMOPS_DEVICE void finish_column_sums() {
    columns_left_ = width() - column_;
#pragma unroll
    for (int sum = 0; sum < kColumnSums; ++sum) {
      if (float* const partial = partial_sums(sum, worker_))
        store_slots(reinterpret_cast<char*>(partial + column_), step_ * sizeof(float),
                    gpu::pack<float>(sums_[sum]));
    }
  }

 protected:
  // The sums of so wide a row leave no registers for the row itself. It stays in shared memory,
  // where its worker must stage it, and each pass reads it from there.
  static constexpr bool kStaysInStage = kColumnSums > 0 && kSlots > 2 && kFit == Fit::exact;

  SEAMOPS_DEVICE bool is_first_turn() const { return row_ == worker_; }  // not valid with a Scan
  SEAMOPS_DEVICE int width() const { return static_cast<int>(shape_.width); }
  SEAMOPS_DEVICE bool is_own(int slot) const {
    return kFit == Fit::exact || slot * step_ < columns_left_;
  }

  SEAMOPS_DEVICE char* address_in(const FlatRows& tensor) const {
    return tensor.start_of(row_) +
           static_cast<uint32_t>(column_) * static_cast<uint32_t>(tensor.element_stride());
  }

  template <class Element>
  SEAMOPS_DEVICE void store_slots(char* start, int pitch,
                                  const gpu::Packed<Element, kSlots * kVector>& share) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (is_own(slot)) gpu::store(start + slot * pitch, get_slot<kVector>(share, slot));
    }
  }

  int step_;  // columns from one slot to the next
  int column_;
  uint32_t row_ = 0;
  int group_ = 0;

 private:
  int columns_left_ = 0;
  uint32_t worker_;
  Vector of_group_ = {};
  Vector sums_[kColumnSums > 0 ? kColumnSums : 1] = {};
};

}  // namespace seamops::rows
