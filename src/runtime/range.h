// Marks a call for profilers, as an NVTX or ROCTX range.
#pragma once

#include "seamops/runtime/native.h"

namespace seamops::runtime {

void push_range(const char* name) noexcept;
void pop_range() noexcept;

class Range {
 public:
  explicit Range([[maybe_unused]] const char* name) {
    if constexpr (kHasGpu) push_range(name);
  }
  ~Range() {
    if constexpr (kHasGpu) pop_range();
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
};

}  // namespace seamops::runtime
