# seamops::compat: c10's and ATen's stream, event and guard headers, on seamops' runtime.

add_library(seamops_compat INTERFACE)
add_library(seamops::compat ALIAS seamops_compat)
set_target_properties(seamops_compat PROPERTIES EXPORT_NAME compat)
target_link_libraries(seamops_compat INTERFACE seamops::seamops seamops::vendor)

set(folders include)
if(SEAMOPS_BACKEND STREQUAL "HIP")
  list(APPEND folders hip)
  target_compile_definitions(seamops_compat INTERFACE USE_ROCM)  # as under a ROCm PyTorch
endif()
foreach(folder IN LISTS folders)
  target_include_directories(seamops_compat INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/${folder}>)
  install(DIRECTORY ${folder}/ DESTINATION include/seamops/compat COMPONENT library)
endforeach()
target_include_directories(seamops_compat INTERFACE $<INSTALL_INTERFACE:include/seamops/compat>)

install(TARGETS seamops_compat EXPORT seamops-compat)
install(EXPORT seamops-compat NAMESPACE seamops:: DESTINATION lib/cmake/seamops COMPONENT library)
