#pragma once

#include "runtime/status.h"

namespace seamops::runtime {

// While any thread captures a graph, the vendor forbids allocation unless the caller relaxes that.
class RelaxedCapture {
 public:
  RelaxedCapture() { SEAMOPS_CHECK(SEAMOPS_VENDOR(ThreadExchangeStreamCaptureMode)(&mode_)); }
  ~RelaxedCapture() { succeeded(SEAMOPS_VENDOR(ThreadExchangeStreamCaptureMode)(&mode_)); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  SEAMOPS_VENDOR(StreamCaptureMode) mode_ = SEAMOPS_VENDOR(StreamCaptureModeRelaxed);
};

}  // namespace seamops::runtime
