// Gathers rows. The work is cut by the output's bytes, so it is even however the rows are spread.
// A warp takes a tile of the output: some whole rows, or a span of a wide one. Its lanes locate the
// next 32 rows. If a long run starts there, the warp moves it as one span of bytes, whatever the
// rows' width; otherwise it moves those 32 rows piece by piece.
//
// A *locator* maps output rows to addresses. It has `narrow(first_row, last_row)`, which a whole
// warp calls for a hint about a tile; `locate(row, hint)`; `find_fault(i)` for each i below
// `check_count()`; and a `tile_factor()` that is above 1 if locating is slow. A *mover* has `load`
// and `store` for one piece (pieces.cuh).
#pragma once

#include "core/gather.h"
#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/tasks.cuh"

namespace seamops::gpu {

template <int kPieceBytes>
struct CopyMover {
  static constexpr int kBytes = kPieceBytes;
  static constexpr bool kHasOther = false;
  using Piece = Packed<uint8_t, kBytes>;

  Padding padding;

  SEAMOPS_DEVICE Piece blank() const { return gpu::load<uint8_t, kBytes>(padding.bytes); }

  SEAMOPS_DEVICE void load(const RowAddresses& at, Strides offset, Piece& piece) const {
    if (at.from != nullptr) piece = gpu::load<uint8_t, kBytes>(at.from + offset.from);
  }

  SEAMOPS_DEVICE void store(const RowAddresses& at, Strides offset, const Piece& piece) const {
    gpu::store(at.to + offset.to, piece);
  }
};

struct GatherTiling {
  int64_t rows;
  int tile_rows;
  Spans spans;
  Divisor span_pieces;
  int64_t tiles;
  GatherLayout layout;
};

// How many pieces a lane keeps in flight in so many registers.
template <class Mover>
constexpr int in_flight(int registers) {
  return registers / ((Mover::kHasOther ? 2 : 1) * ceil_div(Mover::kBytes, 4));
}

template <class Mover>
SEAMOPS_DEVICE RowAddresses shuffle_row(const RowAddresses& row, int from) {
  return {shuffle_address(row.from, from), shuffle_address(row.to, from),
          Mover::kHasOther ? shuffle_address(row.other, from) : nullptr};
}

template <class Mover>
SEAMOPS_DEVICE void move_span(const Mover& mover, RowAddresses at, int pieces) {
  constexpr int kBatch = in_flight<Mover>(32);
  constexpr int64_t kStep = kWarp * Mover::kBytes;
  // Lanes line up with the output's cache lines, so that no store splits a sector.
  const auto early = static_cast<int>(reinterpret_cast<uintptr_t>(at.to) %
                                      lesser<int64_t>(kStep, 128) / Mover::kBytes);
#pragma unroll 1
  for (int first = lane() - early; first < pieces; first += kBatch * kWarp) {
    const auto each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t offset = int64_t{first} * Mover::kBytes + i * kStep;
        if ((i > 0 || first >= 0) && i * kWarp < pieces - first)
          body(i, Strides{offset, offset, offset});
      }
    };
    typename Mover::Piece loaded[kBatch];
#pragma unroll
    for (auto& piece : loaded) piece = mover.blank();
    each([&](int i, Strides offset) { mover.load(at, offset, loaded[i]); });
    each([&](int i, Strides offset) { mover.store(at, offset, loaded[i]); });
  }
}

// Lane i knows row i.
template <class Mover>
SEAMOPS_DEVICE void move_rows(const Mover& mover, const GatherTiling& tiling,
                              const RowAddresses& own, int pieces) {
  constexpr int kBatch = lesser(in_flight<Mover>(16), 4);
#pragma unroll 1
  for (int first = 0; first < pieces; first += kBatch * kWarp) {
    typename Mover::Piece loaded[kBatch];
    const auto each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = first + i * kWarp + lane();
        const auto [row, piece] = tiling.span_pieces.divide(index);
        const RowAddresses at = shuffle_row<Mover>(own, static_cast<int>(row % kWarp));
        if (index < pieces) body(i, at, tiling.layout.piece * piece);
      }
    };
