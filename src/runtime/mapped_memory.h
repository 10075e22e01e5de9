// Host memory that GPUs reach at the same address.
#pragma once

#include <cstddef>

namespace seamops::runtime {

// Works during graph capture too.
void* allocate_mapped(size_t bytes);
void free_mapped(void* memory) noexcept;

}  // namespace seamops::runtime
