#include "rows/planner.h"

#include <bit>
#include <utility>

#include "seamops/runtime/device.h"

namespace seamops::rows {
namespace {

constexpr int64_t kVectorBytes = 16;
constexpr int64_t kWarpWidth = int64_t{32} * kVector;

// `stride` is that of `first`'s elements. Returns the second part's address.
char* split_elements(char* first, int64_t& stride, int64_t width, bool interleaved) {
  char* const second = first + stride * (interleaved ? 1 : width);
  stride *= interleaved ? 2 : 1;
  return second;
}

bool has_code_vectors(const QuantizedRows& rows) {
  return rows.values.axes <= 2 && rows.scales.starts.axes <= 2 &&
         rows.values.rows_align_to(kVector / rows.quantizer.format.codes_per_byte());
}

// As many workers as a GPU holds at once: more would only add partial sums.
int64_t resident_workers([[maybe_unused]] seamops_device device, [[maybe_unused]] int64_t width) {
  if constexpr (runtime::kHasGpu) {
    constexpr int64_t kThreads = 512;  // on a multiprocessor, with 128 registers each
    const int64_t threads = greater<int64_t>(ceil_div<int64_t>(width, int64_t{2} * kVector), 2);
    const int64_t whole = threads > 32 ? round_up<int64_t>(threads, 32)
                                       : static_cast<int64_t>(std::bit_ceil<uint64_t>(threads));
    return runtime::properties(device).multiprocessors * greater<int64_t>(kThreads / whole, 1);
  }
  return 1;
}

}  // namespace

Planner::Planner(RowShape& shape, Shape sizes, DType dtype) : shape_(shape) {
  for (const int64_t size : sizes.sizes.first(sizes.sizes.size() - 1)) all_rows_ *= size;
  shape.width = sizes.sizes.back();
  // Empty rows take no memory, so there can be more of them than a loop would ever get through.
  shape.rows = shape.width > 0 ? all_rows_ : 0;
  shape.vector_type = dtype;
  expect_vectors(shape.width % kVector == 0 && shape.rows < Divisor::kLimit &&
                     shape.width < Divisor::kLimit / 8,
                 size_of(dtype) == 2);
}

void Planner::expect_vectors(bool are_vectors, bool have_one_type) {
  shape_.has_vectors &= are_vectors;
  if (!are_vectors || !have_one_type) shape_.vector_type = DType::none;
}

FlatRows Planner::rows(const Tensor& tensor) {
  if (!tensor) return {};
  const FlatRows rows = tensor.flat_rows(tensor.rank() - 1);
  shape_.has_one_axis &= rows.axes <= 1;
  expect_vectors(rows.axes <= 2 && rows.rows_align_to(kVectorBytes),
                 tensor.dtype() == shape_.vector_type);
  return rows;
}

Weights Planner::weights(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.rank() == 2) {
    shape_.groups = WideDivisor(tensor.size(0));
    shape_.group_count = tensor.size(0);
  }
  const Weights view = as_weights(tensor);
  expect_vectors(tensor.dtype() != DType::float64 && view.rows_align_to(kVectorBytes),
                 tensor.dtype() == shape_.vector_type || tensor.dtype() == DType::float32);
  return view;
}

Pair<FlatRows> Planner::split(FlatRows rows, bool interleaved) const {
  char* const start =
      split_elements(rows.first.data, rows.first.stride[0], shape_.width, interleaved);
  FlatRows second = rows;
  second.first.data = start;
  return {rows, second};
}

Pair<Weights> Planner::split(Weights weights, bool interleaved) const {
  char* const start = split_elements(weights.data, weights.stride[1], shape_.width, interleaved);
  Weights second = weights;
  second.data = start;
  return {weights, second};
}

QuantizedRows Planner::result(const CheckedRows& checked) {
  const QuantizedRows& out = checked.rows;
  if (!out.quantizer) {
    rows(checked.values);
    return out;
  }
  if (checked.scales.numel() > 0) keep_empty_rows();  // even an empty row has a scale
  shape_.is_reduced |= out.needs_whole_rows();
  shape_.block = out.is_one_block ? 1 : out.block.value();
  // A block in registers is one vector in each of a power of two of lanes.
  const bool fits_lanes = shape_.block >= int64_t{2} * kVector && shape_.block <= kWarpWidth &&
                          std::has_single_bit<uint64_t>(shape_.block);
  expect_vectors((out.is_one_block || fits_lanes) && has_code_vectors(out));
  return out;
}

QuantizedRows Planner::source(const CheckedRows& checked) {
  const QuantizedRows& from = checked.rows;
  // The codes of a vector are under one scale.
  expect_vectors((from.is_one_block || from.block.value() % kVector == 0) &&
                 has_code_vectors(from));
  return from;
}

void Planner::sum_columns(seamops_device device, Weights first, Weights second) {
  shape_.column_sums[0] = first;
  shape_.column_sums[1] = second;
  if (!first && !second) return;
  // Short parts keep a CPU's sums accurate, whatever the number of threads.
  constexpr int64_t kRowsOnCpu = 32;
  const int64_t groups = shape_.groups.value();
  const int64_t rows_each = ceil_div(shape_.rows, groups);
  // Groups that an index picks differ in size, which more and smaller parts even out.
  const int64_t surplus = shape_.has_group_bound ? 4 : 1;
  const int64_t parts = device == SEAMOPS_CPU
                            ? ceil_div(rows_each, kRowsOnCpu)
                            : surplus * resident_workers(device, shape_.width) / groups;
  shape_.parts = greater<int64_t>(lesser(parts, rows_each), 1);
}

void Planner::sum_columns_of_product(seamops_device device, Pair<Weights> factors, float offset,
                                     Pair<Weights> gradients) {
  if (!gradients.first) {
    std::swap(factors.first, factors.second);
    std::swap(gradients.first, gradients.second);
  }
  shape_.product = {factors.first, factors.second, gradients.second, offset};
  sum_columns(device, gradients.first);
}

Tensor expect_rows(const Tensor& tensor) {
  if (tensor.expect_dtype(kActivationTypes).rank() == 0) tensor.expect_rank(1, "[..., H]");
  return tensor;
}

Tensor expect_like(const Tensor& tensor, const Tensor& rows) {
  return tensor ? tensor.expect_dtype(kActivationTypes).expect_shape(rows.shape()) : tensor;
}

Tensor expect_gradient(const Tensor& gradient, const Tensor& input) {
  if (!gradient) return gradient;
  if (!input) gradient.expect_absent(concat(" with no ", input.name()));
  return gradient.expect_dtype({input.dtype()}, " like its input").expect_shape(input.shape());
}

Weights as_weights(const Tensor& tensor) {
  return tensor ? tensor.view<2>(2 - tensor.rank()) : Weights{};
}

}  // namespace seamops::rows
