// The plans of causal_conv. Tap k of a token is the input k * dilation tokens before it.
#pragma once

#include <cstdint>

#include "cpu/isa.h"
#include "ops/engram/sequences.h"
#include "rows/shape.h"
#include "seamops/runtime/stream.h"

namespace seamops::engram {

inline constexpr int kMostTaps = 32;

// The channels of a GPU thread in the fast kernels, and the threads that a multiprocessor holds.
inline constexpr int kConvVector = 4;
inline constexpr int kConvThreadsOnEachSm = 512;

enum ConvRule : int32_t { kSlotPastState = kOffsetRules, kSlotRepeated };

// The sequences of x, and what came before each.
struct ConvSequences {
  Sequences sequences;
  int64_t channels = 0;
  int64_t slot_count = 0;
  int64_t state_rows = 0;
  FlatRows x;
  TokenMask mask;
  View<3> state;
  View<1> slots;

  // Negative for a sequence that has no state.
  SEAMOPS_INLINE int64_t slot_of(int64_t sequence) const {
    const int64_t slot = slots ? slots.index_at(sequence) : sequence;
    return slot < slot_count ? slot : -1;
  }

  // How many of the `most` tokens before `end` come after the last skipped one.
  SEAMOPS_INLINE int64_t kept_before(int64_t end, int64_t most) const {
    int64_t kept = most;
    for (int64_t back = mask ? most : 0; back > 0; --back)
      kept = mask.keeps(end - back) ? kept : back - 1;
    return kept;
  }

  SEAMOPS_INLINE int64_t check_count() const {
    return greater<int64_t>(sequences.check_count(), slots ? sequences.count : 0);
  }

  SEAMOPS_INLINE Fault find_fault(int64_t i) const {
    if (const Fault fault = sequences.find_fault(i)) return fault;
    const int64_t slot = slots && i < sequences.count ? slots.index_at(i) : -1;
    return slot >= slot_count ? Fault{kSlotPastState, i, slot, slot_count} : Fault{};
  }
};

// Where a token's taps are.
struct Past {
  int32_t in_x = 0;  // the first so many are rows of x; none for a token that is skipped
  // The others count back from here, where the token would lie in its state. If null, they are 0.
  char* in_state = nullptr;
};

struct ConvInputs : ConvSequences {
  int32_t taps = 0;
  bool has_silu = false;
  WideDivisor dilation;
  View<2> weight;

  SEAMOPS_INLINE Past past_of(int64_t t) const {
    if (t >= sequences.tokens) return {};
    const auto [sequence, index] = sequences.place_of(t);
    if (sequence < 0 || !mask.keeps(t)) return {};
    const int64_t reach = (taps - 1) * dilation.value();
    const int64_t seen = kept_before(t, lesser(index, reach));
    const int64_t slot = seen == index && seen < reach ? slot_of(sequence) : -1;
    return {static_cast<int32_t>(dilation.divide(seen).quotient) + 1,
            slot < 0 ? nullptr : state.at(slot, state_rows + index)};
  }

  // A tap that is no row of x. It is absent where it is 0.
  SEAMOPS_INLINE View<1> tap_before(const Past& past, int k) const {
    if (past.in_state == nullptr) return {};
    return {past.in_state - k * dilation.value() * state.stride[1],
            {state.element_stride()},
            state.dtype};
  }

  SEAMOPS_INLINE View<1> tap_of(int64_t t, const Past& past, int k) const {
    return k < past.in_x ? x[t - k * dilation.value()] : tap_before(past, k);
  }

  // The address of `tap_of`, or null. It is faster, with the limits of FlatRows::start_of.
  SEAMOPS_INLINE char* start_of_tap(int64_t t, const Past& past, int k) const {
    if (k >= past.in_x) return tap_before(past, k).data;
    return x.start_of(static_cast<uint32_t>(t - k * dilation.value()));
  }

  SEAMOPS_INLINE View<1> weight_of(int k) const {
    return {weight.at(taps - 1 - k), {weight.element_stride()}, weight.dtype};
  }
};

// A *walk* takes every `dilation`-th token, so that one token's taps are the next one's too. Walks
// ignore where sequences end, and so have equal work however uneven those are.
class Walks {
 public:
  struct Walk {
    int64_t first;
    int64_t steps;
  };

  Walks() = default;
  Walks(const ConvInputs& inputs, int64_t steps)
      : tokens_(inputs.sequences.tokens),
        steps_(greater<int64_t>(steps, 1)),
        dilation_(inputs.dilation),
        phases_(lesser(dilation_.value(), tokens_)) {}

  // At least one, which with no tokens is empty.
  SEAMOPS_INLINE int64_t count() const {
    return phases_.value() * greater<int64_t>(ceil_div(tokens_, steps_ * dilation_.value()), 1);
  }

  SEAMOPS_INLINE Walk operator[](int64_t number) const {
    const auto [tile, phase] = phases_.divide(number);
    const int64_t first = tile * steps_ * dilation_.value() + phase;
    if (first >= tokens_) return {first, 0};
    return {first, lesser(dilation_.divide(tokens_ - 1 - first).quotient + 1, steps_)};
  }

 private:
  int64_t tokens_ = 0;
  int64_t steps_ = 1;
  WideDivisor dilation_;
  WideDivisor phases_;
};

struct ConvPlan : ConvInputs {
  FlatRows residual;
  FlatRows out;
};

struct ConvBackwardPlan : ConvInputs {
  FlatRows grad;
  FlatRows grad_x;
  Walks walks;
  // The weight's gradient is a sum down columns, with a group for each tap and a part for each
  // walk.
  rows::RowShape sums;

  SEAMOPS_INLINE float* partial_sums(void* workspace, int64_t walk, int k) const {
    return static_cast<float*>(workspace) + sums.partial_sums_offset(0, (walk + 1) * taps - 1 - k);
  }
};

struct ConvStatePlan : ConvSequences {
  // What moves one sequence's state on.
  struct Move {
    int64_t slot;  // negative if nothing changes
    int64_t first;
    int64_t length;
    int64_t zeros;  // the rows up to a skipped token
  };

  SEAMOPS_INLINE Move move_of(int64_t sequence) const {
    const auto [first, length] = sequences.tokens_of(sequence);
    const int64_t taken = lesser(length, state_rows);
    const int64_t kept = kept_before(first + length, taken);
    return {length > 0 ? slot_of(sequence) : -1, first, length,
            kept < taken ? state_rows - kept : 0};
  }

  // Of a row of the new state: a later row of the old one, or a token. Absent for zeros.
  SEAMOPS_INLINE View<1> source_of(const Move& move, int64_t row) const {
    const int64_t later = row + move.length;
    if (row < move.zeros) return {};
    if (later >= state_rows) return x[move.first + later - state_rows];
    return {state.at(move.slot, later), {state.element_stride()}, state.dtype};
  }
};

// conv_cpu.cpp
template <cpu::Isa isa>
void convolve_on_cpu(const ConvPlan& plan);
template <cpu::Isa isa>
void convolve_backward_on_cpu(const ConvBackwardPlan& plan, void* workspace);
template <cpu::Isa isa>
void move_state_on_cpu(const ConvStatePlan& plan);

// conv.cu
void launch_conv(const ConvPlan& plan, const runtime::Stream& stream, FaultSink faults);
void launch_conv_backward(const ConvBackwardPlan& plan, void* workspace,
                          const runtime::Stream& stream, FaultSink faults);
void launch_move_state(const ConvStatePlan& plan, const runtime::Stream& stream, FaultSink faults);

}  // namespace seamops::engram
