// One lane's share of a head's norm and RoPE. A lane holds two vectors, chosen so that both members
// of each rotary pair are in its own registers: only the norm needs the other lanes. A vector has
// kCount elements: eight, or four where the widths leave no choice.
#pragma once

#include "gpu/subwarp.cuh"
#include "gpu/vector.cuh"
#include "ops/attention/head.h"

namespace seamops::attention {

using gpu::Floats;
using gpu::kVector;

// Lane i takes vector i of each half of the rotary span. Lanes past that span split what passes
// through in the same way, and lanes past the head's width idle.
template <int kCount = kVector>
struct Columns {
  int first[2];
  bool turns;
  bool active;

  SEAMOPS_DEVICE Columns(int width, int pairs, int lane) {
    const int offset = lane * kCount;
    turns = offset < pairs;
    active = offset < width / 2;
    first[0] = turns ? offset : active ? offset + pairs : 0;
    first[1] = first[0] + (turns ? pairs : active ? width / 2 - pairs : 0);
  }

  // Where the vectors are if the rotary span begins at `start`, a multiple of kCount. The angles
  // are still found from the columns as they were.
  SEAMOPS_DEVICE Columns with_span_at(int start, int pairs) const {
    Columns moved = *this;
#pragma unroll
    for (int& column : moved.first)
      column += turns ? start : active && column < start + 2 * pairs ? -2 * pairs : 0;
    return moved;
  }
};

// A lane's share of a head, which is still to be multiplied by `factor`.
template <int kCount = kVector>
struct Head {
  Floats<kCount> x[2];
  float factor = 1;
};

// A lane's share of the sum of a * b.
template <int kCount>
SEAMOPS_DEVICE float dot(const Floats<kCount> (&a)[2], const Floats<kCount> (&b)[2]) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) sums[i % 2] += a[i % 2][i / 2] * b[i % 2][i / 2];
  return sums[0] + sums[1];
}

// Of a sum of squares.
SEAMOPS_DEVICE float inverse_rms_of(const HeadNorm& norm, float squares) {
  return gpu::inverse_root_of_normal(fmaf(squares, norm.reciprocal_width, norm.eps));
}

// For a norm across heads: adds up the `own` sums of `count` subwarps from `first` on, through
// `shared`, which has a place for each subwarp. The whole block makes the call.
template <int kSums, int kLanes>
SEAMOPS_DEVICE Floats<kSums> sum_over_subwarps(const Floats<kSums>& own, Floats<kSums>* shared,
                                               gpu::Subwarp<kLanes> subwarp, int lanes, int first,
                                               int count) {
  if (subwarp.rank() == 0) shared[subwarp.index()] = own;
  __syncthreads();
  Floats<kSums> total = {};
#pragma unroll 1
  for (int i = subwarp.rank(); i < count; i += lanes) {
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) total[sum] += shared[first + i][sum];
  }
#pragma unroll
  for (float& sum : total.value) sum = subwarp.sum(sum);
  return total;
}

// Calls `body(pair, first, second)`, where the last two pick the pair's members out of two vectors.
template <int kCount, class Body>
SEAMOPS_DEVICE void for_each_pair(const Rope& rope, const Columns<kCount>& columns, Body body) {
  const auto element = [](int i) {
    return [i](auto& vectors) -> auto& { return vectors[i / kCount].value[i % kCount]; };
  };
  if (!columns.turns) return;
  if (rope.adjacent) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i, element(2 * i), element(2 * i + 1));
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i, element(i), element(kCount + i));
  }
}

// Moves the values down by one place, and puts `last` at the end. So a loop can go through
// registers without being unrolled, which keeps a rare path from taking the usual one's registers
// and cache.
template <int kCount>
SEAMOPS_DEVICE void shift_in(Floats<kCount>& values, float last) {
#pragma unroll
  for (int i = 0; i + 1 < kCount; ++i) values[i] = values[i + 1];
  values[kCount - 1] = last;
}

// A lane's part of gamma, whose loads are issued early. A gamma that cannot be loaded as vectors is
// read when it is used. Here and below, only a kernel that is kByElements can do that, since the
// code costs the others registers and time.
template <int kCount, bool kByElements>
class Gamma {
 public:
  SEAMOPS_DEVICE Gamma(const HeadGamma& gamma, const Columns<kCount>& columns) : columns_(columns) {
    if (!gamma || (kByElements && !gamma.is_vectors)) return;
#pragma unroll
    for (int c = 0; c < 2; ++c) fetched_[c] = {gamma.data, columns.first[c], gamma.dtype};
  }

