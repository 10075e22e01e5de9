# torch.ops.seamops, on PyTorch's stable ABI: one binary serves PyTorch 2.11 and later.

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(seamops_torch MODULE ${binding_sources})
target_include_directories(seamops_torch SYSTEM PRIVATE "${torch_root}/include")
target_compile_definitions(seamops_torch PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_link_libraries(seamops_torch PRIVATE
  seamops seamops_options "${torch_root}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
set_target_properties(seamops_torch PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS seamops_torch LIBRARY DESTINATION lib)
