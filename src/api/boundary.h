// Where exceptions stop, and become a status and this thread's last error.
#pragma once

#include "seamops/core.h"

namespace seamops::api {

// Call inside a catch block.
seamops_status report_current_exception(const char* function) noexcept;

template <class Body>
seamops_status guarded(const char* function, Body body) noexcept {
  try {
    body();
    return SEAMOPS_OK;
  } catch (...) {
    return report_current_exception(function);
  }
}

}  // namespace seamops::api
