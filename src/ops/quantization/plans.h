// The plans of quantize and dequantize, for the row layer (rows/shape.h).
#pragma once

#include "rows/shape.h"

namespace seamops::quantization {

struct QuantizePlan : rows::RowPlan {
  static constexpr bool kSumsAlongRows = false;

  FlatRows x;
  QuantizedRows out;

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(x, out);
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

struct DequantizePlan : rows::RowPlan {
  static constexpr int kRegisters = 64;
  static constexpr bool kHasSmallKernel = false;
  static constexpr bool kIsBoundByInstructions = true;

  QuantizedRows from;
  FlatRows to;

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(to);
    usual.has_fp8(from);
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

}  // namespace seamops::quantization
