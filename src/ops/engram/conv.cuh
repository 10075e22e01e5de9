// What causal_conv's forward and backward kernels share. A warp takes a walk over some channels;
// conv.h says what walks and taps are.
//
// A *walker* is one thread's part of that. For each token its `walk` loads the taps, calls
// body(step, in_x, values), and writes what the body returns. `in_x` is as in Past.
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

// A walk and its tensors. The body is given each token's values in `input`, and its result goes to
// the row of `output` that is `lag` steps back.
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

// A thread's channels, with their weights and taps. A lane past the last channel has zeros. A
// *usual* call has kMost taps and SiLU.
template <int kChannels, int kMost, bool kIsUsual = false>
class Taps {
 public:
  static constexpr int kCount = kChannels;
  static constexpr int kForwardBlocksOnEachSm = 5;
  using Values = gpu::Floats<kCount>;
  using ForEachTap = Values[kMost];

  SEAMOPS_DEVICE Taps(const ConvInputs& plan, int64_t span)
      : plan_(plan), column_((span * kWarp + gpu::lane()) * kCount) {}

  SEAMOPS_DEVICE bool has_columns() const { return column_ < plan_.channels; }
  SEAMOPS_DEVICE bool has_silu() const { return kIsUsual || plan_.has_silu; }
  SEAMOPS_DEVICE int64_t column() const { return column_; }
  SEAMOPS_DEVICE const Values& tap(int k) const { return taps_[k]; }
  SEAMOPS_DEVICE const Values& weight(int k) const { return weights_[k]; }

  template <class Body>
  SEAMOPS_DEVICE void for_each_tap(Body body) const {
#pragma unroll kUnrolled
    for (int k = 0; k < bound(); ++k) {
      if (kIsUsual || k < plan_.taps) body(k);
    }
  }

  // Moves tap k's entry to tap k + 1, and gives tap 0 `newest`.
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
  SEAMOPS_DEVICE void load_weights() {
    if (!has_columns()) return;
    with_float_type(plan_.weight.dtype, [&]<class T>(T) {
      for_each_tap([&](int k) {
        char* at = plan_.weight_of(k).at(column_);
#pragma unroll
        for (int i = 0; i < kCount; ++i, at += plan_.weight.element_stride())
          weights_[k][i] = gpu::widen(element_at<T>(at));
      });
    });
  }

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
template <class T, bool kIsUsual = false>
class HeldWalker : public Taps<kConvVector, kHeldTaps, kIsUsual> {
  using Base = Taps<kConvVector, kHeldTaps, kIsUsual>;
  using Base::column_, Base::load_weights, Base::plan_, Base::taps_;

  // The rows of one step, or null for those that it lacks. Steps go in *rounds* of 32, and each
  // lane works out one step's addresses, so the loop over a round has no index arithmetic.
  struct alignas(16) Step {
    char* input;
    char* taps[kHeldTaps];
    char* output;
    int32_t in_x;
  };

  // Empty steps follow a round, so that loading ahead needs no bounds check.
  static constexpr int kRoundSlots = kWarp + kStepsAhead;

 public:
  static constexpr size_t kSharedBytesOfWarp = kRoundSlots * sizeof(Step);

  using Base::Base;
  using Base::for_each_tap, Base::has_columns, Base::kCount, Base::shift;
  using typename Base::Values;

