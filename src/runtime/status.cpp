#include "runtime/status.h"

#include "core/error.h"

namespace seamops::runtime {

std::string explain(vendor::Status status) {
  static_cast<void>(SEAMOPS_VENDOR(GetLastError)());
  if (status == SEAMOPS_VENDOR(ErrorInsufficientDriver)) {
    int driver = 0;
    static_cast<void>(SEAMOPS_VENDOR(DriverGetVersion)(&driver));
    if (driver == 0) return concat("no ", vendor::kName, " driver is installed");
    return concat("the driver (version ", driver, ") is too old for this build, which uses ",
                  vendor::kName, ' ', SEAMOPS_GPU_TOOLKIT);
  }
  std::string text = SEAMOPS_VENDOR(GetErrorString)(status);
  if (status != vendor::kNoKernelImage) return text;
  return concat(text, ": seamops was built for ", SEAMOPS_GPU_ARCHITECTURES,
                ", not for this card; build it again on this machine");
}

void raise_device_error(vendor::Status status, const char* doing) {
  throw Error(SEAMOPS_DEVICE_ERROR,
              concat(vendor::kName, " failed while ", doing, ": ", explain(status)));
}

}  // namespace seamops::runtime
