// Offers a C operator as torch.ops.seamops.<name>. The schema and the unboxing both follow the
// operator's field list. Like the C function, the op writes into outputs that the caller made.
#pragma once

#include <torch/csrc/stable/library.h>

#include "core/signature.h"
#include "seamops/core.h"

namespace seamops::binding {

// The C functions, with the argument struct's type erased.
struct Operator {
  const Signature& signature;
  void (*init)(void* args, size_t struct_size);
  seamops_status (*workspace_size)(const void* args, size_t* bytes);
  seamops_status (*call)(const void* args, void* workspace, size_t bytes, void* stream,
                         seamops_fault_record* faults);
};

inline constexpr size_t kMaxFields = 40;

using BoxedKernel = void (*)(StableIValue* stack, uint64_t arguments, uint64_t results);

void run_boxed(const Operator& op, StableIValue* stack);

// Keeps the op registered while it lives.
class Registration {
 public:
  Registration(const Signature& signature, BoxedKernel kernel);

 private:
  torch::stable::detail::StableLibrary schema_;
  torch::stable::detail::StableLibrary cpu_;
  torch::stable::detail::StableLibrary gpu_;
};

template <class Args, const Signature& kSignature, auto kInit, auto kWorkspaceSize, auto kCall>
void boxed_kernel(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  static_assert(kSignature.fields.size() <= kMaxFields);
  static constexpr Operator kOperator{
      kSignature, [](void* args, size_t size) { kInit(static_cast<Args*>(args), size); },
      [](const void* args, size_t* bytes) {
        return kWorkspaceSize(static_cast<const Args*>(args), bytes);
      },
      [](const void* args, void* workspace, size_t bytes, void* stream,
         seamops_fault_record* faults) {
        return kCall(static_cast<const Args*>(args), workspace, bytes, stream, faults);
      }};
  run_boxed(kOperator, stack);
}

}  // namespace seamops::binding

#define SEAMOPS_BIND_OPERATOR(name, signature)                                                \
  static const seamops::binding::Registration name##_registration(                            \
      signature,                                                                              \
      seamops::binding::boxed_kernel<seamops_##name##_args, signature, seamops_##name##_init, \
                                     seamops_##name##_workspace_size, seamops_##name>)
