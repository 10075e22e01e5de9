// CUDA's header, for HIP, whose names are the same.
#pragma once

#include <hip/hip_fp16.h>
