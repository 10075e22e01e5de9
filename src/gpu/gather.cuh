// Gathers rows. The work is cut by the output's bytes, so it is even however the rows are spread.
// A warp takes a tile of the output: some whole rows, or a span of a wide one. Its lanes first
// locate a row each, and then move the tile's pieces in order, whatever rows those fall in.
//
// A *locator* has `locate(row)`, and `find_fault(i)` for each i below `check_count()`. A *mover*
// has `load` and `store` for a piece, and says how many to keep in flight.
#pragma once

#include "core/gather.h"
#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/tasks.cuh"

namespace seamops::gpu {

// The bytes from each piece of a row to the next.
struct PieceSteps {
  int64_t from;
  int64_t to;
  int64_t other;
};

template <int kBytes>
struct CopyMover {
  using Piece = Packed<uint8_t, kBytes>;
  static constexpr int kInFlight = kBytes >= 8 ? 8 : 16;
  static constexpr bool kHasOther = false;

  Padding padding;

  SEAMOPS_DEVICE Piece load(const RowAddresses& row, int piece, const PieceSteps& steps) const {
    return row.from != nullptr ? load_once<uint8_t, kBytes>(row.from + piece * steps.from)
                               : gpu::load<uint8_t, kBytes>(padding.bytes);
  }

  SEAMOPS_DEVICE void store(const RowAddresses& row, int piece, const PieceSteps& steps,
                            const Piece& loaded) const {
    gpu::store(row.to + piece * steps.to, loaded);
  }
};

struct GatherTiling {
  static constexpr int kMostRows = 4 * kWarp;
  static constexpr int kChecks = 4 * kWarp;  // in one task

  int64_t rows;
  int tile_rows;
  Spans spans;
  Divisor span_pieces;
  int64_t tiles;
  PieceSteps steps;
};

template <class Locator, class Mover>
SEAMOPS_DEVICE void gather_tile(const Locator& locator, const Mover& mover,
                                const GatherTiling& tiling, int64_t tile) {
  constexpr int kPointers = Mover::kHasOther ? 3 : 2;
  char** const pointers =
      reinterpret_cast<char**>(shared_memory()) + warp() * tiling.tile_rows * kPointers;
  const Span span = tiling.spans[tile];
  const int64_t first_row = span.row * tiling.tile_rows;
  const auto rows = static_cast<int>(lesser<int64_t>(tiling.rows - first_row, tiling.tile_rows));
  const auto moved_on = [&](char* row, int64_t step) {
    return row != nullptr ? row + span.first * step : nullptr;
  };
#pragma unroll 1
  for (int i = lane(); i < rows; i += kWarp) {
    const RowAddresses row = locator.locate(first_row + i);
    pointers[i * kPointers] = moved_on(row.from, tiling.steps.from);
    pointers[i * kPointers + 1] = row.to + span.first * tiling.steps.to;
    if (Mover::kHasOther) pointers[i * kPointers + 2] = moved_on(row.other, tiling.steps.other);
  }
  vendor::sync_wave();

  const int pieces = rows * span.count;
  const auto for_batch = [&](int first, auto body) {
#pragma unroll
    for (int i = 0; i < Mover::kInFlight; ++i) {
      // Past the end, the last piece is loaded again, which costs less than a branch for each.
      const auto [row, piece] = tiling.span_pieces.divide(lesser(first + i * kWarp, pieces - 1));
      char* const* const at = pointers + row * kPointers;
      body(i, RowAddresses{at[0], at[1], Mover::kHasOther ? at[2] : nullptr},
           static_cast<int>(piece));
    }
  };
#pragma unroll 1
  for (int first = lane(); first < pieces; first += Mover::kInFlight * kWarp) {
    typename Mover::Piece loaded[Mover::kInFlight];
    for_batch(first, [&](int i, const RowAddresses& row, int piece) {
      loaded[i] = mover.load(row, piece, tiling.steps);
    });
    for_batch(first, [&](int i, const RowAddresses& row, int piece) {
      if (first + i * kWarp < pieces) mover.store(row, piece, tiling.steps, loaded[i]);
    });
  }
  vendor::sync_wave();
}

#ifndef TUNE_BLOCKS
#define TUNE_BLOCKS 6
#endif

// The tasks after the tiles check the indices.
template <class Locator, class Mover>
__global__ SEAMOPS_LAUNCH_BOUNDS(kTaskThreads, TUNE_BLOCKS) void gather_rows(
    const SEAMOPS_GRID_CONSTANT Locator locator, const SEAMOPS_GRID_CONSTANT Mover mover,
    const SEAMOPS_GRID_CONSTANT GatherTiling tiling, int64_t tasks, FaultSink faults) {
  await_predecessor();
  for_each_task(tasks, [&](int64_t task) {
    if (task < tiling.tiles) return gather_tile(locator, mover, tiling, task);
    const int64_t first = (task - tiling.tiles) * GatherTiling::kChecks;
    const int64_t end = lesser(first + GatherTiling::kChecks, locator.check_count());
#pragma unroll 1
    for (int64_t i = first + lane(); i < end; i += kWarp) {
      if (const Fault fault = locator.find_fault(i)) record(faults, fault);
    }
  });
}

template <class Locator, class Mover>
void launch_gather(const Locator& locator, const Mover& mover, int64_t rows, int64_t row_pieces,
                   PieceSteps steps, const runtime::Stream& stream, FaultSink faults) {
  // Two batches, or less where that is needed to give every SM some tiles.
  const int64_t spread =
      rows * row_pieces / (int64_t{16} * runtime::device(stream.device).multiprocessors);
  const int64_t tile_pieces = lesser<int64_t>(round_up<int64_t>(spread + 1, kWarp),
                                              tune("BATCHES", 2) * Mover::kInFlight * kWarp);
  const auto span_pieces = static_cast<int>(greater<int64_t>(lesser(row_pieces, tile_pieces), 1));
  int tile_rows = lesser<int>(tile_pieces / span_pieces, tune("ROWS", GatherTiling::kMostRows));
  if (tile_rows > 8) tile_rows = tile_rows / 8 * 8;  // tiles then seldom share a sector

  const Spans spans(row_pieces, span_pieces);
  const int64_t tiles = row_pieces > 0 ? spans.tasks(ceil_div<int64_t>(rows, tile_rows)) : 0;
  const int64_t tasks = tiles + ceil_div<int64_t>(locator.check_count(), GatherTiling::kChecks);
  Grid grid = grid_for_tasks(tasks, stream);
  grid.shared_bytes =
      sizeof(char*) * (Mover::kHasOther ? 3 : 2) * tile_rows * (grid.threads / kWarp);
  launch(gather_rows<Locator, Mover>, grid, stream, locator, mover,
         GatherTiling{rows, tile_rows, spans, Divisor(span_pieces), tiles, steps}, tasks, faults);
}

}  // namespace seamops::gpu
