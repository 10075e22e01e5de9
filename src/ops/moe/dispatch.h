// moe_dispatch and moe_dispatch_fp8. Both go by token, so that each is read once for all its rows,
// and then zero the rows that no token has. That needs the routing's two tables to agree.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/fault.h"
#include "core/scaling.h"
#include "core/view.h"
#include "cpu/isa.h"
#include "seamops/runtime/stream.h"

namespace seamops::moe {

// One of the routing's tables, each of whose entries names one of the other's.
struct Links {
  View<2> table;
  WideDivisor width;
  int64_t count = 0;

  SEAMOPS_INLINE int64_t operator[](int64_t entry) const {
    const auto [row, column] = width.divide(entry);
    return table.index_at(row, column);
  }
};

enum Side : int32_t { kChoices, kRows };

// Each side has these, in this order.
enum LinkRule : int32_t { kLinkPastEnd, kLinkNotReturned, kRulesPerSide };

// Where an entry leads. A faulty one counts as skipped.
struct Link {
  int64_t target = -1;
  Fault fault;
};

struct DispatchPlan {
  int64_t tokens = 0;
  int64_t top_k = 0;
  int64_t width = 0;
  int64_t block = 0;  // 0 for a plain copy
  ByteFormat format = byte_format(DType::e4m3fn);
  Links links[2];  // token_table and source
  View<2> x;
  View<2> out;
  View<2> scales;

  SEAMOPS_INLINE int64_t rows() const { return links[kRows].count; }

  SEAMOPS_INLINE Link follow(Side side, int64_t entry) const {
    const Links& other = links[1 - side];
    const int64_t target = links[side][entry];
    const int32_t rules = int32_t{side} * kRulesPerSide;
    if (target < 0) return {};
    if (target >= other.count) return {-1, {rules + kLinkPastEnd, entry, target, other.count}};
    if (other[target] != entry) return {-1, {rules + kLinkNotReturned, entry, target, entry}};
    return {target, {}};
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

// dispatch_fp8.cu
void launch_dispatch_fp8(const DispatchPlan& plan, const runtime::Stream& stream, FaultSink faults);

// dispatch_fp8_narrow.cu. It wants rows and blocks in aligned pieces of 16 elements.
bool try_launch_narrow_fp8(const DispatchPlan& plan, const runtime::Stream& stream,
                           FaultSink faults);

}  // namespace seamops::moe
