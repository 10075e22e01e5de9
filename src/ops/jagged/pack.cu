// dense_to_jagged, where each sequence is one span of bytes on both sides. A warp takes a fixed
// tile of the output. Each lane works out where one sequence lies in that tile, and each piece then
// picks its sequence. So all of a tile's loads are in flight at once, however short the sequences
// are. Where most sequences are empty there are too many to go through, and each piece searches
// instead.
#include "gpu/gather.cuh"
#include "ops/jagged/conversion.h"
#include "ops/jagged/search.cuh"

namespace seamops::jagged {
namespace {

using gpu::kWarp;

// The pieces that a lane has in flight.
template <int kBytes>
constexpr int kBatchOf = lesser(96 / kBytes, 16);

// Each lane's sequence has the tile's pieces from `begins` to `ends`. Finds the lane that has each
// of the caller's pieces, or -1: by a visit to each sequence if they are few, else by bisection.
template <int kBatch>
SEAMOPS_DEVICE void find_owners(int begins, int ends, int (&owners)[kBatch]) {
  constexpr int kMostVisits = 6;
  uint32_t present = vendor::ballot(begins < ends);
  if (__popc(present) > kMostVisits) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int piece = i * kWarp + gpu::lane();
      int owner = 0;
#pragma unroll
      for (int step = kWarp / 2; step > 0; step /= 2)
        owner += vendor::shuffle(begins, owner + step) <= piece ? step : 0;
      const int from = vendor::shuffle(begins, owner);
      const int to = vendor::shuffle(ends, owner);
      owners[i] = piece >= from && piece < to ? owner : -1;
    }
    return;
  }
#pragma unroll
  for (int& owner : owners) owner = -1;
  while (present != 0) {
    const int owner = gpu::take_first(present);
    const int from = vendor::shuffle(begins, owner) - gpu::lane();
    const int to = vendor::shuffle(ends, owner) - gpu::lane();
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      owners[i] = i * kWarp >= from && i * kWarp < to ? owner : owners[i];
  }
}

// Each of the tile's `count` pieces bisects the offsets, from the sequence `first` on.
template <int kBytes>
SEAMOPS_DEVICE void pack_by_searching(const Conversion& conversion, const WideDivisor& row_pieces,
                                      int64_t first_piece, int count, uint32_t first) {
  constexpr int kSearches = kBatchOf<kBytes> % 4 == 0 ? 4 : kBatchOf<kBytes>;  // in flight
  const Level& level = conversion.level[0];
  const int64_t first_row = row_pieces.divide(first_piece).quotient;
  const uint32_t last = search(level, row_pieces.divide(first_piece + count - 1).quotient, 1);
#pragma unroll 1
  for (int own = gpu::lane(); own < count; own += kSearches * kWarp) {
    int rows[kSearches];  // from the tile's first
    uint32_t sequences[kSearches];
#pragma unroll
    for (int i = 0; i < kSearches; ++i) {
      const int64_t piece = first_piece + lesser(own + i * kWarp, count - 1);
      rows[i] = static_cast<int>(row_pieces.divide(piece).quotient - first_row);
      sequences[i] = first;
    }
#pragma unroll 1
    for (uint32_t left = greater(last, first) - first + 1; left > 1; left -= left / 2) {
      FetchedIndex starts[kSearches];
#pragma unroll
      for (int i = 0; i < kSearches; ++i)
        starts[i] = level.offsets.fetch_index(sequences[i] + left / 2);
#pragma unroll
      for (int i = 0; i < kSearches; ++i)
        sequences[i] += starts[i].value() <= first_row + rows[i] ? left / 2 : 0;
    }
#pragma unroll
    for (int i = 0; i < kSearches; ++i) {
      if (own + i * kWarp >= count) break;
      const int64_t piece = first_piece + own + i * kWarp;
      const int64_t row = first_row + rows[i];
      const int64_t start = level.offsets.index_at(sequences[i]);
      const int64_t end = level.offsets.index_at(sequences[i] + 1);
      gpu::Packed<uint8_t, kBytes> bytes{};
      if (start >= 0 && start <= row && row < end && row - start < level.length) {
        bytes = gpu::load<uint8_t, kBytes>(conversion.dense.at(sequences[i]) +
                                           (piece - start * row_pieces.value()) * kBytes);
      }
      gpu::store(conversion.values.data + piece * kBytes, bytes);
    }
  }
}

