// Turns the vendor runtime's failures into errors.
#pragma once

#include <string>

#include "runtime/vendor.h"

namespace seamops::runtime {

// The vendor's text, and what to do about it where that is known. Clears the runtime's last error.
std::string explain(vendor::Status status);

[[noreturn]] void raise_device_error(vendor::Status status, const char* doing);

inline void check(vendor::Status status, const char* doing) {
  if (status != SEAMOPS_VENDOR(Success)) raise_device_error(status, doing);
}

}  // namespace seamops::runtime
