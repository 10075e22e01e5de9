// Turns a table around, a thread for each entry or row. Usually no row is shared: counting shows
// that, and the three kernels that list and order the entries of shared rows then return at once.
#include "core/divisor.h"
#include "gpu/tasks.cuh"
#include "ops/moe/combine.h"

namespace seamops::moe {
namespace {

// Calls `body(entry, row)` for each entry that names a row.
template <class Body>
SEAMOPS_DEVICE void for_each_entry(const Table& table, Divisor width, Body body) {
  gpu::for_each_item(table.entries(), [&](int64_t entry) {
    const auto [t, j] = width.divide(entry);
    if (const int64_t row = table.rows.index_at(t, j); table.is_row(row))
      body(static_cast<int32_t>(entry), row);
  });
}

__global__ void clear_counts(Inverse inverse, int64_t count) {
  gpu::await_predecessor();
  gpu::for_each_item(count, [&](int64_t i) { inverse.counts[i] = 0; });
}

__global__ void count_entries(Table table, Divisor width, Inverse inverse) {
  gpu::await_predecessor();
  for_each_entry(table, width, [&](int32_t /*entry*/, int64_t row) {
    if (atomicAdd(&inverse.counts[row], 1) == 1) *inverse.shared = 1;
  });
}

__global__ void reserve_lists(Inverse inverse, int64_t rows) {
  gpu::await_predecessor();
  if (*inverse.shared == 0) return;
  gpu::for_each_item(rows, [&](int64_t row) {
    if (inverse.counts[row] > 1) inverse.ends[row] = atomicAdd(inverse.listed, inverse.counts[row]);
  });
}

__global__ void fill_lists(Table table, Divisor width, Inverse inverse) {
  gpu::await_predecessor();
  if (*inverse.shared == 0) return;
  for_each_entry(table, width, [&](int32_t entry, int64_t row) {
    if (inverse.counts[row] > 1) inverse.unordered[atomicAdd(&inverse.ends[row], 1)] = entry;
  });
}

// An entry's place is the number of smaller ones. That is quadratic, but below a million entries
// for one row it still takes less time than the row's sum.
__global__ void order_lists(Table table, Divisor width, Inverse inverse) {
  gpu::await_predecessor();
  if (*inverse.shared == 0) return;
  for_each_entry(table, width, [&](int32_t entry, int64_t row) {
    if (inverse.counts[row] == 1) return;
    const int32_t start = inverse.start(row);
    const int32_t end = inverse.ends[row];
    int32_t place = start;
    for (int32_t i = start; i < end; ++i) place += inverse.unordered[i] < entry ? 1 : 0;
    inverse.entries[place] = entry;
  });
}

}  // namespace

void launch_invert(const Table& table, const Inverse& inverse, const runtime::Stream& stream) {
  const Divisor width(greater(table.width, 1));
  const gpu::Grid for_rows = gpu::grid_for_items(table.row_count + 2, stream);
  const gpu::Grid for_entries = gpu::grid_for_items(table.entries(), stream);
  gpu::launch(clear_counts, for_rows, stream, inverse, table.row_count + 2);
  gpu::launch(count_entries, for_entries, stream, table, width, inverse);
  gpu::launch(reserve_lists, for_rows, stream, inverse, table.row_count);
  gpu::launch(fill_lists, for_entries, stream, table, width, inverse);
  gpu::launch(order_lists, for_entries, stream, table, width, inverse);
}

}  // namespace seamops::moe
