// A C operator, called with what PyTorch supplies.
#pragma once

#include <string_view>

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

// On PyTorch's current stream, with a workspace from its allocator. Throws if the call fails.
SEAMOPS_API void run(const Operator& op, const void* args, seamops_device device);

// Null if none has that name.
SEAMOPS_API const Operator* find_operator(std::string_view name);

}  // namespace seamops::binding
