#include "api/boundary.h"

#include <array>
#include <cstdio>
#include <exception>

#include "core/error.h"

namespace seamops::api {
namespace {

// A fixed buffer, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error{};

seamops_status report(seamops_status status, const char* function, const char* message) {
  // A fault names its own operator, which may be an earlier call's.
  const bool named = status == SEAMOPS_FAULT;
  static_cast<void>(std::snprintf(last_error.data(), last_error.size(), "%s%s%s",
                                  named ? "" : function, named ? "" : ": ", message));
  return status;
}

}  // namespace

seamops_status report_current_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), function, error.what());
  } catch (const std::exception& error) {
    return report(SEAMOPS_INTERNAL_ERROR, function, error.what());
  } catch (...) {
    return report(SEAMOPS_INTERNAL_ERROR, function, "unknown exception");
  }
}

}  // namespace seamops::api

const char* seamops_last_error() { return seamops::api::last_error.data(); }
