#include "runtime/stream.h"

#include "runtime/status.h"

namespace seamops::runtime {

bool Stream::is_capturing() const {
  auto capture = SEAMOPS_VENDOR(StreamCaptureStatusNone);
  check(SEAMOPS_VENDOR(StreamIsCapturing)(static_cast<vendor::Stream>(handle), &capture),
        "asking whether a stream is being captured");
  return capture != SEAMOPS_VENDOR(StreamCaptureStatusNone);
}

}  // namespace seamops::runtime
