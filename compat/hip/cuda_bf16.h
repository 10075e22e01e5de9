// CUDA's header, for HIP.
#pragma once

#include <hip/hip_bf16.h>

using __nv_bfloat16 = __hip_bfloat16;    // NOLINT(bugprone-reserved-identifier)
using __nv_bfloat162 = __hip_bfloat162;  // NOLINT(bugprone-reserved-identifier)
using nv_bfloat16 = __hip_bfloat16;
using nv_bfloat162 = __hip_bfloat162;
