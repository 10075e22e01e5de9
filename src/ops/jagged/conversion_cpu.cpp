// Conversion on a CPU. A thread takes a range of the output's rows, and goes through it by runs: a
// sequence's rows, or its padding. Where the strides allow, a whole run is one long row.
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "ops/jagged/conversion.h"

namespace seamops::jagged {
namespace {

using namespace cpu;

struct Strides {
  int64_t from;
  int64_t to;
  int64_t other;
};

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
  const auto row_stride = [&](const Rows& rows, bool dense) {
    return rows.stride[dense ? conversion.levels : 0];
  };
  const Strides rows{row_stride(conversion.from(), !conversion.to_dense),
                     row_stride(conversion.to(), conversion.to_dense),
                     row_stride(conversion.other, conversion.other_is_dense)};
  const Strides elements{conversion.from().element_stride(), conversion.to().element_stride(),
                         conversion.other.element_stride()};
  const bool joined =
      width == 1 || (rows.from == width * elements.from && rows.to == width * elements.to &&
                     rows.other == width * elements.other);

  parallel_for(conversion.out_rows, 2 * width * size_of(conversion.values.dtype),
               [&](int64_t row, int64_t end) {
                 while (row < end) {
                   RowAddresses at = conversion.locate(row);
                   const int64_t run = lesser(at.run, end - row);
                   row += run;
                   if (joined) {
                     move_row(conversion, at, width == 1 ? rows : elements, run * width);
                     continue;
                   }
                   for (int64_t i = 0; i < run; ++i, at.to += rows.to) {
                     move_row(conversion, at, elements, width);
                     if (at.from != nullptr) at.from += rows.from;
                     if (at.other != nullptr) at.other += rows.other;
                   }
                 }
               });
}

}  // namespace seamops::jagged
