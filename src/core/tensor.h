// A tensor argument on the host: a checked descriptor that knows its name, for errors.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>

#include "core/dtype.h"
#include "core/flat_rows.h"
#include "core/view.h"
#include "seamops/core.h"

namespace seamops {

// Sizes, printed as "[8, 4]".
struct Shape {
  explicit Shape(std::span<const int64_t> given) : sizes(given) {}

  std::span<const int64_t> sizes;
};
std::ostream& operator<<(std::ostream& out, Shape shape);

// Sizes that are worked out: some of a tensor's, and one more.
class ExtendedShape {
 public:
  ExtendedShape(std::span<const int64_t> leading, int64_t last) : rank_(leading.size() + 1) {
    for (size_t i = 0; i < leading.size(); ++i) sizes_[i] = leading[i];
    sizes_[leading.size()] = last;
  }

  Shape shape() const { return Shape({sizes_, rank_}); }

 private:
  int64_t sizes_[SEAMOPS_MAX_RANK + 1] = {};
  size_t rank_;
};

// A device, printed as "cpu" or "gpu:0".
struct DeviceName {
  seamops_device device;
};
std::ostream& operator<<(std::ostream& out, DeviceName name);

// The addresses [begin, end) from a tensor's lowest byte to its highest.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
};

class Tensor {
 public:
  Tensor() = default;

  // A null descriptor gives an absent tensor. A malformed one is refused.
  Tensor(const char* name, const seamops_tensor* descriptor);

  explicit operator bool() const { return dtype() != DType::none; }

  const char* name() const { return name_; }
  DType dtype() const { return static_cast<DType>(raw_.dtype); }
  seamops_device device() const { return raw_.device; }
  int rank() const { return raw_.rank; }
  int64_t size(int axis) const { return raw_.shape[axis]; }
  Shape shape() const { return Shape({raw_.shape, static_cast<size_t>(raw_.rank)}); }
  int64_t numel() const { return numel_; }
  Extent extent() const { return extent_; }

  // From its lowest address to that of index (0, 0, ...), which only negative strides make differ.
  int64_t bytes_before_first() const;

  // 0 along an axis that is never stepped along, whatever the caller said.
  int64_t byte_stride(int axis) const { return raw_.strides[axis] * size_of(dtype()); }

  bool has_shape(std::initializer_list<int64_t> sizes) const;
  bool is_same_view(const Tensor& other) const;

  // The entries [start, start + count) along `axis`.
  Tensor slice(int axis, int64_t start, int64_t count) const;

  // The same elements at another address, as a GPU may see host memory.
  Tensor at_address(void* data) const;

  // With the last axis split in two, of sizes `outer` and `inner`.
  Tensor unflatten(int64_t outer, int64_t inner) const;

  // For kernels. Its axes become the view's from `first_axis` on, and the others broadcast.
  template <int kRank>
  View<kRank> view(int first_axis = 0) const {
    View<kRank> view{.data = static_cast<char*>(raw_.data), .dtype = dtype()};
    for (int axis = 0; axis < rank() && first_axis + axis < kRank; ++axis) {
      view.stride[first_axis + axis] = byte_stride(axis);
    }
    return view;
  }

  // For kernels too. The first `axes` number the rows; with no further axis a row is one element.
  FlatRows flat_rows(int axes) const;

  // Each check refuses an absent tensor too. `reason` ends the message: " like token_table".
  const Tensor& expect_given(std::string_view reason = "") const;
  const Tensor& expect_dtype(DTypeSet allowed, std::string_view reason = "") const;
  const Tensor& expect_rank(int expected, std::string_view axes) const;
  const Tensor& expect_shape(std::initializer_list<int64_t> sizes,
                             std::string_view reason = "") const;
  const Tensor& expect_shape(Shape expected, std::string_view reason = "") const;
  void expect_absent(std::string_view reason) const;

 private:
  void measure();

  const char* name_ = "";
  seamops_tensor raw_{};
  int64_t numel_ = 0;
  Extent extent_;
};

}  // namespace seamops
