// A kind of device and an index, where -1 stands for the current one.
#pragma once

#include <c10/core/DeviceType.h>

#include <charconv>
#include <functional>
#include <string_view>

namespace c10 {
inline namespace seamops_compat {

using DeviceIndex = int8_t;

struct Device final {
  using Type = DeviceType;

  Device(DeviceType type, DeviceIndex index = -1) : type_(type), index_(index) {}

  // From "cuda" or "cuda:1".
  Device(const std::string& text) {
    TORCH_CHECK(!text.empty(), "Device string must not be empty");
    const size_t colon = text.find(':');
    if (colon != std::string::npos) {
      const std::string_view digits = std::string_view(text).substr(colon + 1);
      std::from_chars(digits.data(), digits.data() + digits.size(), index_);
      TORCH_CHECK(index_ >= 0 && std::to_string(index_) == digits, "Invalid device string: '", text,
                  "'");
    }
    while (isValidDeviceType(type_) && DeviceTypeName(type_, true) != text.substr(0, colon)) {
      type_ = static_cast<DeviceType>(static_cast<int>(type_) + 1);
    }
    TORCH_CHECK(isValidDeviceType(type_),
                "Expected a device type, such as cpu or cuda, at start of device string: ", text);
  }

  bool operator==(const Device& other) const noexcept {
    return type_ == other.type_ && index_ == other.index_;
  }
  bool operator!=(const Device& other) const noexcept { return !(*this == other); }

  DeviceType type() const noexcept { return type_; }
  DeviceIndex index() const noexcept { return index_; }
  bool has_index() const noexcept { return index_ != -1; }
  void set_index(DeviceIndex index) { index_ = index; }

  bool is_cpu() const noexcept { return type_ == kCPU; }
  bool is_cuda() const noexcept { return type_ == kCUDA; }
  bool is_hip() const noexcept { return type_ == kHIP; }
  bool is_meta() const noexcept { return type_ == kMeta; }
  bool is_mps() const noexcept { return type_ == kMPS; }
  bool is_xla() const noexcept { return type_ == kXLA; }
  bool is_xpu() const noexcept { return type_ == kXPU; }
  bool is_privateuseone() const noexcept { return type_ == kPrivateUse1; }

  std::string str() const {
    return DeviceTypeName(type_, true) + (has_index() ? ':' + std::to_string(index_) : "");
  }

 private:
  DeviceType type_ = kCPU;
  DeviceIndex index_ = -1;
};

inline std::ostream& operator<<(std::ostream& out, const Device& device) {
  return out << device.str();
}

}  // namespace seamops_compat
}  // namespace c10

template <>
struct std::hash<c10::Device> {
  size_t operator()(c10::Device value) const noexcept {
    return static_cast<size_t>(value.type()) << 16 | static_cast<uint8_t>(value.index());
  }
};
