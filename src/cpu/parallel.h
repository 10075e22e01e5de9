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

// Calls `body(i)` for each i, with each thread's share spread over the whole range: for work that
// gathers at one end.
template <class Body>
void parallel_for_interleaved(int64_t count, int64_t bytes_each, Body body) {
  constexpr int64_t kPeriod = 1024;
  const int64_t period = count < kPeriod ? count : kPeriod;
  parallel_for(period, (count / kPeriod + 1) * bytes_each, [&](int64_t begin, int64_t end) {
    for (int64_t first = 0; first < count; first += period) {
      for (int64_t i = first + begin; i < first + end && i < count; ++i) body(i);
    }
  });
}

}  // namespace seamops::cpu
