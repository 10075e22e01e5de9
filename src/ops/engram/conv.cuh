// What causal_conv's forward and backward kernels share. A warp takes a walk over some channels.
//
// A *walker* is one thread's part of that. Its `walk` calls body(step, in_x, values) with each
// token's taps in place, and writes what the body returns.
#pragma once

#include "gpu/pieces.cuh"
#include "gpu/tasks.cuh"
#include "ops/engram/conv.h"
#include "rows/gpu/arithmetic.cuh"
// After the arithmetic that it uses.
#include "rows/functions.h"

namespace seamops::engram {

using gpu::kWarp;

inline constexpr int kHeldTaps = 4;    // the most that stay in registers
inline constexpr int kStepsAhead = 4;  // whose loads a thread has in flight

// The body is given the values of `input`. Its results go to `output`, `lag` steps back.
struct Course {
  int64_t first;
  int64_t steps;
  const FlatRows& input;
  const FlatRows& output;
  int lag;
};

template <int kCount>
SEAMOPS_DEVICE gpu::Floats<kCount> multiply_add(const gpu::Floats<kCount>& a,
                                                const gpu::Floats<kCount>& b,
                                                const gpu::Floats<kCount>& c) {
  return rows::each([](float x, float y, float z) { return fmaf(x, y, z); }, a, b, c);
}

// A thread's channels, with their weights and taps. A lane past the last channel has zeros.
template <int kChannels, int kMost>
class Taps {
 public:
  static constexpr int kCount = kChannels;
  using Values = gpu::Floats<kCount>;
  using ForEachTap = Values[kMost];

  SEAMOPS_DEVICE Taps(const ConvInputs& plan, int64_t span)
      : plan_(plan), column_((span * kWarp + gpu::lane()) * kCount) {
    if (!has_columns()) return;
    with_float_type(plan.weight.dtype, [&]<class T>(T) {
      for_each_tap([&](int k) {
        char* at = plan.weight_of(k).at(column_);
#pragma unroll
        for (int i = 0; i < kCount; ++i, at += plan.weight.element_stride())
          weights_[k][i] = gpu::widen(element_at<T>(at));
      });
    });
  }

  SEAMOPS_DEVICE bool has_columns() const { return column_ < plan_.channels; }
  SEAMOPS_DEVICE int64_t column() const { return column_; }
  SEAMOPS_DEVICE const Values& tap(int k) const { return taps_[k]; }
  SEAMOPS_DEVICE const Values& weight(int k) const { return weights_[k]; }

  template <class Body>
  SEAMOPS_DEVICE void for_each_tap(Body body) const {
#pragma unroll kUnrolled
    for (int k = 0; k < bound(); ++k) {
      if (k < plan_.taps) body(k);
    }
  }

  // What was of tap k becomes of tap k + 1.
  SEAMOPS_DEVICE void shift(ForEachTap& values, const Values& newest) const {
#pragma unroll kUnrolled
    for (int k = bound() - 1; k > 0; --k) values[k] = values[k - 1];
    values[0] = newest;
  }

  SEAMOPS_DEVICE Values sum() const {
    Values total{};
    for_each_tap([&](int k) { total = multiply_add(weights_[k], taps_[k], total); });
    return total;
  }

 protected:
  const ConvInputs& plan_;
  int64_t column_;
  ForEachTap weights_ = {};
  ForEachTap taps_ = {};

 private:
  // With a constant bound the loops unroll, and the arrays are registers and not local memory.
  static constexpr int kUnrolled = kMost == kHeldTaps ? kMost : 1;
  SEAMOPS_DEVICE int bound() const { return kMost == kHeldTaps ? kMost : plan_.taps; }
};

// For aligned rows of the type T. It keeps the taps, and so reads each row of x once.
template <class T>
class HeldWalker : public Taps<kConvVector, kHeldTaps> {
  // The rows of one step, or null for those that it lacks. Each lane works out one of a round of
  // steps, so the loop over them has no index arithmetic.
  struct alignas(16) Step {
    char* input;
    char* taps[kHeldTaps];
    char* output;
    int32_t in_x;
  };

 public:
  static constexpr size_t kSharedBytesOfThread = sizeof(Step);

  using Taps::Taps;

  template <class Body>
  SEAMOPS_DEVICE void walk(const Course& course, Body body) {
    Step* const round = reinterpret_cast<Step*>(gpu::shared_memory()) + threadIdx.x - gpu::lane();
#pragma unroll 1
    for (int64_t done = 0; done < course.steps; done += kWarp) {
      const auto count = static_cast<int>(lesser<int64_t>(course.steps - done, kWarp));
      vendor::sync_wave();
      if (gpu::lane() < count) round[gpu::lane()] = step_of(course, done + gpu::lane());
      vendor::sync_wave();
      if (has_columns())
        take(round, count, [&](int i, auto... rest) { return body(done + i, rest...); });
    }
  }

 private:
  using Fetched = gpu::Packed<T, kCount>;

  SEAMOPS_DEVICE Step step_of(const Course& course, int64_t number) const {
    const int64_t dilation = plan_.dilation.value();
    const int64_t t = course.first + number * dilation;
    const auto start = [](const FlatRows& tensor, int64_t row) {
      return tensor.start_of(static_cast<uint32_t>(row));
    };
    const Past past = plan_.past_of(t);
    Step step{};
    step.in_x = past.in_x;
    if (course.input && t < plan_.sequences.tokens) step.input = start(course.input, t);
    if (course.output && number >= course.lag)
      step.output = start(course.output, t - course.lag * dilation);
    for_each_tap([&](int k) { step.taps[k] = plan_.start_of_tap(t, past, k); });
    return step;
  }

