// Events: points in a stream that the host or another stream can wait for.
#pragma once

#include <utility>

#include "seamops/runtime/stream.h"

namespace seamops::runtime {

// It is made on the device of its first record. Until then it needs no GPU, and counts as done.
class SEAMOPS_API Event {
 public:
  enum Flags : unsigned {
    kTiming = 1,
    kBlockingSync = 2,  // `synchronize` sleeps, where it would spin
    kInterprocess = 4,
  };

  explicit Event(unsigned flags = 0) noexcept : flags_(flags) {}
  ~Event();
  Event(Event&& other) noexcept : flags_(other.flags_) { swap(other); }
  Event& operator=(Event&& other) noexcept {
    Event(std::move(other)).swap(*this);
    return *this;
  }

  // Takes over one that the caller made, or opened from another process.
  static Event adopt(NativeEvent native, int device, unsigned flags = 0) noexcept;

  // Makes it now, unless that is done, for a caller who needs `native()` before a record.
  void create(int device);

  unsigned flags() const { return flags_; }
  int device() const { return device_; }          // -1 until it is made
  NativeEvent native() const { return native_; }  // null until it is made

  // Every record must be on the same device.
  void record(const Stream& stream = Stream::current());

  bool is_done() const;
  void synchronize() const;

  // Both need kTiming, and to be recorded and done.
  float milliseconds_until(const Event& end) const;

 private:
  void swap(Event& other) noexcept {
    std::swap(native_, other.native_);
    std::swap(device_, other.device_);
    std::swap(flags_, other.flags_);
  }

  NativeEvent native_ = nullptr;
  int device_ = -1;
  unsigned flags_;
};

}  // namespace seamops::runtime
