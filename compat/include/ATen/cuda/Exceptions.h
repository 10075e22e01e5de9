// ATen's name for c10's check.
#pragma once

#include <c10/cuda/CUDAException.h>

#define AT_CUDA_CHECK(...) C10_CUDA_CHECK(__VA_ARGS__)
