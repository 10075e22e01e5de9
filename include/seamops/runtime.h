// Devices, streams, events and buffers on CUDA or HIP. docs/runtime.md has the full contract.
// These headers need C++17, and none of the vendor's.
#pragma once

#include "seamops/runtime/buffer.h"
#include "seamops/runtime/check.h"
#include "seamops/runtime/device.h"
#include "seamops/runtime/event.h"
#include "seamops/runtime/stream.h"

static_assert(seamops::runtime::kHasGpu,
              "this seamops was built with no GPU back end, so it has no runtime");
