// The vendor's handles, declared without its headers.
#pragma once

#include "seamops/config.h"

#ifdef SEAMOPS_WITH_HIP
struct ihipEvent_t;
struct ihipStream_t;
#else
struct CUevent_st;
struct CUstream_st;
#endif

namespace seamops::runtime {

#ifdef SEAMOPS_WITH_HIP
using NativeEvent = ihipEvent_t*;    // hipEvent_t
using NativeStream = ihipStream_t*;  // hipStream_t
#else
using NativeEvent = CUevent_st*;    // cudaEvent_t
using NativeStream = CUstream_st*;  // cudaStream_t
#endif

// Without a GPU back end, the runtime's functions are declared but do not exist.
#ifdef SEAMOPS_WITH_NONE
inline constexpr bool kHasGpu = false;
#else
inline constexpr bool kHasGpu = true;
#endif

}  // namespace seamops::runtime