#pragma unroll
    for (auto& piece : loaded) piece = mover.blank();
    each([&](int i, const RowAddresses& at, Strides offset) { mover.load(at, offset, loaded[i]); });
    each(
        [&](int i, const RowAddresses& at, Strides offset) { mover.store(at, offset, loaded[i]); });
  }
}

template <class Locator, class Mover>
SEAMOPS_DEVICE void gather_tile(const Locator& locator, const Mover& mover,
                                const GatherTiling& tiling, int64_t tile) {
  const Span span = tiling.spans[tile];
  int64_t row = span.row * tiling.tile_rows;
  auto left = static_cast<int>(lesser<int64_t>(tiling.rows - row, tiling.tile_rows));
  const auto hint = locator.narrow(row, row + left - 1);
  while (left > 0) {
    RowAddresses own = locator.locate(row + lesser(lane(), left - 1), hint);
    if (span.first > 0) own.advance(tiling.layout.piece * span.first);
    const int run = tiling.layout.rows_join
                        ? vendor::shuffle(static_cast<int>(lesser<int64_t>(own.run, left)), 0)
                        : 1;
    int moved = lesser(left, kWarp);
    if (tiling.layout.pieces_join && (run >= moved || run * span.count >= 4 * kWarp)) {
      moved = run;
      move_span(mover, shuffle_row<Mover>(own, 0), moved * span.count);
    } else {
      move_rows(mover, tiling, own, moved * span.count);
    }
    row += moved;
    left -= moved;
  }
}

// A kernel's first tasks check the indices, so many each.
inline constexpr int kChecksInTask = 4 * kWarp;

template <class Locator>
SEAMOPS_DEVICE void check_indices(const Locator& locator, int64_t task, const FaultSink& faults) {
  const int64_t end = lesser((task + 1) * kChecksInTask, locator.check_count());
#pragma unroll 1
  for (int64_t i = task * kChecksInTask + lane(); i < end; i += kWarp) {
    if (const Fault fault = locator.find_fault(i)) record(faults, fault);
  }
}

template <class Locator, class Mover>
static __global__ SEAMOPS_LAUNCH_BOUNDS(kTaskThreads, 8) void gather_rows(
    const SEAMOPS_GRID_CONSTANT Locator locator, const SEAMOPS_GRID_CONSTANT Mover mover,
    const SEAMOPS_GRID_CONSTANT GatherTiling tiling, int64_t checks, FaultSink faults) {
  await_predecessor();
  with_own_task(checks + tiling.tiles, [&](int64_t task) {
    if (task >= checks) return gather_tile(locator, mover, tiling, task - checks);
    check_indices(locator, task, faults);
  });
}

inline GatherTiling tile_gather(int64_t rows, int64_t row_pieces, int piece_bytes, int tile_factor,
                                const GatherLayout& layout, const runtime::Stream& stream) {
  // Small tiles keep the writes close to their order in memory.
  const int64_t most_pieces = tile_factor * lesser(4096 / piece_bytes, 768);
  const int64_t tile_pieces = pieces_in_tile(rows * row_pieces, most_pieces, stream);
  const auto span_pieces = static_cast<int>(greater<int64_t>(lesser(row_pieces, tile_pieces), 1));
  auto tile_rows = static_cast<int>(tile_pieces / span_pieces);
  if (tile_rows > 8) tile_rows = tile_rows / 8 * 8;  // tiles then seldom share a sector

  const Spans spans(row_pieces, span_pieces);
  const int64_t tiles = row_pieces > 0 ? spans.tasks(ceil_div<int64_t>(rows, tile_rows)) : 0;
  return {rows, tile_rows, spans, Divisor(span_pieces), tiles, layout};
}

template <class Locator, class Mover>
void launch_gather(const Locator& locator, const Mover& mover, int64_t rows, int64_t row_pieces,
                   const GatherLayout& layout, const runtime::Stream& stream, FaultSink faults) {
  const GatherTiling tiling =
      tile_gather(rows, row_pieces, Mover::kBytes, locator.tile_factor(), layout, stream);
  const int64_t checks = ceil_div<int64_t>(locator.check_count(), kChecksInTask);
  launch(gather_rows<Locator, Mover>, grid_for_tasks(checks + tiling.tiles, stream, 2), stream,
         locator, mover, tiling, checks, faults);
}

}  // namespace seamops::gpu
