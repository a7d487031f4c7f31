# Only NCCL's header: the plug-in links the library, and the host harness its double.
trireme_library(nccl OPEN SOURCES group.c watchdog.c LINKS trireme_base)
target_include_directories(trireme_nccl SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
