// Conversion on a CPU. A thread takes a range of the output's rows, and goes through it by runs: a
// sequence's rows, or its padding. Where the strides allow, a whole run is one long row.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/jagged/conversion.h"

namespace seamops::jagged {
namespace {

using namespace cpu;

void fuse_row(const Conversion& conversion, Row from, Row to, Row other, int64_t count) {
  constexpr int64_t kTile = 1024;
  alignas(64) float values[kTile];
  alignas(64) float others[kTile];
  Padding padding = conversion.padding;
  const float padding_value = load_float(padding.bytes, to.dtype);
  for (int64_t first = 0; first < count; first += kTile) {
    const int64_t size = lesser(count - first, kTile);
    if (from.data != nullptr) {
      load_row(from.from(first), size, values);
    } else {
      for (int64_t i = 0; i < size; ++i) values[i] = padding_value;
    }
    load_row(other.from(first), size, others);
    if (conversion.multiplies) {
      for (int64_t i = 0; i < size; ++i) values[i] *= others[i];
    } else {
      for (int64_t i = 0; i < size; ++i) values[i] += others[i];
    }
    store_row(values, size, to.from(first));
  }
}

void move_row(const Conversion& conversion, const RowAddresses& at, const Strides& strides,
              int64_t count) {
  const DType dtype = conversion.values.dtype;
  const Row from{at.from, strides.from, dtype};
  const Row to{at.to, strides.to, dtype};
  if (at.other != nullptr) {
    fuse_row(conversion, from, to, {at.other, strides.other, dtype}, count);
  } else if (at.from != nullptr) {
    copy_row(from, count, to);
  } else {
    fill_row(conversion.padding.bytes, count, to);
  }
}

}  // namespace

template <>
void convert_on_cpu<kIsa>(const Conversion& conversion) {
  const int64_t width = conversion.width;
  if (width == 0) return;
  const Strides rows = conversion.row_strides();
  const Strides elements = conversion.element_strides();
  const bool joined = width == 1 || rows == elements * width;

  const auto convert = [&](int64_t row, int64_t end) {
    while (row < end) {
      RowAddresses at = conversion.locate(row, {0, conversion.innermost().sequences});
      const int64_t run = lesser(at.run, end - row);
      row += run;
      if (joined) {
        move_row(conversion, at, width == 1 ? rows : elements, run * width);
      } else {
        for (int64_t i = 0; i < run; ++i, at.advance(rows))
          move_row(conversion, at, elements, width);
      }
    }
  };
  parallel_for(conversion.out_rows, 2 * width * size_of(conversion.values.dtype), convert);
}

}  // namespace seamops::jagged