template <int kBytes>
SEAMOPS_DEVICE void pack_tile(const Conversion& conversion, const WideDivisor& row_pieces,
                              int64_t first_piece) {
  constexpr int kBatch = kBatchOf<kBytes>;
  constexpr int kTilePieces = kBatch * kWarp;
  const Level& level = conversion.level[0];
  const auto in_tile = [&](int64_t row) {
    const int64_t piece =
        lesser(greater<int64_t>(row, 0), conversion.out_rows) * row_pieces.value();
    return static_cast<int>(lesser<int64_t>(greater<int64_t>(piece - first_piece, 0), kTilePieces));
  };
  const int count = in_tile(conversion.out_rows);

  gpu::Packed<uint8_t, kBytes> pieces[kBatch] = {};
  const uint32_t first = search(level, row_pieces.divide(first_piece).quotient, kWarp / 2);
  uint32_t window = first;
  for (bool more = level.sequences > 0; more; window += kWarp) {
    const uint32_t sequence = lesser<uint32_t>(window + gpu::lane(), level.sequences - 1);
    const int64_t start = lesser(level.offsets.index_at(sequence), conversion.out_rows);
    const int64_t end = level.offsets.index_at(sequence + 1);
    const int begins = in_tile(start);
    const int ends = start >= 0 ? in_tile(lesser(end, start + level.length)) : 0;
    // Where the tile's first piece would be, if it were this sequence's.
    const char* const origin =
        conversion.dense.at(sequence) +
        (first_piece - greater<int64_t>(start, 0) * row_pieces.value()) * kBytes;
    more = vendor::ballot(in_tile(end) == count ||
                          sequence + 1 == static_cast<uint32_t>(level.sequences)) == 0;
    // Past its first two, each window of 32 sequences has to have averaged so many pieces.
    constexpr int kLeastPieces = 16;
    const int windows = static_cast<int>((window - first) / kWarp) + 1;
    if (more && windows > 2 &&
        __builtin_expect(vendor::ballot(in_tile(end) >= (windows - 2) * kLeastPieces) == 0, 0)) {
      return pack_by_searching<kBytes>(conversion, row_pieces, first_piece, count, first);
    }

    int owners[kBatch];
    find_owners(begins, ends, owners);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const char* const source = gpu::shuffle_address(origin, owners[i] & (kWarp - 1));
      if (owners[i] >= 0)
        pieces[i] = gpu::load<uint8_t, kBytes>(source + (i * kWarp + gpu::lane()) * kBytes);
    }
  }
  char* const out = conversion.values.data + (first_piece + gpu::lane()) * kBytes;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i * kWarp + gpu::lane() < count) gpu::store(out + i * kWarp * kBytes, pieces[i]);
  }
}

template <int kBytes>
__global__ SEAMOPS_LAUNCH_BOUNDS(gpu::kTaskThreads,
                                 8) void pack(const SEAMOPS_GRID_CONSTANT Conversion conversion,
                                              WideDivisor row_pieces, int64_t checks, int64_t tiles,
                                              FaultSink faults) {
  gpu::await_predecessor();
  gpu::with_own_task(checks + tiles, [&](int64_t task) {
    if (task < checks) return gpu::check_indices(conversion, task, faults);
    pack_tile<kBytes>(conversion, row_pieces, (task - checks) * kBatchOf<kBytes> * kWarp);
  });
}

}  // namespace

void launch_pack(const Conversion& conversion, int piece_bytes, const runtime::Stream& stream,
                 FaultSink faults) {
  const int64_t row_pieces = conversion.width * size_of(conversion.values.dtype) / piece_bytes;
  const int64_t checks = ceil_div<int64_t>(conversion.check_count(), gpu::kChecksInTask);
  gpu::with_piece_bytes(piece_bytes, [&]<int kBytes>() {
    const int64_t tiles =
        ceil_div<int64_t>(conversion.out_rows * row_pieces, kBatchOf<kBytes> * kWarp);
    gpu::launch(pack<kBytes>, gpu::grid_for_tasks(checks + tiles, stream, 2), stream, conversion,
                WideDivisor(row_pieces), checks, tiles, faults);
  });
}

}  // namespace seamops::jagged
