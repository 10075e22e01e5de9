// State that each device has one of.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "runtime/status.h"

namespace seamops::runtime {

inline constexpr int kMaxDevices = 127;  // c10's index is an int8

// Made as `State(device)` at first use. It is never destroyed: a static object's destructor may
// still need it, and at exit the vendor's runtime may be gone.
template <class State>
State& per_device(int device) {
  static std::array<std::atomic<State*>, kMaxDevices> states{};
  static std::mutex mutex;
  expect_device(device);
  std::atomic<State*>& state = states[device];
  if (state == nullptr) {
    const std::lock_guard lock(mutex);
    if (state == nullptr) state = new State(device);
  }
  return *state;
}

}  // namespace seamops::runtime
