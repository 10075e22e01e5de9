// moe_dispatch and moe_dispatch_fp8. Both go by token, so that each is read once for all its rows,
// and then zero the rows that no token has. That needs the routing's two tables to agree.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/fault.h"
#include "core/scaling.h"
#include "core/view.h"
#include "cpu/isa.h"
#include "runtime/stream.h"

namespace seamops::moe {

enum DispatchFaultRule : int32_t {
  kRowPastEnd,
  kRowNamesAnother,
  kChoicePastEnd,
  kChoiceNamesAnother
};

// The outcome of following one table's entry. A faulty entry counts as skipped.
struct Link {
  int64_t target = -1;
  Fault fault;
};

struct DispatchPlan {
  int64_t tokens = 0;
  int64_t top_k = 0;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t block = 0;  // 0 for a plain copy
  WideDivisor choices_per_token;
  ByteFormat format = byte_format(DType::e4m3fn);
  View<2> x;
  View<2> token_table;
  View<1> source;
  View<2> out;
  View<2> scales;

  SEAMOPS_INLINE Link row_of(int64_t t, int64_t k) const {
    const int64_t choice = t * top_k + k;
    const int64_t row = token_table.index_at(t, k);
    if (row < 0) return {};
    if (row >= rows) return {-1, {kRowPastEnd, choice, row, rows}};
    if (source.index_at(row) != choice) return {-1, {kRowNamesAnother, choice, row, choice}};
    return {row, {}};
  }

  SEAMOPS_INLINE Link choice_of(int64_t row) const {
    const int64_t choice = source.index_at(row);
    if (choice < 0) return {};
    if (choice >= tokens * top_k) return {-1, {kChoicePastEnd, row, choice, tokens * top_k}};
    const auto [t, k] = choices_per_token.divide(choice);
    if (token_table.index_at(t, k) != row) return {-1, {kChoiceNamesAnother, row, choice, row}};
    return {choice, {}};
  }
};

// A block's scale, as it is stored and as it is applied.
struct BlockScale {
  uint32_t stored;
  float reciprocal;

  SEAMOPS_INLINE BlockScale(float amax, const DispatchPlan& plan) {
    if (plan.scales.dtype == DType::float32) {
      const float scale = amax_scale(amax, plan.format);
      stored = bit_cast<uint32_t>(scale);
      reciprocal = 1 / scale;
    } else {
      stored = mx_exponent(amax, plan.format);
      reciprocal = mx_reciprocal(stored);
    }
  }

  SEAMOPS_INLINE void store(char* address, DType dtype) const {
    if (dtype == DType::float32) {
      element_at<uint32_t>(address) = stored;
    } else {
      element_at<uint8_t>(address) = stored;
    }
  }
};

// dispatch_cpu.cpp
template <cpu::Isa isa>
void dispatch_on_cpu(const DispatchPlan& plan);

// dispatch.cu
void launch_dispatch(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults);

}  // namespace seamops::moe
