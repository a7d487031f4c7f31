cmake_minimum_required(VERSION 3.20)
project(trireme VERSION 0.1.0 LANGUAGES C)

option(TRIREME_TESTS "Build the unit tests (needs CMocka and SIMDe)" OFF)
option(TRIREME_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(TRIREME_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Trireme)

add_subdirectory(common)
add_subdirectory(kernels/cpu)
add_subdirectory(comm/link)
add_subdirectory(comm/host)
add_subdirectory(shard)
add_subdirectory(coordinator)
add_subdirectory(launcher)
add_subdirectory(common/hub)

if(TRIREME_TESTS)
    enable_testing()
    add_subdirectory(tests/unit)
endif()
