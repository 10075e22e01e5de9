// Turns a table around on a GPU. Usually no row is shared, and one kernel's *claims* prove that to
// the next, so nothing is listed. Claims are checked against the table when they are read, so
// whatever the workspace held before does no harm, and no launch is spent on clearing it.
#pragma once

#include "core/divisor.h"
#include "gpu/lanes.cuh"
#include "ops/moe/combine.h"

namespace seamops::moe {

class Inverter {
 public:
  Inverter(const Table& table, const Inverse& inverse)
      : table_(table), width_(greater(table.width, 1)), inverse_(inverse) {}

  SEAMOPS_DEVICE auto token_and_column(uint32_t entry) const { return width_.divide(entry); }
  SEAMOPS_DEVICE const Inverse& inverse() const { return inverse_; }

  // The first kernel calls this for each entry.
  SEAMOPS_DEVICE void claim(int32_t entry) const {
    if (entry == 0) inverse_.notes->progress = {};
    const int64_t row = row_of(entry);
    if (!table_.is_row(row)) return;
    const int32_t earlier = atomicExch(&claims()[row], entry);
    if (earlier != entry && row_of(earlier) == row) {
      inverse_.notes->rivals = bit_cast<uint64_t>(int2{earlier, entry});
    }
  }

  // The rest is for the second kernel. A yes holds even while claims are still being made; a no
  // holds once they all are, if no row is shared.
  SEAMOPS_DEVICE bool is_named(int64_t row) const {
    const volatile int32_t* const claim = claims() + row;
    return row_of(*claim) == row;
  }

  // Asked while claims are still being made, it only brings the answer into cache.
  SEAMOPS_DEVICE bool any_row_is_shared() const {
    const volatile uint64_t* const noted = &inverse_.notes->rivals;
    const auto rivals = bit_cast<int2>(uint64_t{*noted});
    if (rivals.x == rivals.y) return false;
    const int64_t row = row_of(rivals.x);
    return row == row_of(rivals.y) && table_.is_row(row);
  }

  // Every thread of the grid makes the call. It counts each row's entries, lists those of shared
  // rows, and then has a whole block call `use(part)` for each of gridDim.x parts.
  template <class Use>
  SEAMOPS_DEVICE void invert_and(Use use) const {
    in_phases([&](int phase, int part) {
      if (phase == kUse) return use(part);
      const bool by_row = phase == kClear || phase == kReserve;
      const int64_t items = by_row ? table_.row_count : table_.entries();
      for (int64_t i = part * blockDim.x + threadIdx.x; i < items; i += gridDim.x * blockDim.x) {
        const auto entry = static_cast<int32_t>(i);
        if (const int64_t row = by_row ? i : row_of(entry); table_.is_row(row))
          step(phase, entry, row);
      }
    });
  }

 private:
  enum Phase : uint8_t { kClear, kCount, kReserve, kFill, kOrder, kUse, kPhases };

  SEAMOPS_DEVICE int32_t* claims() const { return inverse_.counts; }

  SEAMOPS_DEVICE int64_t row_of(int32_t entry) const {
    if (entry < 0 || entry >= table_.entries()) return -1;
    const auto [t, j] = token_and_column(entry);
    return table_.rows.index_at(t, j);
  }

  SEAMOPS_DEVICE void step(int phase, int32_t entry, int64_t row) const {
    int32_t& count = inverse_.counts[row];
    if (phase == kClear) {
      count = 0;
    } else if (phase == kCount) {
      atomicAdd(&count, 1);
    } else if (count < 2) {
      return;
    } else if (phase == kReserve) {
      inverse_.ends[row] = atomicAdd(&inverse_.notes->progress.listed, count);
    } else if (phase == kFill) {
      inverse_.unordered[atomicAdd(&inverse_.ends[row], 1)] = entry;
    } else {
      place_in_order(entry, row);
    }
  }

  // An entry's place is the number of smaller ones. That is quadratic, but below a million entries
  // for one row it still takes less time than the row's sum.
  SEAMOPS_DEVICE void place_in_order(int32_t entry, int64_t row) const {
    const int32_t start = inverse_.start(row);
    const int32_t end = inverse_.ends[row];
    int32_t place = start;
    for (int32_t i = start; i < end; ++i) place += inverse_.unordered[i] < entry ? 1 : 0;
    inverse_.entries[place] = entry;
  }

  // Calls `body(phase, part)` for gridDim.x parts of each phase, each phase after the last has
  // ended. Parts are drawn in order, so a block only waits for blocks that are already running.
  template <class Body>
  SEAMOPS_DEVICE void in_phases(Body body) const {
    __shared__ int32_t ticket;
    auto& progress = inverse_.notes->progress;
    const auto parts = static_cast<int32_t>(gridDim.x);
    while (true) {
      if (threadIdx.x == 0) {
        ticket = atomicAdd(&progress.parts_drawn, 1);
        const volatile int32_t* done = &progress.parts_done;
        while (ticket < kPhases * parts && *done < ticket / parts * parts) continue;
        __threadfence();
      }
      __syncthreads();
      if (ticket >= kPhases * parts) return;
      body(ticket / parts, ticket % parts);
      __threadfence();
      __syncthreads();
      if (threadIdx.x == 0) atomicAdd(&progress.parts_done, 1);
    }
  }

  Table table_;
  Divisor width_;
  Inverse inverse_;
};

// other_rows.cu. It follows the kernel that made the claims, with the same `widest_piece`.
void launch_other_rows(const CombineBackwardPlan& plan, const Inverter& inverter, int widest_piece,
                       const runtime::Stream& stream);

}  // namespace seamops::moe
