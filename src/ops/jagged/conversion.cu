// Conversion on a GPU is a gather of rows, with the fused op in its mover.
#include "gpu/gather.cuh"
#include "ops/jagged/conversion.h"

namespace seamops::jagged {
namespace {

template <class T, int kCount>
struct FusedMover {
  struct Piece {
    gpu::Packed<T, kCount> value;
    gpu::Packed<T, kCount> other;
  };
  static constexpr int kInFlight = sizeof(Piece) == 32 ? 4 : 8;
  static constexpr bool kHasOther = true;

  Padding padding;
  bool multiplies;

  SEAMOPS_DEVICE Piece load(const RowAddresses& row, int piece,
                            const gpu::PieceSteps& steps) const {
    Piece loaded{gpu::load<T, kCount>(padding.bytes), {}};
    if (row.from != nullptr)
      loaded.value = gpu::load_once<T, kCount>(row.from + piece * steps.from);
    if (row.other != nullptr)
      loaded.other = gpu::load_once<T, kCount>(row.other + piece * steps.other);
    return loaded;
  }

  SEAMOPS_DEVICE void store(const RowAddresses& row, int piece, const gpu::PieceSteps& steps,
                            const Piece& loaded) const {
    gpu::Floats<kCount> values = gpu::unpack(loaded.value);
    const gpu::Floats<kCount> others = gpu::unpack(loaded.other);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = multiplies ? values[i] * others[i] : values[i] + others[i];
    gpu::store(row.to + piece * steps.to,
               row.other != nullptr ? gpu::pack<T>(values) : loaded.value);
  }
};

}  // namespace

void launch_conversion(const Conversion& conversion, const runtime::Stream& stream,
                       FaultSink faults) {
  const DType dtype = conversion.values.dtype;
  const int widest = gpu::widest_piece(dtype, conversion.width, conversion.dense, conversion.values,
                                       conversion.other);
  const auto launch = [&](const auto& mover, int elements) {
    const gpu::PieceSteps steps{elements * conversion.from().element_stride(),
                                elements * conversion.to().element_stride(),
                                elements * conversion.other.element_stride()};
    gpu::launch_gather(conversion, mover, conversion.out_rows, conversion.width / elements, steps,
                       stream, faults);
  };
  if (!conversion.other) {
    return gpu::with_piece_bytes(widest * size_of(dtype), [&]<int kBytes>() {
      launch(gpu::CopyMover<kBytes>{conversion.padding}, widest);
    });
  }
  gpu::with_float_piece(dtype, widest, [&]<class T, int kCount>() {
    // Widths that are only even are common enough for a kernel of their own.
    if (kCount == 1 && widest > 1)
      return launch(FusedMover<T, 2>{conversion.padding, conversion.multiplies}, 2);
    launch(FusedMover<T, kCount>{conversion.padding, conversion.multiplies}, kCount);
  });
}

}  // namespace seamops::jagged
