// A padding value as the bits of an element.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/gather.h"

namespace seamops::jagged {

// A float is rounded to nearest even. Each refuses a value that an integer or 8-bit type cannot
// hold.
Padding padding_of(double value, DType dtype);
Padding padding_of(int64_t value, DType dtype);

}  // namespace seamops::jagged
