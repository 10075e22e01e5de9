// Turns a table around. Usually no row is shared: the counts show that, and the kernel that lists
// and orders the entries of shared rows then returns at once.
#include "core/divisor.h"
#include "gpu/tasks.cuh"
#include "ops/moe/combine.h"

namespace seamops::moe {
namespace {

__global__ void clear_counts(Inverse inverse, int64_t count) {
  gpu::await_predecessor();
  gpu::for_each_item(count, [&](int64_t i) { inverse.counts[i] = 0; });
}

// An entry's place is the number of smaller ones. That is quadratic, but below a million entries
// for one row it still takes less time than the row's sum.
SEAMOPS_DEVICE void place_in_order(const Inverse& inverse, int32_t entry, int64_t row) {
  const int32_t start = inverse.start(row);
  const int32_t end = inverse.ends[row];
  int32_t place = start;
  for (int32_t i = start; i < end; ++i) place += inverse.unordered[i] < entry ? 1 : 0;
  inverse.entries[place] = entry;
}

// Calls `body(phase, part)` for gridDim.x parts of each phase, each phase after the last has ended.
// Parts are drawn in order, so a block only waits for blocks that are already running.
template <class Body>
SEAMOPS_DEVICE void in_phases(const Inverse& inverse, int phases, Body body) {
  __shared__ int32_t ticket;
  const auto parts = static_cast<int32_t>(gridDim.x);
  while (true) {
    if (threadIdx.x == 0) {
      ticket = atomicAdd(inverse.counter(Inverse::kPartsDrawn), 1);
      const volatile int32_t* done = inverse.counter(Inverse::kPartsDone);
      while (ticket < phases * parts && *done < ticket / parts * parts) continue;
      __threadfence();
    }
    __syncthreads();
    if (ticket >= phases * parts) return;
    body(ticket / parts, ticket % parts);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(inverse.counter(Inverse::kPartsDone), 1);
  }
}

// The phases are one kernel because an empty one still takes a microsecond.
__global__ void list_shared_rows(Table table, Divisor width, Inverse inverse) {
  enum Phase : uint8_t { kReserve, kFill, kOrder, kPhases };
  gpu::await_predecessor();
  if (*inverse.counter(Inverse::kAnyShared) == 0) return;
  in_phases(inverse, kPhases, [&](int phase, int part) {
    const int64_t items = phase == kReserve ? table.row_count : table.entries();
    for (int64_t i = part * blockDim.x + threadIdx.x; i < items; i += gridDim.x * blockDim.x) {
      const auto [t, j] = width.divide(i);
      const int64_t row = phase == kReserve ? i : table.rows.index_at(t, j);
      if (!table.is_row(row) || inverse.counts[row] < 2) continue;
      const auto entry = static_cast<int32_t>(i);
      if (phase == kReserve) {
        inverse.ends[row] = atomicAdd(inverse.counter(Inverse::kListed), inverse.counts[row]);
      } else if (phase == kFill) {
        inverse.unordered[atomicAdd(&inverse.ends[row], 1)] = entry;
      } else {
        place_in_order(inverse, entry, row);
      }
    }
  });
}

}  // namespace

void launch_clear_counts(const Table& table, const Inverse& inverse,
                         const runtime::Stream& stream) {
  const int64_t count = table.row_count + Inverse::kCounters;
  gpu::launch(clear_counts, gpu::grid_for_items(count, stream), stream, inverse, count);
}

void launch_list_shared_rows(const Table& table, const Inverse& inverse,
                             const runtime::Stream& stream) {
  gpu::launch(list_shared_rows, gpu::grid_for_items(table.entries(), stream), stream, table,
              Divisor(greater(table.width, 1)), inverse);
}

}  // namespace seamops::moe
