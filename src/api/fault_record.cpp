#include "api/fault_record.h"

#include <new>
#include <utility>

#include "api/boundary.h"
#include "core/error.h"
#include "runtime/mapped_memory.h"
#include "seamops/runtime/device.h"

using namespace seamops;

namespace {

thread_local int32_t deferred = 0;

}  // namespace

bool api::faults_are_deferred() { return deferred != 0; }

int32_t seamops_defer_faults(int32_t on) { return std::exchange(deferred, on); }

void api::raise_no_gpu_back_end() {
  throw Error(
      SEAMOPS_DEVICE_ERROR,
      "this build of seamops has no GPU back end; build it again with nvcc or ROCm installed");
}

seamops_status seamops_fault_record_create(seamops_device device, seamops_fault_record** record) {
  return api::guarded("fault_record_create", [&] {
    if (record == nullptr) refuse("record is NULL, expected a place for the result");
    if (device < 0)
      refuse("device is ", device, ", expected a GPU's index: CPU calls need no record");
    if constexpr (runtime::kHasGpu) {
      const runtime::DeviceGuard guard(device);
      void* memory = runtime::allocate_mapped(sizeof(seamops_fault_record));
      *record = new (memory) seamops_fault_record{{}, device};
    } else {
      api::raise_no_gpu_back_end();
    }
  });
}

void seamops_fault_record_destroy([[maybe_unused]] seamops_fault_record* record) {
  if constexpr (runtime::kHasGpu) {
    if (record != nullptr) runtime::free_mapped(record);
  }
}

seamops_status seamops_fault_record_take(seamops_fault_record* record, seamops_fault* fault) {
  return api::guarded("fault_record_take", [&] {
    if (record == nullptr) refuse("record is NULL, expected a fault record");
    raise_recorded_fault(record->cell, fault);
  });
}
