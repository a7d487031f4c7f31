# Decides what of the CUDA back end this build has:
#   TRIREME_HAS_CUDA          the toolkit and NCCL are there
#   TRIREME_HAS_CUDA_PLUGIN   nvcc builds libtrireme_cuda.so (not under sanitizers, which the driver dislikes)
#   TRIREME_HAS_CUDA_HARNESS  the tests run the back end on the host

if(TRIREME_CUDA)
    find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT TRIREME_CUDA OR NOT CUDAToolkit_FOUND)
    message(STATUS "Building without the CUDA plug-in, which needs CUDA 12 or newer and TRIREME_CUDA=ON")
    return()
endif()
find_package(NCCL QUIET)
if(NOT NCCL_FOUND)
    message(WARNING "CUDA was found but NCCL was not, so there will be no CUDA plug-in. "
                    "Install libnccl-dev, or set NCCL_ROOT.")
    return()
endif()
set(TRIREME_HAS_CUDA ON)

if(NOT TRIREME_SANITIZE)
    set(TRIREME_HAS_CUDA_PLUGIN ON)
    # sm_80 code also runs on sm_86 and sm_89, and the driver compiles the last entry for anything newer.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
        if(NOT CMAKE_BUILD_TYPE STREQUAL "Release")
            set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
        elseif(CUDAToolkit_VERSION VERSION_LESS 12.8)
            set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)
        else()
            set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100-real 120)
        endif()
    endif()
    if(NOT CMAKE_CUDA_COMPILER)
        set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "nvcc")
    endif()
    enable_language(CUDA)
endif()

if(TRIREME_TESTS AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(TRIREME_HAS_CUDA_HARNESS ON)
    enable_language(CXX)
endif()
