// A thread's eight elements of a row. In a tail they are four whole pairs, so turning them needs no
// other thread.
#pragma once

#include "ops/mla/arithmetic.cuh"

namespace seamops::mla {

inline constexpr int kHalf = kVector / 2;

// Where the vector's two halves start. They are apart only in a tail whose pairs are.
struct Columns {
  int first;
  int second;

  // Of the vector that takes the place of the row's elements from `column` on.
  SEAMOPS_DEVICE Columns(int column, const Rows& rows, const Turn& turn, bool adjacent) {
    const bool is_apart = !adjacent && column >= rows.front_width;
    first = is_apart ? (column + rows.front_width) >> 1 : column;
    second = first + (is_apart ? turn.pairs : kHalf);
  }

  SEAMOPS_DEVICE bool are_together() const { return second == first + kHalf; }

  template <class T>
  SEAMOPS_DEVICE gpu::Packed<T> load(const char* row) const {
    if (are_together()) return gpu::load<T>(row + first * sizeof(T));
    return bit_cast<gpu::Packed<T>>(Halves<T>{{gpu::load<T, kHalf>(row + first * sizeof(T)),
                                               gpu::load<T, kHalf>(row + second * sizeof(T))}});
  }

  template <class T>
  SEAMOPS_DEVICE void store(char* row, const gpu::Packed<T>& vector) const {
    if (are_together()) return gpu::store(row + first * sizeof(T), vector);
    const auto halves = bit_cast<Halves<T>>(vector);
    gpu::store(row + first * sizeof(T), halves.half[0]);
    gpu::store(row + second * sizeof(T), halves.half[1]);
  }

 private:
  template <class T>
  struct Halves {
    gpu::Packed<T, kHalf> half[2];
  };
};

// Two halves of gamma or of the table, whose loads are issued ahead of their use.
class FetchedVector {
 public:
  FetchedVector() = default;

  SEAMOPS_DEVICE FetchedVector(const char* row, DType dtype, int first, int second)
      : halves_{{row, first, dtype}, {row, second, dtype}} {}

  SEAMOPS_DEVICE Floats<> values(DType dtype) const {
    return with_activation_type(dtype, [&]<class T>(T) {
      const Floats<kHalf> both[2] = {halves_[0].values<T>(), halves_[1].values<T>()};
      Floats<> all;
#pragma unroll
      for (int i = 0; i < kVector; ++i) all[i] = both[i / kHalf][i % kHalf];
      return all;
    });
  }

 private:
  gpu::FetchedFloats<kHalf> halves_[2];
};

// The four cosines and then the four sines of the vector that is `offset` elements into a tail.
SEAMOPS_DEVICE FetchedVector fetch_angles(const Turn& turn, const Token& token, int offset) {
  return {turn.table.at(token.position[0]), turn.table.dtype, offset >> 1,
          turn.pairs + (offset >> 1)};
}

SEAMOPS_DEVICE Floats<> turned(const Floats<>& x, const Turn& turn, const Floats<>& angles) {
  Floats<2> pairs[kHalf];
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    pairs[i] = turn_pair(turn.reads_adjacent ? x[2 * i] : x[i],
                         turn.reads_adjacent ? x[2 * i + 1] : x[kHalf + i], angles[i],
                         turn.direction * angles[kHalf + i]);
  }
  Floats<> result;
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    result[i] = turn.writes_adjacent ? pairs[i / 2][i % 2] : pairs[i % kHalf][i / kHalf];
  return result;
}

}  // namespace seamops::mla
