// The plans of gated_activation and its backward, for the row layer (rows/shape.h).
#pragma once

#include "rows/shape.h"
#include "seamops/activation.h"

namespace seamops::activation {

// What the forward and the backward both read. Each pair is the gate and then the up.
struct Inputs : rows::RowPlan {
  static constexpr bool kReadsGroups = true;

  int32_t activation = 0;
  float alpha = 1;
  float limit = 0;      // Inf for none
  float up_offset = 0;  // 1 where there is no up, which then reads as 0
  rows::Pair<rows::Weights> bias;
  rows::Pair<FlatRows> x;
};

struct ForwardTensors : Inputs {
  QuantizedRows out;
};

struct ForwardPlan : ForwardTensors {
  static constexpr int kSlots = 2;
  static constexpr int kRegisters = 64;
  static constexpr bool kHasSmallKernel = false;

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

// For a call with an up, and no bias, row_expert, limit or offset. A thread then has the registers
// for twice as many slots.
struct PlainForwardPlan : ForwardTensors {
  static constexpr bool kReadsGroups = false;
  static constexpr bool kSumsAlongRows = false;
  static constexpr int kRegisters = 72;  // so that two rows of 14,336 fit on an SM

  ForwardPlan general() const { return {*this}; }

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(x, out);
    usual.has(activation, SEAMOPS_ACTIVATION_SILU);
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

struct BackwardTensors : Inputs {
  FlatRows grad;
  rows::Pair<FlatRows> grad_x;
};

// The bias's gradient takes most of a thread's registers, so it has a kernel of its own.
template <bool kSumsBias>
struct BackwardPlan : BackwardTensors {
  static constexpr int kColumnSums = kSumsBias ? 2 : 0;
  static constexpr int kSlots = 2;
  static constexpr int kRegisters = kSumsBias ? 128 : 96;
  static constexpr bool kPrefetches = false;
  static constexpr bool kHasSmallKernel = false;

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

}  // namespace seamops::activation
