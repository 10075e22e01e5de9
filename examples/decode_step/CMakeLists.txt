# A project of its own, built against an installed seamops:
#   cmake -S examples/decode_step -B build/decode_step -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.21)
project(decode_step CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(seamops REQUIRED COMPONENTS compat)
endif()

add_executable(decode_step decode_step.cpp)
target_compile_features(decode_step PRIVATE cxx_std_17)
target_link_libraries(decode_step PRIVATE seamops::compat)
