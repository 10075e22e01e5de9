// Host memory that GPUs reach at the same address.
#pragma once

#include <cstddef>

namespace seamops::runtime {

// Works during graph capture too.
void* allocate_mapped(size_t bytes);
void free_mapped(void* memory) noexcept;

// Where the current GPU sees this host address, or null if it is not pinned.
void* address_on_gpu(const void* host) noexcept;

}  // namespace seamops::runtime
