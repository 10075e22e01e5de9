// Conversion between dense and jagged on a GPU is a gather of rows (gpu/gather.cuh), which also
// applies any fused add or multiply.
#include "gpu/gather.cuh"
#include "ops/jagged/conversion.h"
#include "ops/jagged/search.cuh"

namespace seamops::jagged {
namespace {

template <bool kHasOther>
struct Locator : Conversion {
  int tile_factor() const { return levels > 1 && !to_dense ? 2 : 1; }

  // The innermost sequences that hold these rows of the values.
  SEAMOPS_DEVICE Sequences narrow(int64_t first_row, int64_t last_row) const {
    if (to_dense) return {};
    return sequences_between(innermost(), first_row, last_row);
  }

  SEAMOPS_DEVICE RowAddresses locate(int64_t row, Sequences among) const {
    return Conversion::locate<kHasOther>(row, among);
  }
};

template <class T, int kCount>
struct FusedMover {
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr bool kHasOther = true;
  struct Piece {
    gpu::Packed<T, kCount> value;
    gpu::Packed<T, kCount> other;
  };

  Padding padding;
  bool multiplies;

  SEAMOPS_DEVICE Piece blank() const { return {gpu::load<T, kCount>(padding.bytes), {}}; }

  SEAMOPS_DEVICE void load(const RowAddresses& at, Strides offset, Piece& piece) const {
    if (at.from != nullptr) piece.value = gpu::load<T, kCount>(at.from + offset.from);
    if (at.other != nullptr) piece.other = gpu::load<T, kCount>(at.other + offset.other);
  }

  SEAMOPS_DEVICE void store(const RowAddresses& at, Strides offset, const Piece& piece) const {
    gpu::Floats<kCount> values = gpu::unpack(piece.value);
    const gpu::Floats<kCount> others = gpu::unpack(piece.other);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = multiplies ? values[i] * others[i] : values[i] + others[i];
    gpu::store(at.to + offset.to, at.other != nullptr ? gpu::pack<T>(values) : piece.value);
  }
};

template <class Mover>
void launch(const Conversion& conversion, const Mover& mover, const runtime::Stream& stream,
            FaultSink faults) {
  const int elements = Mover::kBytes / size_of(conversion.values.dtype);
  const int64_t pieces = conversion.width / elements;
  const Strides contiguous{Mover::kBytes, Mover::kBytes, Mover::kHasOther ? Mover::kBytes : 0};
  const Strides piece = pieces == 1 ? contiguous : conversion.element_strides() * elements;
  const GatherLayout layout{piece, piece == contiguous, conversion.row_strides() == piece * pieces};
  if (!Mover::kHasOther && !conversion.to_dense && conversion.levels == 1 && pieces > 0 &&
      layout.pieces_join && layout.rows_join) {
    return launch_pack(conversion, Mover::kBytes, stream, faults);
  }
  gpu::launch_gather(Locator<Mover::kHasOther>{conversion}, mover, conversion.out_rows, pieces,
                     layout, stream, faults);
}

}  // namespace

void launch_conversion(const Conversion& conversion, const runtime::Stream& stream,
                       FaultSink faults) {
  const DType dtype = conversion.values.dtype;
  const int widest = gpu::widest_piece(dtype, conversion.width, conversion.dense, conversion.values,
                                       conversion.other);
  if (!conversion.other) {
    return gpu::with_piece_bytes(widest * size_of(dtype), [&]<int kBytes>() {
      launch(conversion, gpu::CopyMover<kBytes>{conversion.padding}, stream, faults);
    });
  }
  gpu::with_float_piece(dtype, widest, [&]<class T, int kCount>() {
    // Widths that are only even are common enough for a kernel of their own.
    if (kCount == 1 && widest > 1) {
      return launch(conversion, FusedMover<T, 2>{conversion.padding, conversion.multiplies}, stream,
                    faults);
    }
    launch(conversion, FusedMover<T, kCount>{conversion.padding, conversion.multiplies}, stream,
           faults);
  });
}

}  // namespace seamops::jagged