  SEAMOPS_DEVICE void multiply(const HeadGamma& gamma, float offset, Floats<kCount> (&x)[2]) const {
    if (kByElements && __builtin_expect(!gamma.is_vectors, 0))
      return multiply_by_elements(gamma, offset, x);
    with_activation_type(gamma.dtype, [&]<class T>(T) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const Floats<kCount> values = fetched_[c].template values<T>();
#pragma unroll
        for (int i = 0; i < kCount; ++i) x[c][i] *= values[i] + offset;
      }
    });
  }

 private:
  SEAMOPS_DEVICE void multiply_by_elements(const HeadGamma& gamma, float offset,
                                           Floats<kCount> (&x)[2]) const {
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      char* const at[2] = {gamma.at(columns_.first[0] + i), gamma.at(columns_.first[1] + i)};
      float values[2];
      with_float_type(gamma.dtype, [&]<class T>(T) {
#pragma unroll
        for (int c = 0; c < 2; ++c) values[c] = gpu::widen(element_at<T>(at[c]));
      });
#pragma unroll
      for (int c = 0; c < 2; ++c) shift_in(x[c], x[c][0] * (values[c] + offset));
    }
  }

  const Columns<kCount>& columns_;
  gpu::FetchedFloats<kCount> fetched_[2];
};

// A lane's cosines and sines, in two halves: with GPT-J pairing each vector has half of the pairs.
template <int kCount, bool kByElements>
struct Angles {
  static constexpr int kHalf = kCount / 2;

  Floats<kHalf> cos[2] = {};
  Floats<kHalf> sin[2] = {};

  SEAMOPS_DEVICE Angles(const Rope& rope, const Columns<kCount>& columns, const Positions& token) {
    if (!columns.turns) return;
    const int first[2] = {rope.adjacent ? columns.first[0] / 2 : columns.first[0],
                          rope.adjacent ? columns.first[1] / 2 : columns.first[0] + kHalf};
    if (kByElements && __builtin_expect(!rope.table_is_vectors, 0)) {
      load_by_elements(rope, first, token);
      return;
    }
    with_activation_type(rope.table.dtype, [&]<class T>(T) {
      const auto load = [&](int axis, int column) {
        return gpu::unpack(
            gpu::load<T, kHalf>(rope.table.at(token.position[axis]) + column * sizeof(T)));
      };
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        cos[c] = load(0, first[c]);
        sin[c] = load(0, rope.pairs + first[c]);
      }
      if (!rope.has_three_axes) return;
      // Whole vectors from each of M-RoPE's rows cost less than single elements from the right one.
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const auto pair = static_cast<unsigned>(first[c]);
        const unsigned axes = rope.axes[pair / 4] >> (kHalf < 4 ? pair % 4 * 2 : 0);
#pragma unroll
        for (int axis = 1; axis < 3; ++axis) {
          const Floats<kHalf> axis_cos = load(axis, first[c]);
          const Floats<kHalf> axis_sin = load(axis, rope.pairs + first[c]);
#pragma unroll
          for (int i = 0; i < kHalf; ++i) {
            const bool chosen = (axes & axis << 2 * i) != 0;
            cos[c][i] = chosen ? axis_cos[i] : cos[c][i];
            sin[c][i] = chosen ? axis_sin[i] : sin[c][i];
          }
        }
      }
    });
  }

  // RoPE with no gamma folded in. Turning back takes a result's gradient to its input's.
  template <bool kBack>
  SEAMOPS_DEVICE void turn(const Rope& rope, const Columns<kCount>& columns,
                           Floats<kCount> (&x)[2]) const {
    for_each_pair(rope, columns, [&](int pair, auto first, auto second) {
      const float cosine = cos[pair / kHalf][pair % kHalf];
      const float sine = kBack ? -sin[pair / kHalf][pair % kHalf] : sin[pair / kHalf][pair % kHalf];
      const float from_first = first(x) * sine;
      first(x) = fmaf(first(x), cosine, second(x) * -sine);
      second(x) = fmaf(second(x), cosine, from_first);
    });
  }

 private:
  // For a table of any float type, address and strides.
  SEAMOPS_DEVICE void load_by_elements(const Rope& rope, const int (&first)[2],
                                       const Positions& token) {
    const int64_t to_sine = rope.pairs * rope.table.element_stride();
#pragma unroll 1
    for (int i = 0; i < kHalf; ++i) {
      char* at[2];
#pragma unroll
      for (int c = 0; c < 2; ++c)
        at[c] = rope.table.at(token.position_on(rope.axis_of(first[c] + i)), first[c] + i);
      float next_cos[2];
      float next_sin[2];
      with_float_type(rope.table.dtype, [&]<class T>(T) {
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          next_cos[c] = gpu::widen(element_at<T>(at[c]));
          next_sin[c] = gpu::widen(element_at<T>(at[c] + to_sine));
        }
      });
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        shift_in(cos[c], next_cos[c]);
        shift_in(sin[c], next_sin[c]);
      }
    }
  }
};

