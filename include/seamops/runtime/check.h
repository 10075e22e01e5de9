// Turns a failed call of the vendor's runtime into an Error.
#pragma once

#include "seamops/error.h"

namespace seamops::runtime {

[[noreturn]] SEAMOPS_API void raise_vendor_error(int code, const char* call, const char* file,
                                                 int line);

inline void check(int code, const char* call, const char* file, int line) {
  if (code != 0) raise_vendor_error(code, call, file, line);
}

}  // namespace seamops::runtime

// Throws with the vendor's text, the call and its place, unless the call returns success.
#define SEAMOPS_CHECK(...) SEAMOPS_CHECK_EXPANDED(__VA_ARGS__)
#define SEAMOPS_CHECK_EXPANDED(...) \
  ::seamops::runtime::check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
