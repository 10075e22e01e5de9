// Registers every operator with PyTorch. CMake generates their list from the families' signature.h.
#include "ops/operators.h"

#include "registration.h"

#define SEAMOPS_BIND(name, space)                                                                 \
  static const auto name##_registration =                                                         \
      seamops::binding::register_operator<seamops_##name##_args, seamops::space::kSignature,      \
                                          seamops_##name##_init, seamops_##name##_workspace_size, \
                                          seamops_##name>();

SEAMOPS_OPERATORS(SEAMOPS_BIND)
