// The pieces of JSON that traces need, whatever the program's locale.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace seamops::json {

std::string text(std::string_view value);

// What is not finite becomes the text "inf", "-inf" or "nan".
std::string real(double value);

std::string list(std::span<const int64_t> values);

class Object {
 public:
  // `value` is JSON already.
  Object& add(std::string_view key, std::string_view value);
  Object& add(std::string_view key, int64_t value) { return add(key, std::to_string(value)); }

  std::string str() const { return '{' + members_ + '}'; }

 private:
  std::string members_;
};

}  // namespace seamops::json
