// The numbers, lists and texts of call.h. Past the end, all are zero or empty.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

namespace seamops::encoded {

class Reader {
 public:
  explicit Reader(std::span<const uint8_t> bytes) : rest_(bytes) {}

  int64_t number() {
    const auto small = raw<int16_t>();
    return small == INT16_MIN ? raw<int64_t>() : small;
  }

  std::vector<int64_t> list() {
    std::vector<int64_t> numbers(std::clamp<int64_t>(number(), 0, kLongestList));
    for (int64_t& each : numbers) each = number();
    return numbers;
  }

  std::span<const uint8_t> text() { return take(std::max<int64_t>(number(), 0)); }

 private:
  static constexpr int64_t kLongestList = 256;

  std::span<const uint8_t> take(size_t count) {
    const auto taken = rest_.first(std::min(count, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }

  template <class Value>
  Value raw() {
    Value value = 0;
    if (const auto bytes = take(sizeof value); !bytes.empty())
      std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::span<const uint8_t> rest_;
};

}  // namespace seamops::encoded
