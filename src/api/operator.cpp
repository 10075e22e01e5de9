#include "api/operator.h"

#include <cstdint>

namespace seamops::api {

void expect_workspace(const void* workspace, size_t given_bytes, size_t needed_bytes) {
  if (needed_bytes == 0) return;
  if (workspace == nullptr || given_bytes < needed_bytes) {
    refuse("workspace has ", workspace == nullptr ? 0 : given_bytes, " bytes, expected ",
           needed_bytes);
  }
  if (reinterpret_cast<uintptr_t>(workspace) % 16 != 0) {
    refuse("workspace has address ", workspace, ", expected a multiple of 16");
  }
}

FaultCell& ready_fault_cell(seamops_fault_record* record, const runtime::Stream& stream) {
  if (record == nullptr) refuse("faults is NULL, expected a fault record for a GPU call");
  if (record->device != stream.device()) {
    refuse("faults is for ", DeviceName{record->device}, ", expected ",
           DeviceName{stream.device()});
  }
  if constexpr (runtime::kHasGpu) {
    if (record->cell.is_ready() && !faults_are_deferred() && !stream.is_capturing())
      raise_recorded_fault(record->cell);
  }
  return record->cell;
}

}  // namespace seamops::api
