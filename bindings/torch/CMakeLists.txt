# torch.ops.seamops, on PyTorch's stable ABI: one binary serves PyTorch 2.11 and later.

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(seamops_torch SHARED ${binding_sources})
target_include_directories(seamops_torch PUBLIC .)
target_include_directories(seamops_torch SYSTEM PUBLIC "${torch_root}/include")
target_compile_definitions(seamops_torch PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_link_libraries(seamops_torch
  PUBLIC seamops_options PRIVATE seamops "${torch_root}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
set(libraries seamops_torch)

# A library of its own, since the first must also load in programs that have no Python.
find_package(Python QUIET COMPONENTS Interpreter Development.Module)
if(Python_Development.Module_FOUND AND NOT Python_SOABI MATCHES "^cpython-[0-9]+t")
  add_library(seamops_python MODULE python/direct_call.cpp)
  target_include_directories(seamops_python SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  target_compile_definitions(seamops_python PRIVATE Py_LIMITED_API=0x030a0000)
  target_link_libraries(seamops_python PRIVATE seamops_torch)
  list(APPEND libraries seamops_python)
else()
  message(STATUS "seamops: no headers for Python's stable ABI, so each call costs some µs more")
endif()

set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS ${libraries} LIBRARY DESTINATION lib)