  SEAMOPS_DEVICE Fetched fetch(const char* row) const {
    return row != nullptr ? gpu::load<T, kCount>(row + column_ * sizeof(T)) : Fetched{};
  }

  template <class Body>
  SEAMOPS_DEVICE void take(const Step* round, int count, Body body) {
    Fetched newest[kStepsAhead] = {};
    Fetched inputs[kStepsAhead] = {};
    const auto ask = [&](int slot, int i) {
      if (i >= count) return;
      newest[slot] = fetch(round[i].taps[0]);
      inputs[slot] = fetch(round[i].input);
    };
#pragma unroll
    for (int slot = 0; slot < kStepsAhead; ++slot) ask(slot, slot);
#pragma unroll 1
    for (int first = 0; first < count; first += kStepsAhead) {
#pragma unroll
      for (int slot = 0; slot < kStepsAhead; ++slot) {
        const int i = first + slot;
        if (i >= count) return;
        const Step& step = round[i];
        shift(taps_, Values{});
        // At a round's start, and where the step before was in another sequence.
        if (__builtin_expect(i == 0 || step.in_x < plan_.taps, 0)) reload(step);
        taps_[0] = gpu::unpack(newest[slot]);
        const Values values = gpu::unpack(inputs[slot]);
        ask(slot, i + kStepsAhead);
        const Values result = body(i, step.in_x, values);
        if (step.output != nullptr)
          gpu::store(step.output + column_ * sizeof(T), gpu::pack<T>(result));
      }
    }
  }

  SEAMOPS_DEVICE void reload(const Step& step) {
    Fetched earlier[kHeldTaps];
#pragma unroll
    for (int k = 1; k < kHeldTaps; ++k) earlier[k] = fetch(step.taps[k]);
#pragma unroll
    for (int k = 1; k < kHeldTaps; ++k) taps_[k] = gpu::unpack(earlier[k]);
  }
};

// For aligned rows of a 16-bit type, and walks of one step. All of that step's loads go out
// together.
template <class T>
class DirectWalker : public Taps<gpu::kVector, kHeldTaps> {
 public:
  static constexpr size_t kSharedBytesOfThread = 0;

  using Taps::Taps;

  template <class Body>
  SEAMOPS_DEVICE void walk(const Course& course, Body body) {
    if (course.steps == 0 || !has_columns()) return;
    const auto t = static_cast<uint32_t>(course.first);
    const int64_t offset = column_ * sizeof(T);
    const auto fetch = [&](const char* row) {
      return row != nullptr ? gpu::load<T, kCount>(row + offset) : gpu::Packed<T, kCount>{};
    };
    const auto input = fetch(course.input ? course.input.start_of(t) : nullptr);
    const Past past = plan_.past_of(t);
    gpu::Packed<T, kCount> taps[kHeldTaps] = {};
    for_each_tap([&](int k) { taps[k] = fetch(plan_.start_of_tap(t, past, k)); });
    for_each_tap([&](int k) { taps_[k] = gpu::unpack(taps[k]); });
    gpu::store(course.output.start_of(t) + offset,
               gpu::pack<T>(body(0, past.in_x, gpu::unpack(input))));
  }
};

// For any dtypes, strides and number of taps. It reads every tap, mostly from the caches.
class AnyWalker : public Taps<1, kMostTaps> {
 public:
  static constexpr size_t kSharedBytesOfThread = 0;

  using Taps::Taps;

  template <class Body>
  SEAMOPS_DEVICE void walk(const Course& course, Body body) {
    const int64_t dilation = plan_.dilation.value();
    const auto read = [&](const View<1>& row) { return Values{{row ? row.float_at(column_) : 0}}; };
#pragma unroll 1
    for (int64_t step = 0; step < course.steps && has_columns(); ++step) {
      const int64_t t = course.first + step * dilation;
      const Past past = plan_.past_of(t);
      for_each_tap([&](int k) { taps_[k] = read(plan_.tap_of(t, past, k)); });
      const bool has_input = course.input && t < plan_.sequences.tokens;
      const Values result = body(step, past.in_x, has_input ? read(course.input[t]) : Values{});
      if (course.output && step >= course.lag) {
        gpu::store_as(course.output[t - course.lag * dilation].at(column_), course.output.dtype,
                      result);
      }
    }
  }
};

// Whether x and the two other tensors of rows suit a walker that moves `count` channels at once.
inline bool moves_in_vectors(const ConvInputs& plan, const FlatRows& input, const FlatRows& output,
                             int count) {
  const auto is_like_x = [&](const auto& view) { return !view || view.dtype == plan.x.dtype; };
  return plan.taps <= kHeldTaps && plan.sequences.tokens < Divisor::kLimit && is_like_x(input) &&
         is_like_x(output) && is_like_x(plan.state) &&
         gpu::divide_into(count, plan.channels, plan.x, input, output, plan.state);
}

// Calls body.operator()<Walker>() with the fastest that suits them, for walks of any length.
template <class Body>
void with_walker(const ConvInputs& plan, const FlatRows& input, const FlatRows& output, Body body) {
  if (!moves_in_vectors(plan, input, output, kConvVector))
    return body.template operator()<AnyWalker>();
  with_activation_type(plan.x.dtype,
                       [&]<class T>(T) { body.template operator()<HeldWalker<T>>(); });
}

}  // namespace seamops::engram
