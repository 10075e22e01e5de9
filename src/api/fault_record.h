#pragma once

#include "core/fault.h"

// Lives in mapped memory.
struct seamops_fault_record {
  seamops::FaultCell cell;
  seamops_device device;
};

namespace seamops::api {

bool faults_are_deferred();

[[noreturn]] void raise_no_gpu_back_end();

}  // namespace seamops::api
