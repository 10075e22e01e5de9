// CUDA's header, for HIP. The driver's API is not covered.
#pragma once

#include <cuda_runtime_api.h>
