cmake_minimum_required(VERSION 3.26)
project(seamops VERSION 0.2.0 LANGUAGES C CXX)

set(SEAMOPS_GPU AUTO CACHE STRING "GPU back end: AUTO, CUDA, HIP or NONE")
option(SEAMOPS_BUILD_TORCH "Build the PyTorch binding" OFF)
option(SEAMOPS_BUILD_TESTS "Build the C++ tests and the C example" OFF)
option(SEAMOPS_WERROR "Treat warnings as errors" OFF)
option(BUILD_SHARED_LIBS "Build a shared library" ON)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
foreach(language IN ITEMS CXX CUDA HIP)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# What every source of the project is compiled with.
add_library(seamops_options INTERFACE)
target_include_directories(seamops_options INTERFACE include src ${PROJECT_BINARY_DIR}/include)
target_compile_options(seamops_options INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX,HIP>:-Wall;-Wextra;$<$<BOOL:${SEAMOPS_WERROR}>:-Werror>>")
# Errors give a place in the sources, and need not say where those were built.
target_compile_options(seamops_options INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=>-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
target_compile_definitions(seamops_options INTERFACE
  SEAMOPS_VERSION="${PROJECT_VERSION}"
  SEAMOPS_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

# Sources are found by name, so that a new family touches nothing here.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE cpu_kernel_sources CONFIGURE_DEPENDS src/*_cpu.cpp src/*_rows.cpp)
file(GLOB_RECURSE row_formulas CONFIGURE_DEPENDS src/*_rows.cpp)
file(GLOB_RECURSE gpu_kernel_sources CONFIGURE_DEPENDS src/*.cu)
file(GLOB runtime_sources CONFIGURE_DEPENDS src/runtime/*.cpp)
list(REMOVE_ITEM host_sources ${cpu_kernel_sources} ${runtime_sources})

# So are the families. Each lists its operators in its signature.h, for the binding and the fuzzer.
file(GLOB signatures RELATIVE ${PROJECT_SOURCE_DIR}/src CONFIGURE_DEPENDS src/ops/*/signature.h)
string(REGEX REPLACE "([^;]+);?" "#include \"\\1\"\n" family_headers "${signatures}")
string(TOUPPER "${signatures}" signatures)
string(REGEX REPLACE "OPS/([^/]+)/[^;]+;?" " SEAMOPS_\\1_OPERATORS(X)" family_lists "${signatures}")
configure_file(cmake/operators.h.in include/ops/operators.h)

add_library(seamops_host OBJECT ${host_sources})
target_link_libraries(seamops_host PRIVATE seamops_options)

add_library(seamops $<TARGET_OBJECTS:seamops_host>)
add_library(seamops::seamops ALIAS seamops)
target_include_directories(seamops PUBLIC $<INSTALL_INTERFACE:include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_link_options(seamops PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")

if(SEAMOPS_BUILD_TORCH)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

include(cmake/Rows.cmake)
seamops_add_row_formulas(gpu_kernel_sources ${row_formulas})
include(cmake/Cpu.cmake)
include(cmake/Gpu.cmake)
include(cmake/Package.cmake)

if(SEAMOPS_BUILD_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(SEAMOPS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/encoded_calls)
  add_subdirectory(examples)
endif()
