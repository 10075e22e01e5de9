// A warp's weighted sum of rows. Each lane knows one *term*, a row and its weight, and hands it to
// the others; every lane then sums its own columns of all the rows.
#pragma once

#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/staging.cuh"
#include "gpu/tasks.cuh"
#include "ops/moe/combine.h"

namespace seamops::moe {

using gpu::kWarp;

// Up to 32 of a token's entries, in order, one in each of `lanes`.
struct Entries {
  uint32_t lanes;
  int32_t column;  // of the table
  int64_t row;
  float score;
};

// Hands out one token's entries in rounds. A table of up to 32 columns has one round.
class TokenEntries {
 public:
  SEAMOPS_DEVICE TokenEntries(const Table& table, int64_t t) : table_(table), t_(t) {}

  // Known once any round has been read.
  SEAMOPS_DEVICE int rounds() const { return rounds_; }

  // A task waits for its entries before it can ask for any row, so an earlier one fetches them.
  SEAMOPS_DEVICE void prefetch_later_token(int ahead) const {
    constexpr int kSectorEntries = 8;
    const int j = gpu::lane() * kSectorEntries;
    if (t_ + ahead >= table_.tokens || j >= table_.width) return;
    gpu::prefetch(table_.rows.at(t_ + ahead, j));
    if (table_.scores) gpu::prefetch(table_.scores.at(t_ + ahead, j));
  }

  // Faults are recorded if `faults` is not null.
  SEAMOPS_DEVICE Entries read(int round, const FaultSink* faults) {
    const int32_t j = table_.width <= kWarp ? gpu::lane() : find_column(round);
    const bool present = j < table_.width;
    const FetchedIndex fetched = present ? table_.rows.fetch_index(t_, j) : FetchedIndex();
    const float score = present ? table_.score(t_, j) : 0;
    const int64_t row = fetched.value();
    if (const Fault fault = table_.fault_of(t_, j, row);
        __builtin_expect(fault && faults != nullptr, 0)) {
      gpu::record(*faults, fault);
    }
    return {vendor::ballot(table_.is_row(row)), j, row, score};
  }

 private:
  // Of a wide table: the column of this lane's entry among those not negative, or else the width.
  SEAMOPS_DEVICE int32_t find_column(int round) {
    constexpr int kBatch = 8;
    __shared__ int32_t all_columns[gpu::kTaskWarps][kWarp];
    int32_t* const columns = all_columns[gpu::warp()];
    columns[gpu::lane()] = table_.width;
    vendor::sync_wave();
    int found = 0;
    for (int32_t first = gpu::lane(); first - gpu::lane() < table_.width; first += kBatch * kWarp) {
      FetchedIndex rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarp < table_.width)
          rows[i] = table_.rows.fetch_index(t_, first + i * kWarp);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool named = rows[i].value() >= 0;
        const uint32_t lanes = vendor::ballot(named);
        const auto rank = static_cast<uint32_t>(found + gpu::rank_among(lanes) - round * kWarp);
        if (named && rank < kWarp) columns[rank] = first + i * kWarp;
        found += __popc(lanes);
      }
    }
    vendor::sync_wave();
    rounds_ = ceil_div(found, kWarp);
    return columns[gpu::lane()];
  }

  const Table& table_;
  int64_t t_;
  int rounds_ = 1;
};

#ifndef TUNE_LOADS
#define TUNE_LOADS 8
#endif

struct Terms {
  uint32_t lanes;
  const char* row;
  float weight;
};

// One lane's columns in a step along the rows: kPieces pieces, a warp's width apart.
template <class T, int kCount, int kPieces>
class Sums {
 public:
  static constexpr int kStep = kPieces * kWarp;

  // For the step that starts `done` pieces into the span.
  SEAMOPS_DEVICE Sums(const gpu::Span& span, int done)
      : piece_(span.first + done + gpu::lane()), left_(span.count - done - gpu::lane()) {}

  // The terms' rows have the strides of `view`.
  template <int kRows = TUNE_LOADS / kPieces>
  SEAMOPS_DEVICE void add(const Terms& terms, const View<2>& view) {
    for (uint32_t to_load = terms.lanes; to_load != 0;) {
      uint32_t to_add = to_load;
      Pieces rows[kRows];
#pragma unroll
      for (Pieces& row : rows) {
        const bool present = to_load != 0;
        row = load(gpu::shuffle_address(terms.row, gpu::take_first(to_load)), view, present);
      }
#pragma unroll
      for (const Pieces& row : rows) {
        const bool present = to_add != 0;
        const float weight = vendor::shuffle(terms.weight, gpu::take_first(to_add));
        add(row, present ? weight : 0);
      }
    }
  }

  struct Pieces {
    gpu::Packed<T, kCount> at[kPieces] = {};
  };

  // Zeros unless `present`.
  SEAMOPS_DEVICE Pieces load(const char* row, const View<2>& view, bool present) const {
    const int64_t stride = gpu::piece_stride<T, kCount>(view);
    Pieces pieces;
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (present && p * kWarp < left_)
        pieces.at[p] = gpu::load<T, kCount>(row + (piece_ + p * kWarp) * stride);
    }
    return pieces;
  }

  SEAMOPS_DEVICE void add(const Pieces& pieces, float weight) {
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      const gpu::Floats<kCount> values = gpu::unpack(pieces.at[p]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums_[p][i] = fmaf(weight, values[i], sums_[p][i]);
    }
  }

  SEAMOPS_DEVICE void operator*=(float factor) {
#pragma unroll
    for (int p = 0; p < kPieces; ++p) sums_[p] *= factor;
  }

  SEAMOPS_DEVICE void store(const View<2>& view, int64_t row) const {
    const int64_t stride = gpu::piece_stride<T, kCount>(view);
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (p * kWarp < left_)
        gpu::store(view.at(row) + (piece_ + p * kWarp) * stride, gpu::pack<T>(sums_[p]));
    }
  }

 private:
  int64_t piece_;
  int left_;
  gpu::Floats<kCount> sums_[kPieces] = {};
};

}  // namespace seamops::moe
