// Turns the dispatcher's stack into an operator's C struct.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "host.h"
#include "registration.h"

namespace seamops::binding {

class BoxedArguments {
 public:
  // Takes over everything on the stack, even if it then refuses an argument.
  BoxedArguments(const Operator& op, const StableIValue* stack);

  const void* c_struct() const { return struct_.data(); }

  // A GPU if any tensor is on one. The library checks that they agree.
  seamops_device device() const {
    seamops_device device = SEAMOPS_CPU;
    for (size_t i = 0; i < tensor_count_ && device == SEAMOPS_CPU; ++i) device = tensors_[i].device;
    return device;
  }

 private:
  void take(const Field& field, StableIValue boxed);
  const seamops_tensor* take_tensor(const Field& field, AtenTensorHandle handle);
  int32_t take_choice(const Field& field, StringHandle handle);
  seamops_dtype take_dtype(const Field& field, int32_t torch_dtype);

  // Keeps the first error. It is raised only once every argument is owned here, so none leaks.
  void note(const Field& field, const std::string& problem);

  alignas(8) std::array<char, 16 * kMaxFields> struct_;
  std::array<seamops_tensor, kMaxFields> tensors_;
  std::array<OwnedTensor, kMaxFields> owners_;
  size_t tensor_count_ = 0;
  std::vector<std::vector<int64_t>> lists_;
  std::string problem_;
};

}  // namespace seamops::binding