// Norm and RoPE for the heads of a batch. Gamma is folded into the angles once, and the norm's
// factor commutes with RoPE, so each element costs a square, a multiply and a multiply-add.
template <int kLanes, int kCount, bool kByElements>
class HeadTransform {
 public:
  SEAMOPS_DEVICE HeadTransform(const HeadNorm& norm, const Rope& rope, const HeadGamma& gamma,
                               const Columns<kCount>& columns,
                               const Gamma<kCount, kByElements>& fetched,
                               const Angles<kCount, kByElements>& angles,
                               gpu::Subwarp<kLanes> subwarp)
      : norm_(norm),
        rope_(rope),
        gamma_(gamma),
        columns_(columns),
        subwarp_(subwarp),
        norm_before_(gamma && !norm.after_rope),
        norm_after_(gamma && norm.after_rope) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) own_[i / kCount][i % kCount] = 1;
    if (norm_before_) fetched.multiply(gamma, norm.gamma_offset, own_);
    for_each_pair(rope, columns, [&](int pair, auto first, auto second) {
      constexpr int kHalf = kCount / 2;
      const float cos = angles.cos[pair / kHalf][pair % kHalf];
      const float sin = angles.sin[pair / kHalf][pair % kHalf];
      first(partners_) = -sin * second(own_);
      second(partners_) = sin * first(own_);
      first(own_) *= cos;
      second(own_) *= cos;
    });
  }

  // Heads that are given together share the branches, and overlap their reductions.
  template <class... Heads>
  SEAMOPS_DEVICE void apply(Heads&... heads) const {
    if (norm_before_) ((heads.factor = inverse_rms(heads.x)), ...);
    if (__builtin_expect(((heads.factor == 0) || ...), 0)) (apply_zero_factor(heads), ...);
    for_each_pair(rope_, columns_, [&](int /*pair*/, auto first, auto second) {
      const auto turn = [&](Floats<kCount>(&x)[2]) {
        const float from_first = first(x) * second(partners_);
        first(x) = fmaf(first(x), first(own_), second(x) * first(partners_));
        second(x) = fmaf(second(x), second(own_), from_first);
      };
      (turn(heads.x), ...);
    });
    if (__builtin_expect(!columns_.turns && norm_before_, 0)) (weigh(heads.x), ...);
    if (__builtin_expect(norm_after_, 0)) {
      ((heads.factor = inverse_rms(heads.x)), ...);
      (Gamma<kCount, kByElements>(gamma_, columns_).multiply(gamma_, norm_.gamma_offset, heads.x),
       ...);
    }
  }

 private:
  // A factor of 0 comes from an Inf in the head, and then does not commute with RoPE.
  static SEAMOPS_DEVICE void apply_zero_factor(Head<kCount>& head) {
    if (head.factor != 0) return;
    head.x[0] *= 0;
    head.x[1] *= 0;
  }

  SEAMOPS_DEVICE void weigh(Floats<kCount> (&x)[2]) const {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) x[i / kCount][i % kCount] *= own_[i / kCount][i % kCount];
  }

  SEAMOPS_DEVICE float inverse_rms(const Floats<kCount> (&x)[2]) const {
    const float squares = dot(x, x);
    return inverse_rms_of(norm_, subwarp_.sum(columns_.active ? squares : 0));
  }

  const HeadNorm& norm_;
  const Rope& rope_;
  const HeadGamma& gamma_;
  const Columns<kCount>& columns_;
  gpu::Subwarp<kLanes> subwarp_;
  bool norm_before_;
  bool norm_after_;
  Floats<kCount> own_[2];            // each element's weight in its own result
  Floats<kCount> partners_[2] = {};  // its partner's weight there
};

}  // namespace seamops::attention
