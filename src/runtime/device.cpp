#include "runtime/device.h"

#include <mutex>
#include <vector>

#include "core/error.h"
#include "runtime/status.h"

namespace seamops::runtime {
namespace {

Inventory take_inventory() {
  int count = 0;
  const vendor::Status status = SEAMOPS_VENDOR(GetDeviceCount)(&count);
  if (status != SEAMOPS_VENDOR(Success)) return {0, explain(status)};
  return {count, count == 0 ? "no GPU is visible" : ""};
}

Device query_device(int index) {
  vendor::DeviceProperties properties{};
  check(SEAMOPS_VENDOR(GetDeviceProperties)(&properties, index), "reading a GPU's properties");
  return {properties.name, vendor::nvidia_architecture(properties), properties.multiProcessorCount,
          vendor::max_shared_bytes(properties)};
}

void expect_device(int index) {
  const auto& [count, why_none] = inventory();
  if (index >= 0 && index < count) return;
  throw Error(SEAMOPS_DEVICE_ERROR,
              concat("there is no gpu:", index, ": ",
                     count == 0 ? why_none : concat("this machine shows ", count)));
}

}  // namespace

const Inventory& inventory() {
  static const Inventory inventory = take_inventory();
  return inventory;
}

const Device& device(int index) {
  struct Entry {
    std::once_flag queried;
    Device device;
  };
  expect_device(index);
  static std::vector<Entry> entries(inventory().count);
  Entry& entry = entries[index];
  std::call_once(entry.queried, [&] { entry.device = query_device(index); });
  return entry.device;
}

DeviceGuard::DeviceGuard(int index) : index_(index) {
  expect_device(index);
  check(SEAMOPS_VENDOR(GetDevice)(&previous_), "asking for the current GPU");
  if (previous_ != index_) check(SEAMOPS_VENDOR(SetDevice)(index_), "switching GPUs");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != index_) static_cast<void>(SEAMOPS_VENDOR(SetDevice)(previous_));
}

}  // namespace seamops::runtime
