// A row of any width, dtypes and strides. Nothing is held: each pass of the formula reads the row
// again, from the caches. Sums have the order that HeldThreads gives them.
#pragma once

#include "gpu/quantize.cuh"
#include "rows/gpu/threads.cuh"

namespace seamops::rows {

// The `count` elements from `column` on, of which there are at most a vector's.
struct Place {
  int64_t column;
  int count;
};

namespace streamed {

using Vector = gpu::Floats<kVector>;

// Not inlined, since a formula has many loads and these paths are long and seldom taken.
inline __device__ __noinline__ Vector gather(char* start, int64_t stride, DType dtype, int count) {
  Vector values;
  with_float_type(dtype, [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      values[i] = i < count ? gpu::widen(element_at<T>(start + i * stride)) : 0;
  });
  return values;
}

inline __device__ __noinline__ void scatter(char* start, int64_t stride, DType dtype, int count,
                                            Vector values) {
  with_activation_type(dtype, [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (i < count) gpu::store(start + i * stride, gpu::pack<T>(gpu::Floats<1>{{values[i]}}));
    }
  });
}

SEAMOPS_DEVICE bool is_vector(const View<1>& row, const char* start, int count) {
  return count == kVector && row.dtype != DType::float64 &&
         row.element_stride() == (row.dtype == DType::float32 ? 4 : 2) &&
         reinterpret_cast<uintptr_t>(start) % 16 == 0;
}

SEAMOPS_DEVICE Vector load(const View<1>& row, Place at) {
  char* const start = row.at(at.column);
  if (!row || at.count == 0) return {};
  if (!is_vector(row, start, at.count))
    return gather(start, row.element_stride(), row.dtype, at.count);
  const gpu::FetchedFloats<kVector> fetched(start, 0, row.dtype);
  return with_activation_type(row.dtype, [&]<class T>(T) { return fetched.template values<T>(); });
}

SEAMOPS_DEVICE void store(const View<1>& row, Place at, const Vector& values) {
  char* const start = row.at(at.column);
  if (!row || at.count == 0) return;
  if (is_vector(row, start, at.count)) return gpu::store_as(start, row.dtype, values);
  scatter(start, row.element_stride(), row.dtype, at.count, values);
}

SEAMOPS_DEVICE Vector masked(Vector values, Place at) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = i < at.count ? values[i] : 0;
  return values;
}

SEAMOPS_DEVICE Pair<Vector> masked(const Pair<Vector>& values, Place at) {
  return {masked(values.first, at), masked(values.second, at)};
}

}  // namespace streamed

class StreamedRow : public RowThreads {
 public:
  using Vector = streamed::Vector;
  static constexpr bool kIsForSmallBatches = false;
  static constexpr bool kTakesIdleTurns = true;
  static constexpr int kMostWarps = 8;
  static_assert(kMostPartials % kMostWarps == 0, "one warp owns each partial result");

  SEAMOPS_DEVICE StreamedRow(const RowShape& shape, const Layout& layout)
      : RowThreads(shape, layout), threads_(layout.warps << layout.lane_bits) {
    const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
    const auto [worker, span] =
        layout.spans.divide(block * layout.tasks_per_block + (threadIdx.x >> layout.task_bits));
    worker_ = worker;
    first_column_ = span * layout.span_width;
    end_ = lesser(first_column_ + layout.span_width, shape.width);
  }

  SEAMOPS_DEVICE int64_t worker() const { return worker_; }
  SEAMOPS_DEVICE int64_t own_group() const { return shape_.groups.divide(worker_).remainder; }
  SEAMOPS_DEVICE int64_t index() const { return exists_ ? row_ : shape_.rows; }
  SEAMOPS_DEVICE bool is_first_of_row() const { return rank_ == 0 && first_column_ == 0; }
  SEAMOPS_DEVICE bool is_skipped() const { return group_ < 0; }

  // A thread with no row left still runs the formula, for the others' sake, and touches no memory.
  SEAMOPS_DEVICE void move_to(int64_t row, int64_t group) {
    exists_ = row < shape_.rows;
    row_ = exists_ ? row : 0;
    group_ = group;
  }

