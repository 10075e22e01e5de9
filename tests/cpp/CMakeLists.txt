find_package(GTest CONFIG QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest SYSTEM
    URL https://github.com/google/googletest/releases/download/v1.15.2/googletest-1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

# The library exports only its C API, so the tests of the core compile their own copy.
file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB core_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/core/*.cpp)
add_executable(seamops_tests ${test_sources} ${core_sources})
target_link_libraries(seamops_tests PRIVATE seamops::seamops seamops_options GTest::gtest_main)
add_test(NAME seamops_tests COMMAND seamops_tests)
