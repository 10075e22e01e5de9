// An event that names no back end. Only a GPU's can be recorded.
#pragma once

#include <c10/core/Stream.h>

namespace c10 {
inline namespace seamops_compat {

enum class EventFlag : uint8_t {
  PYTORCH_DEFAULT = 0,
  TIMING = seamops_runtime::Event::kTiming,
  BLOCKING = seamops_runtime::Event::kBlockingSync,
  INTERPROCESS = seamops_runtime::Event::kInterprocess,
  BACKEND_DEFAULT = TIMING,  // its name in PyTorch 2.11
  INVALID = 0xff,
};

constexpr EventFlag operator|(EventFlag first, EventFlag second) {
  return static_cast<EventFlag>(static_cast<unsigned>(first) | static_cast<unsigned>(second));
}
constexpr bool operator&(EventFlag flags, EventFlag wanted) {
  return (static_cast<unsigned>(flags) & static_cast<unsigned>(wanted)) != 0;
}

// As both of c10's events word it.
inline float milliseconds_between(const seamops_runtime::Event& start,
                                  const seamops_runtime::Event& end) {
  TORCH_CHECK_VALUE(start.flags() & end.flags() & seamops_runtime::Event::kTiming,
                    "Both events must be created with argument 'enable_timing=True'.");
  TORCH_CHECK_VALUE(start.native() != nullptr && end.native() != nullptr,
                    "Both events must be recorded before calculating elapsed time.");
  return with_c10_errors([&] { return start.milliseconds_until(end); });
}

struct Event final {
  Event(DeviceType type, EventFlag flag = EventFlag::PYTORCH_DEFAULT)
      : event_(static_cast<unsigned>(flag)), type_(type), flag_(flag) {}

  Device device() const noexcept { return {type_, device_index()}; }
  DeviceType device_type() const noexcept { return type_; }
  DeviceIndex device_index() const noexcept { return static_cast<DeviceIndex>(event_.device()); }
  EventFlag flag() const noexcept { return flag_; }
  bool was_marked_for_recording() const noexcept { return event_.native() != nullptr; }
  void* eventId() const { return event_.native(); }

  void record(const Stream& stream) {
    TORCH_CHECK(stream.device_type() == type_, "The event is for ", type_, ", but the stream for ",
                stream.device_type());
    TORCH_CHECK(!(flag_ & EventFlag::TIMING && flag_ & EventFlag::INTERPROCESS),
                "An event that other processes share cannot be timed");
    with_c10_errors([&] { event_.record(stream.to_seamops()); });
  }
  void recordOnce(const Stream& stream) {
    if (!was_marked_for_recording()) record(stream);
  }
  void block(const Stream& stream) const {
    if (was_marked_for_recording()) with_c10_errors([&] { stream.to_seamops().wait(event_); });
  }

  bool query() const {
    return with_c10_errors([&] { return event_.is_done(); });
  }
  void synchronize() const {
    with_c10_errors([&] { event_.synchronize(); });
  }
  double elapsedTime(const Event& end) const { return milliseconds_between(event_, end.event_); }

 private:
  seamops_runtime::Event event_;
  DeviceType type_;
  EventFlag flag_;
};

}  // namespace seamops_compat
}  // namespace c10
