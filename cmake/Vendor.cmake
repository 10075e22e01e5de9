# Defines seamops::vendor, the GPU runtime's headers and library, if it finds them.
# The build and the installed package both use this file.

if(TARGET seamops::vendor)
  return()
endif()

if(SEAMOPS_BACKEND STREQUAL "CUDA")
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND)
    add_library(seamops::vendor INTERFACE IMPORTED)
    target_link_libraries(seamops::vendor INTERFACE CUDA::cudart_static)
  endif()
elseif(SEAMOPS_BACKEND STREQUAL "HIP")
  set(seamops_rocm_roots ${CMAKE_HIP_COMPILER_ROCM_ROOT} $ENV{ROCM_PATH} ${SEAMOPS_VENDOR_ROOT} /opt/rocm)
  find_path(SEAMOPS_HIP_INCLUDE hip/hip_runtime.h HINTS ${seamops_rocm_roots} PATH_SUFFIXES include)
  # Hygon's toolkit calls its runtime galaxyhip.
  find_library(SEAMOPS_HIP_LIBRARY NAMES amdhip64 galaxyhip HINTS ${seamops_rocm_roots} PATH_SUFFIXES lib)
  if(SEAMOPS_HIP_INCLUDE AND SEAMOPS_HIP_LIBRARY)
    add_library(seamops::vendor INTERFACE IMPORTED)
    target_include_directories(seamops::vendor INTERFACE "${SEAMOPS_HIP_INCLUDE}")
    target_compile_definitions(seamops::vendor INTERFACE __HIP_PLATFORM_AMD__)
    target_link_libraries(seamops::vendor INTERFACE "${SEAMOPS_HIP_LIBRARY}")
  endif()
endif()
