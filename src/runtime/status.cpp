#include "runtime/status.h"

#include "core/error.h"

namespace seamops::runtime {

bool succeeded(vendor::Status status) noexcept {
  if (status == SEAMOPS_VENDOR(Success)) return true;
  static_cast<void>(SEAMOPS_VENDOR(GetLastError)());
  return false;
}

vendor::Status answered(vendor::Status status, bool& done) noexcept {
  done = succeeded(status);
  return status == SEAMOPS_VENDOR(ErrorNotReady) ? SEAMOPS_VENDOR(Success) : status;
}

std::string explain(vendor::Status status) {
  if (status == SEAMOPS_VENDOR(ErrorInsufficientDriver)) {
    int driver = 0;
    succeeded(SEAMOPS_VENDOR(DriverGetVersion)(&driver));
    if (driver == 0) return concat("no ", vendor::kName, " driver is installed");
    return concat("the driver (version ", driver, ") is too old for this build, which uses ",
                  vendor::kName, ' ', SEAMOPS_GPU_TOOLKIT);
  }
  std::string text = SEAMOPS_VENDOR(GetErrorString)(status);
  if (!vendor::lacks_kernel_image(status)) return text;
  return concat(text, ": seamops was built for ", SEAMOPS_GPU_ARCHITECTURES,
                ", not for this card; build it again on this machine");
}

void raise_vendor_error(int code, const char* call, const char* file, int line) {
  const auto status = static_cast<vendor::Status>(code);
  succeeded(status);
  throw Error(SEAMOPS_DEVICE_ERROR,
              concat(explain(status), " (", SEAMOPS_VENDOR(GetErrorName)(status), " from ", call,
                     " at ", file, ':', line, ')'),
              code);
}

}  // namespace seamops::runtime
