# Compiles the CPU kernels once for each instruction set, and finds OpenMP.

function(seamops_add_cpu_kernels isa level)
  add_library(seamops_${isa} OBJECT ${cpu_kernel_sources})
  target_link_libraries(seamops_${isa} PRIVATE seamops_options)
  target_compile_definitions(seamops_${isa} PRIVATE SEAMOPS_ISA=${isa} SEAMOPS_ISA_LEVEL=${level})
  target_compile_options(seamops_${isa} PRIVATE -fno-math-errno -ffp-contract=fast ${ARGN})
  target_sources(seamops PRIVATE $<TARGET_OBJECTS:seamops_${isa}>)
endfunction()

seamops_add_cpu_kernels(baseline 0)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  seamops_add_cpu_kernels(avx2 1 ${avx2_flags})
  seamops_add_cpu_kernels(avx512 2 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(seamops_host PRIVATE OpenMP::OpenMP_CXX)
  # By path: whoever links a static seamops needs this compiler's runtime, and not their own's.
  target_link_libraries(seamops PRIVATE ${OpenMP_CXX_LIBRARIES})
else()
  message(STATUS "seamops: no OpenMP, so C callers get threads only through seamops_set_parallel_for")
endif()