  template <class Body>
  SEAMOPS_DEVICE void walk(const Course& course, Body body) {
    load_weights();
    Step* const round = reinterpret_cast<Step*>(gpu::shared_memory()) + gpu::warp() * kRoundSlots;
    if (gpu::lane() < kStepsAhead) round[kWarp + gpu::lane()] = {};
#pragma unroll 1
    for (int64_t done = 0; done < course.steps; done += kWarp) {
      const auto count = static_cast<int>(lesser<int64_t>(course.steps - done, kWarp));
      vendor::sync_wave();
      const Step own = gpu::lane() < count ? step_of(course, done + gpu::lane()) : Step{};
      round[gpu::lane()] = own;
      const uint32_t steady = vendor::ballot(own.in_x == kHeldTaps);
      vendor::sync_wave();
      if (has_columns())
        take(round, count, steady, [&](int i, auto... rest) { return body(done + i, rest...); });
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

  // Takes a round. A step is *steady* if it has four taps, all of them in x. Most are, and the
  // usual kernel takes kStepsAhead consecutive ones with no check of their taps.
  template <class Body>
  SEAMOPS_DEVICE void take(const Step* round, int count, uint32_t steady, Body body) {
    Fetched newest[kStepsAhead] = {};
    Fetched inputs[kStepsAhead] = {};
    const auto ask = [&](int slot, const Step& step) {
      newest[slot] = fetch(step.taps[0]);
      inputs[slot] = fetch(step.input);
    };
    const auto take_step = [&](int slot, int i, int in_x) {
      taps_[0] = gpu::unpack(newest[slot]);
      const Values values = gpu::unpack(inputs[slot]);
      ask(slot, round[i + kStepsAhead]);
      const Values result = body(i, in_x, values);
      if (char* const output = round[i].output)
        gpu::store(output + column_ * sizeof(T), gpu::pack<T>(result));
    };
#pragma unroll
    for (int slot = 0; slot < kStepsAhead; ++slot) ask(slot, round[slot]);
    reload(round[0]);
    constexpr uint32_t kAll = (1U << kStepsAhead) - 1;
    int first = 0;
#pragma unroll 1
    while (first < count) {
#pragma unroll 1
      for (; kIsUsual && (steady & kAll) == kAll; first += kStepsAhead, steady >>= kStepsAhead) {
#pragma unroll
        for (int slot = 0; slot < kStepsAhead; ++slot) {
          take_step(slot, first + slot, kHeldTaps);
          shift(taps_, Values{});
        }
      }
#pragma unroll
      for (int slot = 0; slot < kStepsAhead; ++slot) {
        const int i = first + slot;
        if (i >= count) return;
        // Near a sequence's start or a skipped token, the last step's taps may not be this one's.
        if (__builtin_expect(i > 0 && round[i].in_x < plan_.taps, 0)) reload(round[i]);
        take_step(slot, i, round[i].in_x);
        shift(taps_, Values{});
      }
      first += kStepsAhead;
      steady >>= kStepsAhead;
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

// For walks of one step, where the rows and the weights are aligned and of a 16-bit type. All of
// that step's loads go out together.
template <class T>
class DirectWalker : public Taps<gpu::kVector, kHeldTaps> {
 public:
  static constexpr int kForwardBlocksOnEachSm = 8;
  static constexpr size_t kSharedBytesOfWarp = 0;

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
    gpu::Packed<T, kCount> weights[kHeldTaps] = {};
    gpu::Packed<T, kCount> taps[kHeldTaps] = {};
    for_each_tap([&](int k) { weights[k] = fetch(plan_.weight_of(k).data); });
    const Past past = plan_.past_of(t);
    for_each_tap([&](int k) { taps[k] = fetch(plan_.start_of_tap(t, past, k)); });
#pragma unroll
    for (int k = 0; k < kHeldTaps; ++k) {
      weights_[k] = gpu::unpack(weights[k]);
      taps_[k] = gpu::unpack(taps[k]);
    }
    gpu::store(course.output.start_of(t) + offset,
               gpu::pack<T>(body(0, past.in_x, gpu::unpack(input))));
  }
};

// For any dtypes, strides and number of taps. It reads every tap, mostly from the caches.
class AnyWalker : public Taps<1, kMostTaps> {
 public:
  static constexpr size_t kSharedBytesOfWarp = 0;

  using Taps::Taps;

  template <class Body>
  SEAMOPS_DEVICE void walk(const Course& course, Body body) {
    const int64_t dilation = plan_.dilation.value();
    const auto read = [&](const View<1>& row) { return Values{{row ? row.float_at(column_) : 0}}; };
    load_weights();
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
  if (plan.taps == kHeldTaps && plan.has_silu && plan.x.dtype == DType::bfloat16)
    return body.template operator()<HeldWalker<BFloat16, true>>();
  with_activation_type(plan.x.dtype,
                       [&]<class T>(T) { body.template operator()<HeldWalker<T>>(); });
}

}  // namespace seamops::engram
