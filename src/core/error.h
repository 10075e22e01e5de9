// Wording and raising errors.
#pragma once

#include <sstream>
#include <string>

#include "seamops/error.h"

namespace seamops {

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
