// The plans of engram_gate. A row is one branch of one token.
#pragma once

#include "ops/engram/sequences.h"
#include "rows/shape.h"

namespace seamops::engram {

struct GateInputs : rows::RowPlan {
  static constexpr bool kIsBoundByInstructions = true;

  float eps = 0;
  float min_score = 0;
  float gamma_offset = 0;
  float reciprocal_width = 0;
  float score_scale = 0;  // 1 / sqrt(H)
  bool adds_hidden = false;
  rows::Weights query_gamma;
  rows::Weights key_gamma;
  FlatRows hidden;
  FlatRows key;
  FlatRows value;  // repeated for each branch
  TokenMask mask;

  template <class Usual>
  SEAMOPS_INLINE void describe_inputs(Usual& usual) {
    usual.takes(query_gamma, key_gamma, hidden, key);
    usual.repeats(value);
    usual.has_one_axis(mask.values);
    usual.has_groups();
    usual.reduces();
  }
};

struct GatePlan : GateInputs {
  static constexpr int kSlots = 2;
  static constexpr int kRegisters = 72;  // so that two rows of 7,168 fit on an SM
  static constexpr bool kPrefetches = false;

  FlatRows out;

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    describe_inputs(usual);
    usual.takes(out);
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

// The sum down the columns is the gradient of the gammas' product.
struct GateBackwardPlan : GateInputs {
  static constexpr int kColumnSums = 1;
  static constexpr int kStagedLoads = 4;
  static constexpr int kSlots = 2;
  static constexpr int kRegisters = 128;
  static constexpr bool kHasSmallKernel = false;

  FlatRows grad;
  FlatRows grad_hidden;
  FlatRows grad_key;
  FlatRows grad_value;     // only with one branch
  float* gates = nullptr;  // with more: each row's, for the next plan

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    describe_inputs(usual);
    usual.takes(grad);
    usual.may_take(grad_hidden, grad_key, grad_value);
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

// The value's gradient is a sum over the branches, so here a row is a token.
struct ValueGradientPlan : rows::RowPlan {
  static constexpr int kSlots = 2;
  static constexpr int kRegisters = 64;
  static constexpr bool kHasSmallKernel = false;
  static constexpr bool kIsBoundByInstructions = true;

  int64_t branches = 0;
  const float* gates = nullptr;
  FlatRows grad;  // with a row for each branch
  FlatRows grad_value;
  TokenMask mask;

  template <class Usual>
  SEAMOPS_INLINE void describe(Usual& usual) {
    usual.takes(grad, grad_value);
    usual.has_one_axis(mask.values);
    usual.has(branches, 4);  // as in the released models
  }

  template <class Row>
  SEAMOPS_FORMULA void operator()(Row& row) const;
};

}  // namespace seamops::engram
