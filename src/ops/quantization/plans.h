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
  static constexpr int kSlots = 0;

  QuantizedRows from;
  FlatRows to;

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

}  // namespace seamops::quantization
