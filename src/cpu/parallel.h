// Splits a loop over the host program's threads, or OpenMP's.
#pragma once

#include <cstdint>

#include "seamops/core.h"

namespace seamops::cpu {

void run_in_parallel(int64_t count, int64_t bytes_each, seamops_range_task task, void* context);

// Calls `body(begin, end)`, which must not throw, on ranges that cover [0, count). `bytes_each` is
// about what one item moves; it decides whether more threads pay.
template <class Body>
void parallel_for(int64_t count, int64_t bytes_each, Body body) {
  const auto task = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  run_in_parallel(count, bytes_each, task, &body);
}

}  // namespace seamops::cpu
