// CUDA's header, for HIP. Using a type that this HIP lacks does not compile.
#pragma once

#include <hip/library_types.h>

#define cudaDataType hipDataType
#define cudaDataType_t hipDataType
#define CUDA_R_8U HIP_R_8U
#define CUDA_R_8I HIP_R_8I
#define CUDA_R_16I HIP_R_16I
#define CUDA_R_32I HIP_R_32I
#define CUDA_R_64I HIP_R_64I
#define CUDA_R_16F HIP_R_16F
#define CUDA_R_16BF HIP_R_16BF
#define CUDA_R_32F HIP_R_32F
#define CUDA_R_64F HIP_R_64F
#define CUDA_C_16F HIP_C_16F
#define CUDA_C_32F HIP_C_32F
#define CUDA_C_64F HIP_C_64F
#define CUDA_R_8F_E4M3 HIP_R_8F_E4M3
#define CUDA_R_8F_E5M2 HIP_R_8F_E5M2
#define CUDA_R_4F_E2M1 HIP_R_4F_E2M1
