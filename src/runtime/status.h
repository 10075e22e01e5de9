// Reading the vendor runtime's statuses.
#pragma once

#include <string>

#include "runtime/vendor.h"
#include "seamops/runtime/check.h"

namespace seamops::runtime {

// Whether a call whose failure is no error succeeded. The runtime would otherwise keep the failure
// as its last error, for an unrelated check to find.
bool succeeded(vendor::Status status) noexcept;

// Of a query: success, with `done` false, where the answer was "not yet".
vendor::Status answered(vendor::Status status, bool& done) noexcept;

// The vendor's text, and what to do about it where that is known.
std::string explain(vendor::Status status);

// Raises an error that names the cause if there is no such GPU.
void expect_device(int device);

}  // namespace seamops::runtime
