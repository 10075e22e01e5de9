add_executable(prologue_in_c prologue.c)
target_link_libraries(prologue_in_c PRIVATE seamops::seamops seamops_options m)
add_test(NAME prologue_in_c COMMAND prologue_in_c)
