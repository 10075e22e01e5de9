#include "seamops/runtime/device.h"

#include <algorithm>

#include "core/error.h"
#include "runtime/per_device.h"
#include "runtime/status.h"

namespace seamops::runtime {
namespace {

struct Inventory {
  int count;
  std::string why_none;
};

Inventory take_inventory() {
  int count = 0;
  const vendor::Status status = SEAMOPS_VENDOR(GetDeviceCount)(&count);
  if (!succeeded(status)) return {0, explain(status)};
  return {std::min(count, kMaxDevices), count == 0 ? "no GPU is visible" : ""};
}

const Inventory& inventory() {
  static const Inventory& inventory = *new Inventory(take_inventory());  // see per_device
  return inventory;
}

struct QueriedProperties : DeviceProperties {
  explicit QueriedProperties(int device) : DeviceProperties() {
    vendor::DeviceProperties native{};
    SEAMOPS_CHECK(SEAMOPS_VENDOR(GetDeviceProperties)(&native, device));
    name = native.name;
    nvidia_architecture = vendor::nvidia_architecture(native);
    multiprocessors = native.multiProcessorCount;
    warp_size = native.warpSize;
    memory_bytes = native.totalGlobalMem;
    max_shared_bytes = vendor::max_shared_bytes(native);
  }
};

}  // namespace

int device_count() noexcept { return inventory().count; }

const std::string& why_no_devices() { return inventory().why_none; }

void expect_device(int device) {
  const auto& [count, why_none] = inventory();
  if (device >= 0 && device < count) return;
  throw Error(SEAMOPS_DEVICE_ERROR,
              concat("there is no gpu:", device, ": ",
                     count == 0 ? why_none : concat("this machine shows ", count)));
}

const DeviceProperties& properties(int device) { return per_device<QueriedProperties>(device); }

bool can_access_peer(int device, int peer) {
  expect_device(device);
  expect_device(peer);
  int can = 0;
  SEAMOPS_CHECK(SEAMOPS_VENDOR(DeviceCanAccessPeer)(&can, device, peer));
  return can != 0;
}

int current_device() {
  expect_device(0);
  int device = 0;
  SEAMOPS_CHECK(SEAMOPS_VENDOR(GetDevice)(&device));
  return device;
}

void set_current_device(int device) {
  expect_device(device);
  SEAMOPS_CHECK(SEAMOPS_VENDOR(SetDevice)(device));
}

void synchronize(int device) {
  const DeviceGuard guard(device);
  SEAMOPS_CHECK(SEAMOPS_VENDOR(DeviceSynchronize)());
}

DeviceGuard::DeviceGuard(int device) : original_((expect_device(device), current_device())) {
  if (device != original_) set_current_device(device);
}

DeviceGuard::~DeviceGuard() {
  // Setting a device starts a context on it, so it is done only where something changed.
  int device = original_;
  succeeded(SEAMOPS_VENDOR(GetDevice)(&device));
  if (device != original_) succeeded(SEAMOPS_VENDOR(SetDevice)(original_));
}

}  // namespace seamops::runtime