  SEAMOPS_DEVICE auto load(const FlatRows& tensor) const {
    const View<1> row = readable(tensor[row_]);
    // A pass waits for one vector at a time, so the whole row is prefetched into L2 first.
    for_each([&](Place at) {
      if (row && at.count > 0) gpu::prefetch_to_l2(row.at(at.column));
    });
    return reader(row);
  }

  SEAMOPS_DEVICE auto load(const Weights& weights) const {
    return reader(readable({weights.at(group_), {weights.element_stride()}, weights.dtype}));
  }

  SEAMOPS_DEVICE auto load(const Pair<FlatRows>& pair) const {
    return [first = load(pair.first), second = load(pair.second)](Place at) {
      return Pair<Vector>{first(at), second(at)};
    };
  }

  SEAMOPS_DEVICE auto load(const Pair<Weights>& pair) const {
    return [first = load(pair.first), second = load(pair.second)](Place at, auto use) {
      return use(Pair<Vector>{first(at), second(at)});
    };
  }

  SEAMOPS_DEVICE auto dequantize(const QuantizedRows& from) const {
    return [&from, codes = from.values[row_], scales = from.scales.row(row_),
            given = from.load_given_scale()](Place at) {
      if (at.count == 0) return Vector{};
      const auto scale_of = [&](int64_t block) {
        return from.quantizer.load_scale(scales + from.scales.offset(block), given);
      };
      const auto [block, within] = from.block.divide(at.column);
      Vector values = gpu::load_decoded<kVector>(codes, at.column, at.count, from.quantizer);
      if (within + at.count <= from.block.value()) return values * scale_of(block);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (i < at.count) values[i] *= scale_of(from.block.divide(at.column + i).quotient);
      }
      return values;
    };
  }

  SEAMOPS_DEVICE auto writer(const FlatRows& tensor) const {
    return
        [row = tensor[row_]](Place at, const Vector& values) { streamed::store(row, at, values); };
  }

  SEAMOPS_DEVICE auto writer(const Pair<FlatRows>& pair) const {
    return [first = writer(pair.first), second = writer(pair.second)](Place at,
                                                                      const Pair<Vector>& both) {
      first(at, both.first);
      second(at, both.second);
    };
  }

  // All the row's threads take the same number of steps.
  template <class Body>
  SEAMOPS_DEVICE void for_each(Body body) const {
#pragma unroll 1
    for (int64_t start = first_column_; start < end_; start += threads_ * kVector)
      body(place(start + rank_ * kVector, end_));
  }

  template <class Expression>
  SEAMOPS_DEVICE auto keep(const FlatRows& tensor, Expression expression) const {
    const auto write = writer(tensor);
    for_each([&](Place at) { write(at, expression(at)); });
    return reader(tensor[row_]);
  }

  template <class Expression>
  static SEAMOPS_DEVICE Expression remember(Expression expression) {
    return expression;
  }

  template <class Expression>
  static SEAMOPS_DEVICE Expression remember_for_group(Expression expression) {
    return expression;
  }

  template <class Term, class Combine, class Value>
  SEAMOPS_DEVICE Value reduce(Term term, Combine combine, Value none) {
    Value* const partials = next_partials<Value>();
    const bool is_subwarp = layout_.warps == 1;
    Value total = none;
    int64_t partial = rank_ / kWarp;
    for_each([&](Place at) {
      const Value own = term(at);
      total = reduce_in_subwarp(at.count > 0 ? own : none, layout_.lane_bits, combine);
      Value& shared = partials[partial % kMostPartials];
      if (!is_subwarp && gpu::lane() == 0)
        shared = partial < kMostPartials ? total : combine(shared, total);
      partial += layout_.warps;
    });
    // What `keep` wrote may be read by other threads from here on.
    if (is_subwarp) {
      vendor::sync_wave();
      return total;
    }
    __syncthreads();
    const auto at = [&](int i) { return i < partial - rank_ / kWarp ? partials[i] : none; };
    return reduce_in_subwarp(combine(at(2 * gpu::lane()), at(2 * gpu::lane() + 1)), 5, combine);
  }

  template <class Expression>
  SEAMOPS_DEVICE auto sum(Expression expression) {
    const decltype(sum_of(expression(Place{}), 0)) zero{};
    const auto term = [&](Place at) { return sum_of(streamed::masked(expression(at), at), 0); };
    return Add{}(reduce(term, Add{}, zero), zero);
  }

  template <class Expression>
  SEAMOPS_DEVICE void store(const QuantizedRows& result, Expression expression) {
    if (!result.quantizer) {
      keep(result.values, expression);
      return;
    }
    const Quantizer& quantizer = result.quantizer;
    const gpu::BlockOptions options{quantizer.rule, result.load_given_scale()};
    const View<1> codes = result.values[row_];
    char* const scales = result.scales.row(row_);

    // A block goes to all the row's threads if it is the only one, and otherwise to a subwarp.
    const bool is_one = result.is_one_block;
    const int64_t block = is_one ? end_ - first_column_ : shape_.block;
    const int vectors = static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(block, kVector), kWarp));
    const int bits =
        is_one ? layout_.lane_bits : lesser(32 - __clz(vectors - 1), layout_.lane_bits);
    const int sharing = is_one ? threads_ : 1 << bits;
    const int rank = is_one ? rank_ : rank_ & (sharing - 1);
    int64_t step = first_column_;
    do {
      const int64_t start = step + (is_one ? 0 : (rank_ >> bits) * block);
      const int64_t end = lesser(start + block, end_);
      gpu::quantize_block<gpu::Formats::any>(
          quantizer, options,
          [&](auto body) {
#pragma unroll 1
            for (int64_t column = start + rank * kVector; column < end;
                 column += sharing * kVector) {
              const Place at = place(column, end);
              body(at, streamed::masked(expression(at), at));
            }
          },
          [&](float amax) {
            amax = reduce_in_subwarp(amax, bits, LargerMagnitude{});
            return is_one ? across_warps(amax, LargerMagnitude{}, 0.0F) : amax;
          },
          [&](uint32_t scale) {
            const int64_t index = is_one ? 0 : result.block.divide(start).quotient;
            if (exists_ && rank == 0 && (is_one || start < end))
              quantizer.store_scale(scales + result.scales.offset(index), scale);
          },
          [&](Place at, const gpu::Packed<uint8_t, kVector>& packed) {
            const auto first = reinterpret_cast<uintptr_t>(codes.data) | at.column;
            if (at.count == kVector && codes.element_stride() == 1 && first % kVector == 0) {
              gpu::store_codes(codes.data, at.column, packed, quantizer.format);
            } else {
              gpu::store_codes(codes, at.column, at.count, packed, quantizer.format);
            }
          });
      step += is_one ? block : (threads_ >> bits) * block;
    } while (step < end_);
    gpu::write_padding(result.scales);
  }

  SEAMOPS_DEVICE void add_to_columns(int sum, Place at, const Vector& values) const {
    const View<1> partial = partial_row(sum);
    streamed::store(partial, at, streamed::load(partial, at) + values);
  }

  SEAMOPS_DEVICE void start_column_sums() {
    exists_ = true;
    for (int sum = 0; sum < kMostColumnSums; ++sum)
      for_each([&](Place at) { streamed::store(partial_row(sum), at, {}); });
  }

  SEAMOPS_DEVICE void finish_column_sums() const {}

 private:
  struct Reader {
    View<1> row;

    SEAMOPS_DEVICE Vector operator()(Place at) const { return streamed::load(row, at); }

    template <class Use>
    SEAMOPS_DEVICE auto operator()(Place at, Use use) const {
      return use((*this)(at));
    }
  };

  static SEAMOPS_DEVICE Reader reader(const View<1>& row) { return {row}; }

  SEAMOPS_DEVICE View<1> readable(const View<1>& row) const {
    return is_skipped() ? View<1>{} : row;
  }

  SEAMOPS_DEVICE Place place(int64_t column, int64_t end) const {
    return {column,
            exists_ ? static_cast<int>(greater<int64_t>(lesser<int64_t>(end - column, kVector), 0))
                    : 0};
  }

  SEAMOPS_DEVICE View<1> partial_row(int sum) const {
    float* const partial = partial_sums(sum, worker_);
    return {
        reinterpret_cast<char*>(partial), {4}, partial != nullptr ? DType::float32 : DType::none};
  }

  int threads_;  // that share the row
  int64_t worker_;
  int64_t first_column_;  // of the span
  int64_t end_;
  int64_t row_ = 0;
  int64_t group_ = 0;
  bool exists_ = false;
};

}  // namespace seamops::rows
