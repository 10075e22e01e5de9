// A row on a CPU. One thread has all of it, and each pass of the formula reads it again, from the
// first-level cache. A Vector is a register; a short or strided one goes through the same
// arithmetic.
#pragma once

#include <type_traits>

#include "cpu/math.h"
#include "cpu/rows.h"
#include "rows/shape.h"

namespace seamops::rows {
inline namespace SEAMOPS_ISA {

using cpu::multiply_add;
using cpu::reciprocal;

template <class Function, class... Vectors>
SEAMOPS_INLINE auto each(Function function, Vectors... vectors) {
  return function(vectors...);
}

SEAMOPS_INLINE cpu::Floats exp(cpu::Floats x, float factor) { return cpu::exp(x * factor); }
SEAMOPS_INLINE float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }

// The `count` elements from `column` on, of which there are at most a Vector's.
struct Place {
  int64_t column;
  int count;
};

// store_cpu.cpp, which is compiled once for all formulas.
void store_quantized(const QuantizedRows& result, int64_t row, int64_t width,
                     cpu::Floats (*read)(const void* context, Place at), const void* context);

class CpuRow {
 public:
  using Vector = cpu::Floats;

  // `partial_sums` has a worker's row for each sum down the columns, or null for one not wanted.
  CpuRow(const RowShape& shape, int64_t row, int64_t group, float* const* partial_sums)
      : shape_(shape), row_(row), group_(group), partial_sums_(partial_sums) {}

  int64_t index() const { return row_; }
  static bool is_first_of_row() { return true; }
  bool is_skipped() const { return group_ < 0; }

  auto load(const FlatRows& tensor) const {
    return reader(tensor && !is_skipped() ? tensor[row_] : View<1>{});
  }

  auto load(const Weights& weights) const {
    if (!weights || is_skipped()) return reader({});
    return reader({weights.at(group_), {weights.element_stride()}, weights.dtype});
  }

  auto load(const Pair<FlatRows>& pair) const {
    return [first = load(pair.first), second = load(pair.second)](Place at) {
      return Pair<Vector>{first(at), second(at)};
    };
  }

  auto load(const Pair<Weights>& pair) const {
    return [first = load(pair.first), second = load(pair.second)](Place at, auto use) {
      return use(Pair<Vector>{first(at), second(at)});
    };
  }

  auto dequantize(const QuantizedRows& from) const {
    return [&from, codes = from.values[row_], scales = from.scales.row(row_),
            given = from.load_given_scale()](Place at) {
      const auto scale_of = [&](int64_t block) {
        return from.quantizer.load_scale(scales + from.scales.offset(block), given);
      };
      const CodeFormat& format = from.quantizer.format;
      cpu::Words lanes{};
      for (int i = 0; i < at.count; ++i) lanes[i] = code_at(codes, at.column + i, format);
      auto values = decode_code<Vector>(lanes, format);
      const auto [block, within] = from.block.divide(at.column);
      if (within + at.count <= from.block.value()) return values * scale_of(block);
      for (int i = 0; i < at.count; ++i)
        values[i] *= scale_of(from.block.divide(at.column + i).quotient);
      return values;
    };
  }

  auto writer(const FlatRows& tensor) const {
    return [row = tensor ? tensor[row_] : View<1>{}](Place at, Vector values) {
      if (row) cpu::store_vector(cpu::row_of(row), at.column, at.count, values);
    };
  }

  auto writer(const Pair<FlatRows>& pair) const {
    return [first = writer(pair.first), second = writer(pair.second)](Place at,
                                                                      const Pair<Vector>& both) {
      first(at, both.first);
      second(at, both.second);
    };
  }

  template <class Body>
  void for_each(Body body) const {
    const int64_t width = shape_.width;
    for (int64_t i = 0; i < width; i += cpu::kLanes)
      body(Place{i, static_cast<int>(lesser<int64_t>(width - i, cpu::kLanes))});
  }

  template <class Expression>
  auto keep(const FlatRows& tensor, Expression expression) const {
    const auto write = writer(tensor);
    for_each([&](Place at) { write(at, expression(at)); });
    return reader(tensor[row_]);
  }

  template <class Expression>
  static Expression remember(Expression expression) {
    return expression;
  }

  template <class Expression>
  static Expression remember_for_group(Expression expression) {
    return expression;
  }

  template <class Expression>
  auto sum(Expression expression) const {
    Pair<Sum> sums;
    if constexpr (std::is_same_v<decltype(expression(Place{})), Vector>) {
      for_each([&](Place at) { sums.first.add(expression(at), at); });
      return sums.first.total();
    } else {
      for_each([&](Place at) {
        const Pair<Vector> terms = expression(at);
        sums.first.add(terms.first, at);
        sums.second.add(terms.second, at);
      });
      return Pair<float>{sums.first.total(), sums.second.total()};
    }
  }

  template <class Expression>
  void store(const QuantizedRows& result, Expression expression) const {
    if (!result.quantizer) {
      keep(result.values, expression);
      return;
    }
    const auto read = [](const void* context, Place at) {
      return (*static_cast<const Expression*>(context))(at);
    };
    store_quantized(result, row_, shape_.width, read, &expression);
  }

  void add_to_columns(int sum, Place at, Vector values) const {
    if (partial_sums_[sum] == nullptr) return;
    const cpu::Row row{reinterpret_cast<char*>(partial_sums_[sum]), sizeof(float), DType::float32};
    cpu::store_vector(row, at.column, at.count,
                      cpu::load_vector(row, at.column, at.count) + values);
  }

 private:
  // Short stretches are summed in fp32 and those in float64, so the error does not grow with the
  // width.
  class Sum {
   public:
    SEAMOPS_INLINE void add(Vector terms, Place at) {
      constexpr int64_t kStretch = int64_t{16} * cpu::kLanes;
      recent_ += at.count == cpu::kLanes          ? terms
                 : cpu::lane_numbers() < at.count ? terms
                                                  : Vector{};
      if ((at.column + cpu::kLanes) % kStretch == 0) settle();
    }

    SEAMOPS_INLINE float total() {
      settle();
      return static_cast<float>(earlier_);
    }

   private:
    SEAMOPS_INLINE void settle() {
      earlier_ += cpu::reduce_lanes(recent_, [](Vector a, Vector b) { return a + b; });
      recent_ = Vector{};
    }

    Vector recent_{};
    double earlier_ = 0;
  };

  struct Reader {
    cpu::Row row;

    SEAMOPS_INLINE Vector operator()(Place at) const {
      return row.dtype == DType::none ? Vector{} : cpu::load_vector(row, at.column, at.count);
    }

    template <class Use>
    SEAMOPS_INLINE auto operator()(Place at, Use use) const {
      return use((*this)(at));
    }
  };

  static Reader reader(const View<1>& row) { return {cpu::row_of(row)}; }

  const RowShape& shape_;
  int64_t row_;
  int64_t group_;
  float* const* partial_sums_;
};

}  // namespace SEAMOPS_ISA
}  // namespace seamops::rows
