// The library's one exception. The C API turns it into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "seamops/core.h"

namespace seamops {

class Error : public std::runtime_error {
 public:
  Error(seamops_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  seamops_status status() const { return status_; }

 private:
  seamops_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Refuses a bad argument. Give its name, what came and what was expected; the C API adds the
// operator's name.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw Error(SEAMOPS_BAD_ARGUMENT, concat(parts...));
}

}  // namespace seamops
