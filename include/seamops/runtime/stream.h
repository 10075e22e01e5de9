// Streams. A Stream is a value that names one, and owns nothing.
#pragma once

#include "seamops/runtime/device.h"

namespace seamops::runtime {

class Event;

class SEAMOPS_API Stream {
 public:
  // The vendor's null stream.
  static Stream default_on(int device = current_device());

  // This thread's, which starts as the default.
  static Stream current(int device = current_device());

  // Each device and priority has 32, which are handed out in turn and live as long as the process.
  // They do not wait for the default stream. The lower the priority's number, the sooner its
  // kernels run; it is clamped to the device's range.
  static Stream from_pool(int priority = 0, int device = current_device());

  // One that the caller made on that device, and keeps alive.
  static Stream external(NativeStream native, int device) { return {native, device}; }

  int device() const { return device_; }
  NativeStream native() const { return native_; }
  int priority() const;

  // Whether work put on it now goes into a graph.
  bool is_capturing() const;

  bool is_done() const;
  void synchronize() const;

  // Holds back this stream's later work, but not the host, until the event's latest record is
  // reached, or until what `other` has been given so far is done. They may be on any device.
  void wait(const Event& event) const;
  void wait(const Stream& other) const;

  // For this thread and the stream's own device, which need not be the current one.
  void make_current() const;

  friend bool operator==(const Stream& a, const Stream& b) {
    return a.native_ == b.native_ && a.device_ == b.device_;
  }
  friend bool operator!=(const Stream& a, const Stream& b) { return !(a == b); }

 private:
  Stream(NativeStream native, int device) : native_(native), device_(device) {}

  NativeStream native_;
  int device_;
};

// Makes a stream and its device current, and at the end of its scope those that were before.
class SEAMOPS_API StreamGuard {
 public:
  explicit StreamGuard(const Stream& stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  DeviceGuard device_;
  Stream replaced_;
};

}  // namespace seamops::runtime
