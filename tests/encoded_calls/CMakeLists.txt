# Built only when scripts/fuzz.sh and scripts/check_arm.sh ask for them.

foreach(program IN ITEMS fuzz replay)
  add_executable(seamops_${program} EXCLUDE_FROM_ALL ${program}.cpp call.cpp)
  target_link_libraries(seamops_${program} PRIVATE seamops::seamops seamops_options)
endforeach()
target_link_options(seamops_fuzz PRIVATE -fsanitize=fuzzer)
