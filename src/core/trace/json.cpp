#include "core/trace/json.h"

#include <array>
#include <charconv>
#include <cmath>

namespace seamops::json {

std::string text(std::string_view value) {
  std::string quoted = "\"";
  for (const char letter : value) {
    if (static_cast<unsigned char>(letter) < ' ') {
      quoted += {'\\', 'u', '0', '0', "01"[letter / 16], "0123456789abcdef"[letter % 16]};
    } else {
      if (letter == '"' || letter == '\\') quoted += '\\';
      quoted += letter;
    }
  }
  return quoted + '"';
}

std::string real(double value) {
  if (std::isnan(value)) return text("nan");
  if (std::isinf(value)) return text(value > 0 ? "inf" : "-inf");
  std::array<char, 32> buffer{};
  const std::string digits(buffer.begin(), std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  // Readers would take "-0" for an integer, and lose its sign.
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

std::string list(std::span<const int64_t> values) {
  std::string items;
  for (const int64_t value : values)
    items.append(items.empty() ? "" : ",").append(std::to_string(value));
  return '[' + items + ']';
}

Object& Object::add(std::string_view key, std::string_view value) {
  members_.append(members_.empty() ? "" : ",").append(text(key)).append(":").append(value);
  return *this;
}

}  // namespace seamops::json
