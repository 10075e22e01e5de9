// The output's pieces are numbered across its rows, and a warp takes a few hundred in a row. Each
// lane asks for the ids of all its pieces, then for the pieces, and then stores them.
#include "gpu/fault.cuh"
#include "gpu/pieces.cuh"
#include "gpu/quantise.cuh"
#include "gpu/tasks.cuh"
#include "ops/engram/fetch.h"

namespace seamops::engram {
namespace {

using gpu::kWarp;
using gpu::Packed;

template <int kBytes>
struct Copier {
  using Piece = Packed<uint8_t, kBytes>;

  static SEAMOPS_DEVICE Piece load(const FetchPlan& plan, int64_t id, int64_t column) {
    return gpu::load<uint8_t, kBytes>(plan.source_of(id).row +
                                      column * plan.table.element_stride());
  }

  static SEAMOPS_DEVICE void store(const FetchPlan& /*plan*/, char* out, const Piece& piece) {
    gpu::store(out, piece);
  }
};

// From kCount elements of T, where uint8_t stands for any fp8 type.
template <class T, int kCount>
struct Converter {
  static constexpr bool kIsFp8 = std::is_same_v<T, uint8_t>;
  struct Piece {
    Packed<T, kCount> elements;
    uint32_t scale;
  };

  static SEAMOPS_DEVICE Piece load(const FetchPlan& plan, int64_t id, int64_t column) {
    const FetchPlan::Source source = plan.source_of(id);
    return {gpu::load<T, kCount>(source.row + column * plan.table.element_stride()),
            kIsFp8 ? plan.scale_bits(source, column) : 0};
  }

  static SEAMOPS_DEVICE void store(const FetchPlan& plan, char* out, const Piece& piece) {
    gpu::Floats<kCount> values;
    if constexpr (kIsFp8) {
      values = gpu::decode(piece.elements, plan.table.dtype, plan.format);
      values *= plan.scale_from(piece.scale);
    } else {
      values = gpu::unpack(piece.elements);
    }
    gpu::store_as(out, plan.out.dtype, values);
  }
};

struct Cut {
  WideDivisor row_pieces;
  int piece_elements;
  int64_t pieces;
};

template <class Mover, int kUnroll>
SEAMOPS_DEVICE void fetch_task(const FetchPlan& plan, const Cut& cut, int64_t task,
                               const FaultSink& faults) {
  const int64_t first = task * kUnroll * kWarp + gpu::lane();
  const auto place_of = [&](int i) {
    return cut.row_pieces.divide(lesser(first + i * kWarp, cut.pieces - 1));
  };
  FetchedIndex ids[kUnroll];
  typename Mover::Piece pieces[kUnroll] = {};
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) ids[i] = plan.ids.values[place_of(i).quotient].fetch_index();
  bool has_fault = false;
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const int64_t id = ids[i].value();
    has_fault |= id >= plan.ids.rows;
    if (plan.ids.is_row(id) && plan.width > 0)
      pieces[i] = Mover::load(plan, id, place_of(i).remainder * cut.piece_elements);
  }
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const auto [row, piece] = place_of(i);
    if (first + i * kWarp < cut.pieces && plan.width > 0)
      Mover::store(plan, plan.out[row].at(piece * cut.piece_elements), pieces[i]);
  }
#pragma unroll 1
  for (int i = 0; has_fault && i < kUnroll; ++i) {
    const int64_t row = place_of(i).quotient;
    if (const Fault fault = plan.ids.fault_of(row, plan.ids[row])) gpu::record(faults, fault);
  }
}

template <class Mover, int kUnroll>
__global__ __launch_bounds__(gpu::kTaskThreads) void fetch_rows(
    const SEAMOPS_GRID_CONSTANT FetchPlan plan, const SEAMOPS_GRID_CONSTANT Cut cut, int64_t tasks,
    int64_t warps, FaultSink faults) {
  gpu::await_predecessor();
  gpu::with_own_task(warps, [&](int64_t task) {
#pragma unroll 1
    for (; task < tasks; task += warps) fetch_task<Mover, kUnroll>(plan, cut, task, faults);
  });
}

template <class Mover>
void launch(const FetchPlan& plan, int piece_elements, const runtime::Stream& stream,
            FaultSink faults) {
#ifndef TUNE_UNROLL
#define TUNE_UNROLL 4
#endif
  constexpr int kUnroll = TUNE_UNROLL;
  // A few warps fill the link to the host, and leave the SMs to whatever runs beside the fetch.
  const int64_t kWarpsForHost = gpu::tune("HOSTWARPS", 256);
  const WideDivisor row_pieces(plan.width /
                               piece_elements);  // an empty row has one, for its id's sake
  const Cut cut{row_pieces, piece_elements, plan.ids.count * row_pieces.value()};
  const bool is_small =
      cut.pieces < int64_t{64} * kWarp * runtime::device(stream.device).multiprocessors &&
      !plan.table_is_on_host;
  const int64_t tasks = ceil_div<int64_t>(cut.pieces, (is_small ? 1 : kUnroll) * kWarp);
  const int64_t warps = plan.table_is_on_host ? lesser(tasks, kWarpsForHost) : tasks;
  const gpu::Grid grid =
      plan.table_is_on_host
          ? gpu::Grid{ceil_div<int64_t>(warps, gpu::kTaskWarps), gpu::kTaskThreads}
          : gpu::grid_for_tasks(warps, stream);
  gpu::launch(is_small ? fetch_rows<Mover, 1> : fetch_rows<Mover, kUnroll>, grid, stream, plan, cut,
              tasks, warps, faults);
}

template <class T>
void launch_conversion(const FetchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  const bool in_chunks = gpu::divide_into(gpu::kChunk, plan.width, plan.table, plan.out) &&
                         (!plan.scales || plan.block.value() % gpu::kChunk == 0);
  if (in_chunks) return launch<Converter<T, gpu::kChunk>>(plan, gpu::kChunk, stream, faults);
  launch<Converter<T, 1>>(plan, 1, stream, faults);
}

}  // namespace

void launch_fetch(const FetchPlan& plan, const runtime::Stream& stream, FaultSink faults) {
  if (plan.scales) return launch_conversion<uint8_t>(plan, stream, faults);
  if (!plan.is_copy()) {
    return with_activation_type(plan.table.dtype,
                                [&]<class T>(T) { launch_conversion<T>(plan, stream, faults); });
  }
  const int elements = gpu::widest_piece(plan.table.dtype, plan.width, plan.table, plan.out);
  gpu::with_piece_bytes(elements * size_of(plan.table.dtype), [&]<int kBytes>() {
    launch<Copier<kBytes>>(plan, elements, stream, faults);
  });
}

}  // namespace seamops::engram
