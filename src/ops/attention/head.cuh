// One lane's share of a head's norm and RoPE. A lane holds two chunks, chosen so that both members
// of each rotary pair are in its own registers: only the norm needs the other lanes.
#pragma once

#include "gpu/chunk.cuh"
#include "gpu/staging.cuh"
#include "ops/attention/tiling.cuh"

namespace seamops::attention {

using gpu::Floats;
using gpu::kChunk;

inline constexpr int kLaneWidth = 2 * kChunk;

// Lane i takes chunk i of each half of the rotary span. Lanes past that span split what passes
// through in the same way, and lanes past the head's width idle.
struct Columns {
  int first[2];
  bool turns;
  bool active;

  SEAMOPS_DEVICE Columns(const Plan& plan, const Part& part, int lane) {
    const int pairs = part.gets_rope ? plan.rope.pairs : 0;
    const int offset = lane * kChunk;
    turns = offset < pairs;
    active = offset < part.width / 2;
    first[0] = turns ? offset : active ? offset + pairs : 0;
    first[1] = first[0] + (turns ? pairs : active ? part.width / 2 - pairs : 0);
  }
};

// A lane's places in shared memory for the heads of its run.
template <class T>
struct Stage {
  char* chunk[2];
  int head_pitch;

  SEAMOPS_DEVICE char* at(int i, int c) const { return chunk[c] + i * head_pitch; }

  // Asks for the whole run at once.
  SEAMOPS_DEVICE void start_loading(const Part& part, const Run& run,
                                    const Columns& columns) const {
    const char* source = part.source.at(run.token, run.first_head);
    const int64_t step = run.head_step * part.source.stride[1];
    const int heads = columns.active ? part.heads : 0;
#pragma unroll 1
    for (int i = 0; run.head(i) < heads; ++i, source += step) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        gpu::start_copy<sizeof(gpu::Packed<T>)>(at(i, c), source + columns.first[c] * sizeof(T));
      }
    }
  }

  SEAMOPS_DEVICE void read(int i, Floats<> (&x)[2]) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) x[c] = gpu::unpack(gpu::load<T>(at(i, c)));
  }
};

// A lane's eight cosines and sines.
class Angles {
 public:
  Angles() = default;

  SEAMOPS_DEVICE Angles(const Plan& plan, const Columns& columns, const Token& token) {
    const Rope& rope = plan.rope;
    // In two fours: with GPT-J pairing each chunk has four pairs of its own.
    const int first[2] = {rope.adjacent ? columns.first[0] / 2 : columns.first[0],
                          rope.adjacent ? columns.first[1] / 2 : columns.first[0] + 4};
    with_activation_type(rope.table.dtype, [&]<class T>(T) {
      if (plan.tokens.axes == 3) {
        gather<T>(rope, first, token);
      } else {
        load<T>(rope, first, token.position[0]);
      }
    });
  }

  SEAMOPS_DEVICE void apply(Floats<> (&x)[2], bool adjacent) const {
    if (adjacent) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) turn(x[i / 4][i % 4 * 2], x[i / 4][i % 4 * 2 + 1], i);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) turn(x[0][i], x[1][i], i);
    }
  }

 private:
  template <class T>
  SEAMOPS_DEVICE void load(const Rope& rope, const int (&first)[2], int64_t position) {
    const char* row = rope.table.at(position);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      cos_[c] = gpu::unpack(gpu::load<T, 4>(row + first[c] * sizeof(T)));
      sin_[c] = gpu::unpack(gpu::load<T, 4>(row + (rope.pairs + first[c]) * sizeof(T)));
    }
  }

  template <class T>
  SEAMOPS_DEVICE void gather(const Rope& rope, const int (&first)[2], const Token& token) {
    const char* const rows[3] = {rope.table.at(token.position[0]), rope.table.at(token.position[1]),
                                 rope.table.at(token.position[2])};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const unsigned pair = static_cast<unsigned>(first[i / 4]) / 4 * 4 + i % 4;
      const int axis = rope.axis_of(pair);
      const T* row = reinterpret_cast<const T*>(axis == 0   ? rows[0]
                                                : axis == 1 ? rows[1]
                                                            : rows[2]);
      cos_[i / 4][i % 4] = gpu::widen(row[pair]);
      sin_[i / 4][i % 4] = gpu::widen(row[rope.pairs + pair]);
    }
  }

  SEAMOPS_DEVICE void turn(float& a, float& b, int i) const {
    const float cos = cos_[i / 4][i % 4];
    const float sin = sin_[i / 4][i % 4];
    const float a_sin = a * sin;
    a = fmaf(a, cos, -b * sin);
    b = fmaf(b, cos, a_sin);
  }

  Floats<4> cos_[2];
  Floats<4> sin_[2];
};

// What the heads of a run share. Making one issues its loads in the order that overlaps them most:
// gamma and the indices together, then the table row that the position names.
template <int kLanes>
class HeadTransform {
 public:
  SEAMOPS_DEVICE HeadTransform(const Plan& plan, const Part& part, const Columns& columns,
                               uint32_t t)
      : plan_(plan), part_(part), turns_(columns.turns), active_(columns.active) {
    gpu::FetchedFloats<kChunk> gamma[2];
    if (part.gamma) {
#pragma unroll
      for (int c = 0; c < 2; ++c) gamma[c] = {part.gamma.data, columns.first[c], part.gamma.dtype};
    }
    token_ = plan.tokens.locate(t);
    if (turns_) angles_ = Angles(plan, columns, token_);
    if (part.gamma) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        gamma_[c] = gamma[c].values(part.gamma.dtype);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) gamma_[c][i] += plan.gamma_offset;
      }
    }
  }

  SEAMOPS_DEVICE const Token& token() const { return token_; }

  SEAMOPS_DEVICE void apply(Floats<> (&x)[2]) const {
    if (part_.gamma && !plan_.norm_after_rope) normalise(x);
    if (turns_) angles_.apply(x, plan_.rope.adjacent);
    if (part_.gamma && plan_.norm_after_rope) normalise(x);
  }

 private:
  SEAMOPS_DEVICE void normalise(Floats<> (&x)[2]) const {
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneWidth; ++i) squares[i % 2] += x[i % 2][i / 2] * x[i % 2][i / 2];
    const float sum = gpu::group_sum<kLanes>(active_ ? squares[0] + squares[1] : 0);
    const float factor = rsqrtf(fmaf(sum, plan_.reciprocal_width, plan_.eps));
#pragma unroll
    for (int i = 0; i < kLaneWidth; ++i) {
      x[i % 2][i / 2] = x[i % 2][i / 2] * factor * gamma_[i % 2][i / 2];
    }
  }

  const Plan& plan_;
  const Part& part_;
  bool turns_;
  bool active_;
  Token token_;
  Angles angles_;
  Floats<> gamma_[2];
};

}  // namespace seamops::attention
