// Memory between the host and a GPU: mapped at the same address on both, or copied.
#pragma once

#include <cstddef>

#include "seamops/runtime/stream.h"

namespace seamops::runtime {

// Works during graph capture too.
void* allocate_mapped(size_t bytes);
void free_mapped(void* memory) noexcept;

// Where the current GPU sees this host address, or null if it is not pinned.
void* address_on_gpu(const void* host) noexcept;

// Waits for the stream.
void copy_to_host(void* host, const void* gpu, size_t bytes, const Stream& stream);

}  // namespace seamops::runtime
