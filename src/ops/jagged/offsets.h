// lengths_to_offsets: a running sum along each row of a tensor of any rank.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/flat_rows.h"
#include "seamops/runtime/stream.h"

namespace seamops::jagged {

enum LengthRule : int32_t { kLengthNegative, kSumOverflows };

struct OffsetsPlan {
  int64_t rows = 0;
  int64_t count = 0;  // of lengths in a row
  FlatRows lengths;
  FlatRows out;

  // Sums are unsigned, so that they may wrap after the fault that says so.
  SEAMOPS_INLINE Fault fault_of(int64_t position, int64_t length, uint64_t sum_before) const {
    const uint64_t most = out.dtype == DType::int32 ? INT32_MAX : INT64_MAX;
    if (length < 0) return {kLengthNegative, position, length, 0};
    if (sum_before > most || static_cast<uint64_t>(length) <= most - sum_before) return {};
    return {kSumOverflows, position, length, static_cast<int64_t>(most - sum_before)};
  }
};

// How a GPU cuts each row into tiles, a block each. It depends on the sizes alone.
struct OffsetsGrid {
  static constexpr int kPerThread = 4;
  static constexpr int kMostThreads = 1024;

  int threads;
  int64_t tiles;  // never more than the threads, which add up the earlier tiles' sums

  OffsetsGrid(int64_t rows, int64_t count)
      : threads(static_cast<int>(
            lesser<int64_t>(round_up<int64_t>(count / kPerThread + 1, 32), kMostThreads))),
        tiles(greater<int64_t>(lesser(ceil_div<int64_t>(count, threads * kPerThread),
                                      kMostThreads / greater<int64_t>(rows, 1)),
                               1)) {}
};

// offsets.cu
void launch_offsets(const OffsetsPlan& plan, uint64_t* tile_sums, const runtime::Stream& stream,
                    FaultSink faults);

}  // namespace seamops::jagged
