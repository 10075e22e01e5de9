// Inverts combine's table on a GPU, from rows to entries. In the first kernel each entry *claims*
// its row, by swapping its own number into that row's place in the workspace. Usually no row is
// shared, and the claims prove that to the second kernel, so nothing is listed. Claims are checked
// against the table when they are read, so whatever the workspace held before does no harm, and no
// launch is spent on clearing it.
#pragma once

#include "core/divisor.h"
#include "gpu/scan.cuh"
#include "ops/moe/combine.h"

namespace seamops::moe {

class Inverter {
 public:
  Inverter(const Table& table, const Inverse& inverse, const LongRows& long_rows)
      : table_(table), width_(greater(table.width, 1)), inverse_(inverse), long_rows_(long_rows) {}

  SEAMOPS_DEVICE auto token_and_column(uint32_t entry) const { return width_.divide(entry); }
  SEAMOPS_DEVICE const Inverse& inverse() const { return inverse_; }
  SEAMOPS_DEVICE const LongRows& long_rows() const { return long_rows_; }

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

  // Some row that is shared, or -1 if this thread can see none yet. A row that many entries name
  // is the likeliest.
  SEAMOPS_DEVICE int64_t a_shared_row() const { return row_shared_by(inverse_.notes->rivals); }

  // The rest is for the second kernel. This returns whether some entry names the row. True is
  // reliable even while the first kernel is running. False is reliable only once that has ended,
  // and only if no row is shared.
  SEAMOPS_DEVICE bool is_named(int64_t row) const {
    const volatile int32_t* const claim = claims() + row;
    return row_of(*claim) == row;
  }

  // The result is reliable once the first kernel has ended. An earlier call only warms the cache.
  SEAMOPS_DEVICE bool any_row_is_shared() const {
    const volatile uint64_t* const noted = &inverse_.notes->rivals;
    return row_shared_by(*noted) >= 0;
  }

  // Every thread of the grid makes the call. It counts each row's entries, lists those of shared
  // rows, and then has a whole block call `sum(part)` for each of gridDim.x parts. If any row is
  // split, `join(part)` follows in the same way.
  template <class Sum, class Join>
  SEAMOPS_DEVICE void invert_and(Sum sum, Join join) const {
    in_phases([&](int phase, int part) {
      if (phase == kSum) return sum(part);
      if (phase == kJoin) return join(part);
      if (phase == kScanBuckets) return scan_buckets(part);
      const bool by_row = phase == kClear || phase == kReserve;
      const int64_t items = by_row ? table_.row_count : table_.entries();
      for (int64_t i = part * blockDim.x + threadIdx.x; i - gpu::lane() < items;
           i += gridDim.x * blockDim.x) {
        const auto entry = static_cast<int32_t>(i);
        const int64_t row = by_row ? i : i < items ? row_of(entry) : -1;
        if (phase == kCount) {
          count(i, row);
        } else if (table_.is_row(row)) {
          step(phase, entry, row);
        }
      }
    });
  }

 private:
  enum Phase : uint8_t {
    kClear,
    kCount,
    kReserve,
    kCountBuckets,  // this and the next only if a row is long
    kScanBuckets,
    kFill,
    kOrder,
    kSum,
    kJoin,  // only if a row is split
    kPhases
  };

  // A long row's. Each holds its count, then where it starts in the list, and then where it ends.
  struct Buckets {
    int32_t* values;
    int32_t count;
  };

  SEAMOPS_DEVICE int32_t* claims() const { return inverse_.counts; }

  SEAMOPS_DEVICE int64_t row_of(int32_t entry) const {
    if (entry < 0 || entry >= table_.entries()) return -1;
    const auto [t, j] = token_and_column(entry);
    return table_.rows.index_at(t, j);
  }

  SEAMOPS_DEVICE int64_t row_shared_by(uint64_t two_entries) const {
    const auto rivals = bit_cast<int2>(two_entries);
    if (rivals.x == rivals.y) return -1;
    const int64_t row = row_of(rivals.x);
    return row == row_of(rivals.y) && table_.is_row(row) ? row : -1;
  }

  SEAMOPS_DEVICE Buckets buckets_of(int64_t row) const {
    constexpr int32_t kMostBuckets = 4096;  // for one warp to scan
    return {long_rows_.buckets + inverse_.start(row) / LongRows::kBucketEntries,
            lesser(inverse_.counts[row] / LongRows::kBucketEntries, kMostBuckets)};
  }

  SEAMOPS_DEVICE uint32_t bucket_index(const Buckets& buckets, uint32_t entry) const {
    return entry / ceil_div<uint32_t>(table_.entries(), buckets.count);
  }

  // By a whole warp, whose entries on one row share an atomic. It also clears the buckets.
  SEAMOPS_DEVICE void count(int64_t entry, int64_t row) const {
    if (entry < table_.entries() / LongRows::kBucketEntries) long_rows_.buckets[entry] = 0;
    const uint32_t alike = gpu::lanes_alike(row);
    if (table_.is_row(row) && gpu::rank_among(alike) == 0)
      atomicAdd(&inverse_.counts[row], static_cast<int32_t>(__popc(alike)));
  }

