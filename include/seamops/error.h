// The one exception of seamops' C++ runtime. The C API turns it into a status and a message.
#pragma once

#include <stdexcept>
#include <string>

#include "seamops/core.h"

namespace seamops {

class SEAMOPS_API Error : public std::runtime_error {
 public:
  Error(seamops_status status, const std::string& message, int vendor_code = 0)
      : std::runtime_error(message), status_(status), vendor_code_(vendor_code) {}

  seamops_status status() const { return status_; }

  // The cudaError_t or hipError_t, or 0 if the vendor's runtime did not fail.
  int vendor_code() const { return vendor_code_; }

 private:
  seamops_status status_;
  int vendor_code_;
};

}  // namespace seamops
