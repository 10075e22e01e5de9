// Whether strided tensors share bytes. Interleaved views of one buffer do not.
#pragma once

#include <initializer_list>

#include "core/tensor.h"

namespace seamops {

// Both are exact, except that they say no after a bounded search, which only tangled strides reach.
bool provably_overlap(const Tensor& a, const Tensor& b);
bool provably_overlaps_itself(const Tensor& tensor);

// Refuses an output that overlaps itself, another output or an input. Null and absent tensors are
// passed over: give null for an input that an output may replace exactly.
void expect_disjoint(std::initializer_list<const Tensor*> outputs,
                     std::initializer_list<const Tensor*> inputs);

// `input`, or null where `output` is exactly it.
inline const Tensor* unless_replaced(const Tensor& input, const Tensor& output) {
  return input.is_same_view(output) ? nullptr : &input;
}

}  // namespace seamops
