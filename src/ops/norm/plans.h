// The norms' plans for the row layer (rows/shape.h). A *sandwich* is an add_rms_norm with an
// x_gamma, which norms x before the sum as well as the sum itself.
#pragma once

#include "rows/shape.h"

namespace seamops::norm {

struct Options {
  float eps = 0;
  float gamma_offset = 0;
  float reciprocal_width = 0;
  float x_scale = 1;
  bool gate_is_silu = false;
};

struct NormPlan : rows::RowPlan {
  Options options;
  rows::Weights gamma;
  FlatRows x;
  FlatRows gate;
  QuantizedRows out;

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(x, gamma, out);
    usual.lacks(gate);
    usual.reduces();
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

struct AddNormPlan : rows::RowPlan {
  Options options;
  rows::Weights gamma;
  rows::Weights x_gamma;
  FlatRows x;
  FlatRows residual;
  FlatRows residual_out;
  QuantizedRows out;

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(x, residual, gamma, residual_out, out);
    usual.lacks(x_gamma);
    usual.reduces();
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

inline QuantizedRows unquantized(const FlatRows& values) {
  QuantizedRows rows;
  rows.values = values;
  return rows;
}

// The two plain norms, with no gate, x_gamma or quantisation. Their kernels are short, which counts
// when they start with cold caches, and need fewer registers.

struct PlainNormPlan : rows::RowPlan {
  static constexpr int kRegisters = 64;
  static constexpr bool kHasMixedKernel = true;

  Options options;
  rows::Weights gamma;
  FlatRows x;
  FlatRows y;

  NormPlan general() const { return {{shape}, options, gamma, x, {}, unquantized(y)}; }

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(x, gamma, y);
    usual.reduces();
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

struct PlainAddNormPlan : rows::RowPlan {
  static constexpr int kRegisters = 64;
  static constexpr bool kHasMixedKernel = true;

  Options options;
  rows::Weights gamma;
  FlatRows x;
  FlatRows residual;
  FlatRows residual_out;
  FlatRows y;

  AddNormPlan general() const {
    return {{shape}, options, gamma, {}, x, residual, residual_out, unquantized(y)};
  }

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(x, residual, gamma, residual_out, y);
    usual.reduces();
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

// The gradient of a norm of `input`, which is x or the returned residual. The first sum down the
// columns is gamma's gradient, and the second x_gamma's.
struct BackwardTensors : rows::RowPlan {
  Options options;
  rows::Weights gamma;
  rows::Weights x_gamma;
  FlatRows grad;
  FlatRows input;
  FlatRows grad_input;
  FlatRows carried;     // the gradient that arrives through the returned residual
  FlatRows other;       // the gate, or the x of a sandwich
  FlatRows grad_other;  // the gate's, or x's
};

// Each has a kernel of its own, since they need different registers.
enum class Variant : uint8_t { plain, gated, sandwich };

template <Variant kVariant>
struct BackwardPlan : BackwardTensors {
  static constexpr int kColumnSums = kVariant == Variant::sandwich ? 2 : 1;
  static constexpr int kStagedLoads = kVariant == Variant::sandwich ? 4 : 3;
  static constexpr int kSlots = 2;
  static constexpr int kRegisters = 128;
  static constexpr bool kHasWideKernel = kVariant == Variant::plain;
  static constexpr bool kHasSmallKernel = false;
  static constexpr bool kHasMixedKernel = kVariant == Variant::plain;
  static constexpr bool kIsBoundByInstructions = kVariant == Variant::plain;

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(grad, input, gamma, grad_input);
    usual.may_take(carried, grad_other);
    usual.reduces();
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

}  // namespace seamops::norm
