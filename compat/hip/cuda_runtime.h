// CUDA's header, for HIP.
#pragma once

#include <cuda_runtime_api.h>
