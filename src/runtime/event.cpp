#include "seamops/runtime/event.h"

#include "core/error.h"
#include "runtime/status.h"

namespace seamops::runtime {

Event::~Event() {
  if (native_ != nullptr) succeeded(SEAMOPS_VENDOR(EventDestroy)(native_));
}

Event Event::adopt(NativeEvent native, int device, unsigned flags) noexcept {
  Event event(flags);
  event.native_ = native;
  event.device_ = device;
  return event;
}

void Event::create(int device) {
  if (native_ != nullptr) return;
  const unsigned flags = ((flags_ & kTiming) != 0 ? 0 : SEAMOPS_VENDOR(EventDisableTiming)) |
                         ((flags_ & kBlockingSync) != 0 ? SEAMOPS_VENDOR(EventBlockingSync) : 0) |
                         ((flags_ & kInterprocess) != 0 ? SEAMOPS_VENDOR(EventInterprocess) : 0);
  const DeviceGuard guard(device);
  NativeEvent made = nullptr;
  SEAMOPS_CHECK(SEAMOPS_VENDOR(EventCreateWithFlags)(&made, flags));
  native_ = made;
  device_ = device;
}

void Event::record(const Stream& stream) {
  create(stream.device());
  if (stream.device() != device_) {
    refuse("the stream is on gpu:", stream.device(), ", expected gpu:", device_, " like the event");
  }
  const DeviceGuard guard(device_);
  SEAMOPS_CHECK(SEAMOPS_VENDOR(EventRecord)(native_, stream.native()));
}

bool Event::is_done() const {
  bool done = true;
  if (native_ != nullptr) SEAMOPS_CHECK(answered(SEAMOPS_VENDOR(EventQuery)(native_), done));
  return done;
}

void Event::synchronize() const {
  if (native_ != nullptr) SEAMOPS_CHECK(SEAMOPS_VENDOR(EventSynchronize)(native_));
}

float Event::milliseconds_until(const Event& end) const {
  if ((flags_ & end.flags_ & kTiming) == 0) refuse("both events must be made with timing");
  if (native_ == nullptr || end.native_ == nullptr) refuse("both events must be recorded");
  if (!is_done() || !end.is_done()) refuse("both events must be done: synchronize them first");
  const DeviceGuard guard(device_);
  float milliseconds = 0;
  SEAMOPS_CHECK(SEAMOPS_VENDOR(EventElapsedTime)(&milliseconds, native_, end.native_));
  return milliseconds;
}

}  // namespace seamops::runtime
