// Noting a fault from a kernel.
#pragma once

#include "core/fault.h"
#include "runtime/vendor.h"

namespace seamops::gpu {

// The first fault stays. Calls run in stream order, so it is one of the earliest faulting call's.
SEAMOPS_DEVICE void record(const FaultSink& sink, const Fault& fault) {
  volatile uint32_t& state = sink.cell->state;
  // The plain read spares the bus an atomic for each of many bad values.
  if (state != FaultCell::kEmpty) return;
  if (vendor::compare_and_swap_mapped(&sink.cell->state, FaultCell::kEmpty, FaultCell::kClaimed) !=
      FaultCell::kEmpty) {
    return;
  }
  sink.cell->rules = sink.rules;
  sink.cell->fault = fault;
  __threadfence_system();
  state = FaultCell::kReady;
}

}  // namespace seamops::gpu