  SEAMOPS_DEVICE void step(int phase, int32_t entry, int64_t row) const {
    int32_t& count = inverse_.counts[row];
    if (phase == kClear) {
      count = 0;
    } else if (count < 2) {
      return;
    } else if (phase == kReserve) {
      reserve(row, count);
    } else if (count >= LongRows::kLeastEntries) {
      const Buckets buckets = buckets_of(row);
      int32_t* const bucket = buckets.values + bucket_index(buckets, entry);
      if (phase == kCountBuckets) {
        atomicAdd(bucket, 1);
      } else if (phase == kFill) {
        inverse_.unordered[atomicAdd(bucket, 1)] = entry;
      } else {
        place_in_order(entry, bucket == buckets.values ? inverse_.start(row) : bucket[-1], *bucket);
      }
    } else if (phase == kFill) {
      inverse_.unordered[atomicAdd(&inverse_.ends[row], 1)] = entry;
    } else if (phase == kOrder) {
      place_in_order(entry, inverse_.start(row), inverse_.ends[row]);
    }
  }

  // A short row's end moves up as it is filled.
  SEAMOPS_DEVICE void reserve(int64_t row, int32_t count) const {
    auto& progress = inverse_.notes->progress;
    const bool is_long = count >= LongRows::kLeastEntries;
    inverse_.ends[row] = atomicAdd(&progress.listed, count) + (is_long ? count : 0);
    if (!is_long) return;
    const int32_t chunks = long_rows_.chunks_in(count);
    LongRows::Chunk* const listed = long_rows_.chunks + atomicAdd(&progress.chunks, chunks);
    for (int32_t i = 0; i < chunks; ++i) listed[i] = {row, i};
    if (chunks > 1) long_rows_.split_rows[atomicAdd(&progress.split_rows, 1)] = row;
  }

  // A warp takes a long row, and each lane some consecutive buckets.
  SEAMOPS_DEVICE void scan_buckets(int part) const {
    const int32_t chunks = inverse_.notes->progress.chunks;
    for (int64_t i = int64_t{gpu::warp()} * gridDim.x + part; i < chunks;
         i += blockDim.x / gpu::kWarp * gridDim.x) {
      const LongRows::Chunk chunk = long_rows_.chunks[i];
      if (chunk.index > 0) continue;
      const Buckets buckets = buckets_of(chunk.row);
      const int32_t each = ceil_div(buckets.count, gpu::kWarp);
      const int32_t first = gpu::lane() * each;
      const int32_t end = lesser(first + each, buckets.count);
      int32_t sum = 0;
#pragma unroll 8
      for (int32_t b = first; b < end; ++b) sum += buckets.values[b];
      int32_t place = inverse_.start(chunk.row) + gpu::scan_warp(sum).before;
#pragma unroll 8
      for (int32_t b = first; b < end; ++b) {
        const int32_t entries = buckets.values[b];
        buckets.values[b] = place;
        place += entries;
      }
    }
  }

  // An entry's place is the number of smaller ones in its short row, or in its bucket.
  SEAMOPS_DEVICE void place_in_order(int32_t entry, int32_t start, int32_t end) const {
    int32_t place = start;
#pragma unroll 8
    for (int32_t i = start; i < end; ++i) place += inverse_.unordered[i] < entry ? 1 : 0;
    inverse_.entries[place] = entry;
  }

  // Calls `body(phase, part)` for gridDim.x parts of each phase, each phase after the last has
  // ended. Parts are drawn in order, so a block only waits for blocks that are already running.
  template <class Body>
  SEAMOPS_DEVICE void in_phases(Body body) const {
    __shared__ int32_t phase;
    __shared__ int32_t part;
    auto& progress = inverse_.notes->progress;
    const volatile auto& seen = progress;
    const auto parts = static_cast<int32_t>(gridDim.x);
    const auto await_phases = [&](int32_t count) {
      while (seen.parts_done < count * parts) continue;
    };
    while (true) {
      if (threadIdx.x == 0) {
        const int32_t ticket = atomicAdd(&progress.parts_drawn, 1);
        int32_t next = ticket / parts;
        if (next > kReserve) {  // which finds out what can be left out
          await_phases(kReserve + 1);
          __threadfence();
          if (seen.chunks == 0) next += kFill - kCountBuckets;
          if (next == kJoin && seen.split_rows == 0) ++next;
        }
        if (next < kPhases) await_phases(ticket / parts);
        __threadfence();
        phase = next;
        part = ticket % parts;
      }
      __syncthreads();
      if (phase >= kPhases) return;
      body(phase, part);
      __threadfence();
      __syncthreads();
      if (threadIdx.x == 0) atomicAdd(&progress.parts_done, 1);
    }
  }

  Table table_;
  Divisor width_;
  Inverse inverse_;
  LongRows long_rows_;
};

// other_rows.cu. It follows the kernel that made the claims, with the same `widest_piece`.
void launch_other_rows(const CombineBackwardPlan& plan, const Inverter& inverter, int widest_piece,
                       const runtime::Stream& stream);

}  // namespace seamops::moe
