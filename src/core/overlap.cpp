#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/error.h"

namespace seamops {
namespace {

// Sums of the form x1 * stride1 + x2 * stride2 + ..., where each x runs from 0 to its `steps`.
class Lattice {
 public:
  void add(int64_t stride, int64_t steps) {
    if (stride == 0 || steps == 0) return;
    // Longest stride first, so that each choice leaves the rest few options.
    auto* const end = terms_.begin() + count_;
    auto* const place =
        std::find_if(terms_.begin(), end, [&](Term t) { return t.stride <= stride; });
    if (place != end && place->stride == stride) {
      place->steps += steps;
      return;
    }
    std::move_backward(place, end, end + 1);
    *place = {stride, steps};
    ++count_;
  }

  // Adds the offset of each of the tensor's bytes from its lowest.
  void add_bytes_of(const Tensor& tensor) {
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      add(std::abs(tensor.byte_stride(axis)), tensor.size(axis) - 1);
    }
    add(1, size_of(tensor.dtype()) - 1);
  }

  bool provably_reaches(int64_t target) {
    for (int i = count_ - 1; i >= 0; --i) {
      reach_[i] = reach_[i + 1] + terms_[i].stride * terms_[i].steps;
      divisor_[i] = std::gcd(divisor_[i + 1], terms_[i].stride);
    }
    return search(0, target);
  }

 private:
  struct Term {
    int64_t stride;
    int64_t steps;
  };
  static constexpr int kMaxTerms = 2 * SEAMOPS_MAX_RANK + 1;

  bool search(int first, int64_t target) {  // NOLINT(misc-no-recursion): at most kMaxTerms deep
    if (target < 0 || target > reach_[first]) return false;
    if (first == count_) return true;
    if (target % divisor_[first] != 0) return false;
    const auto [stride, steps] = terms_[first];
    for (int64_t x = std::min(steps, target / stride); x >= 0 && budget_-- > 0; --x) {
      const int64_t rest = target - x * stride;
      if (rest > reach_[first + 1]) break;
      if (search(first + 1, rest)) return true;
    }
    return false;
  }

  std::array<Term, kMaxTerms> terms_{};
  std::array<int64_t, kMaxTerms + 1> reach_{};    // the largest sum of the terms from here on
  std::array<int64_t, kMaxTerms + 1> divisor_{};  // and what divides every such sum
  int count_ = 0;
  int budget_ = 4096;
};

// Whether two indices that differ along `axis`, and along no axis of longer stride, can meet.
bool collides_along(const Tensor& tensor, int axis) {
  const int64_t stride = std::abs(tensor.byte_stride(axis));
  const auto is_inner = [&](int other) {
    return other != axis && std::abs(tensor.byte_stride(other)) <= stride;
  };
  int64_t inner_reach = 0;
  for (int other = 0; other < tensor.rank(); ++other) {
    if (is_inner(other))
      inner_reach += std::abs(tensor.byte_stride(other)) * (tensor.size(other) - 1);
  }
  if (stride > inner_reach) return false;

  // The difference is at least 1 along `axis`, and of either sign along the inner axes.
  Lattice differences;
  differences.add(stride, tensor.size(axis) - 2);
  for (int other = 0; other < tensor.rank(); ++other) {
    if (is_inner(other)) {
      differences.add(std::abs(tensor.byte_stride(other)), 2 * (tensor.size(other) - 1));
    }
  }
  return differences.provably_reaches(inner_reach - stride);
}

void expect_apart(const Tensor& output, const Tensor* other) {
  if (other != nullptr && provably_overlap(output, *other)) {
    refuse(output.name(), " overlaps ", other->name(), ", expected memory of its own");
  }
}

}  // namespace

bool provably_overlap(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  if (a.extent().end <= b.extent().begin || b.extent().end <= a.extent().begin) return false;
  // A byte counted up from a's lowest is one counted down from b's highest.
  Lattice offsets;
  offsets.add_bytes_of(a);
  offsets.add_bytes_of(b);
  return offsets.provably_reaches(b.extent().end - 1 - a.extent().begin);
}

bool provably_overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0) return false;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) > 1 && collides_along(tensor, axis)) return true;
  }
  return false;
}

void expect_disjoint(std::initializer_list<const Tensor*> outputs,
                     std::initializer_list<const Tensor*> inputs) {
  for (const auto* place = outputs.begin(); place != outputs.end(); ++place) {
    const Tensor* output = *place;
    if (output == nullptr || output->numel() == 0) continue;
    if (provably_overlaps_itself(*output)) {
      refuse(output->name(), " overlaps itself, expected strides that keep its elements apart");
    }
    for (const Tensor* other : std::span(outputs.begin(), place)) expect_apart(*output, other);
    for (const Tensor* input : inputs) expect_apart(*output, input);
  }
}

}  // namespace seamops
