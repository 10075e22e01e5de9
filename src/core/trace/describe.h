// A call's arguments as JSON, under the signature's names and in its order.
#pragma once

#include <string>

#include "core/signature.h"

namespace seamops::trace {

// `args` is a struct of this release's size. Its descriptors may be malformed, and no tensor's
// contents are read.
std::string describe(const Signature& signature, void* args);

}  // namespace seamops::trace
