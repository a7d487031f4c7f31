# The host harness: the CUDA plug-in's own sources, linked with doubles in place of NVIDIA's libraries.

find_package(MPI REQUIRED COMPONENTS C)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-g1>" $<$<BOOL:${TRIREME_WERROR}>:-Werror>)

# The doubles check their own accesses, and are where the time goes, so no sanitizer instruments them.
trireme_library(cuda_doubles OPEN
    SOURCES blas.cpp device.cpp nccl.cpp streams.cpp support.cpp tensor_core.cpp threads.cpp
    LINKS trireme_base trireme_nccl MPI::MPI_C)
target_compile_options(trireme_cuda_doubles PRIVATE -O3 -fno-sanitize=all -fcf-protection=none)

# Makes the host compiler build .cu files of TARGET. A misaligned access stops a GPU, so it always stops these.
function(compile_kernels_for_host target)
    set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
        "-include;${CMAKE_CURRENT_SOURCE_DIR}/intrinsics.h;-O1;-fno-strict-aliasing;-fsanitize=alignment;-fno-sanitize-recover=all")
    target_link_options(${target} PUBLIC -fsanitize=alignment)
endfunction()

list(TRANSFORM TRIREME_CUDA_KERNELS PREPEND ${PROJECT_SOURCE_DIR}/kernels/cuda/ OUTPUT_VARIABLE kernels)
trireme_library(cuda_host_kernels OPEN SOURCES ${kernels} LINKS trireme_cuda_doubles)
compile_kernels_for_host(trireme_cuda_host_kernels ${kernels})

add_library(all_kernels OBJECT EXCLUDE_FROM_ALL all_kernels.cpp)
target_link_libraries(all_kernels PRIVATE trireme_cuda_doubles)
compile_kernels_for_host(all_kernels all_kernels.cpp)
file(READ all_kernels.cpp linted)
foreach(kernel ${TRIREME_CUDA_KERNELS})
    if(NOT linted MATCHES "/${kernel}")
        message(FATAL_ERROR "${kernel} would not be linted; add it to all_kernels.cpp")
    endif()
endforeach()

add_library(start_check_setting OBJECT start_check_setting.cpp)
target_link_libraries(start_check_setting PRIVATE trireme_cuda_doubles)

# A plug-in. Its own SOURCES take the place of the libraries' members that define the same functions.
function(harness_plugin name)
    add_library(${name} MODULE ${ARGN} $<TARGET_OBJECTS:start_check_setting> $<TARGET_OBJECTS:trireme_nccl>)
    target_link_libraries(${name} PRIVATE trireme_cuda_backend trireme_cuda_host_kernels)
    target_link_options(${name} PRIVATE ${TRIREME_CUDA_LINK_OPTIONS})
    set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

harness_plugin(trireme_cuda_harness $<TARGET_OBJECTS:trireme_cuda_host_kernels>)

add_executable(test_harness_rules test_rules.cu)
target_link_libraries(test_harness_rules PRIVATE trireme_cuda_doubles)
compile_kernels_for_host(test_harness_rules test_rules.cu)
add_test(NAME harness_rules COMMAND test_harness_rules)

add_executable(check_exchange check_exchange.c)
target_link_libraries(check_exchange PRIVATE trireme_cuda_load trireme_host)

add_executable(check_geometries check_geometries.c)
target_link_libraries(check_geometries PRIVATE trireme_cuda_load)

# Under sanitizers, the conformance cases that only a GPU's kernels have, and those of recurrent layers. They would add
# nothing to the planted faults or to the check of layouts, so only the plain build has those.
if(TRIREME_SANITIZE)
    add_test(NAME gpu_conformance COMMAND conformance $<TARGET_FILE:trireme_cuda_harness>)
    # Capability 9 has a larger workspace for cuBLASLt, beside which a team's cases need more than the usual memory.
    set_tests_properties(gpu_conformance PROPERTIES
        ENVIRONMENT "TRIREME_CONFORMANCE_ONLY=on_a_gpu_*;TRIREME_HARNESS_CAPABILITY=9;TRIREME_HARNESS_MEMORY=201326592")
    add_test(NAME gpu_recurrence COMMAND conformance $<TARGET_FILE:trireme_cuda_harness>)
    set_tests_properties(gpu_recurrence PROPERTIES ENVIRONMENT "TRIREME_CONFORMANCE_ONLY=recurrent_layers_match*")
    return()
endif()

include(faults.cmake)

file(GLOB cutlass_wheel ${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages/cutlass_library/source/include)
find_path(CUTE_INCLUDE_DIR cute/layout.hpp HINTS ${cutlass_wheel})
if(CUTE_INCLUDE_DIR)
    add_executable(check_layouts check_layouts.cpp)
    target_include_directories(check_layouts SYSTEM PRIVATE
        ${CUTE_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_INCLUDE_DIRS}/cccl)
    target_compile_options(check_layouts PRIVATE -O0)
    add_test(NAME fragment_layouts COMMAND check_layouts)
else()
    message(WARNING "CuTe was not found, so the fragment layouts go unchecked. scripts/test installs it.")
endif()
