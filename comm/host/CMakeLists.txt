find_package(MPI REQUIRED COMPONENTS C)

trireme_library(host SOURCES binding.c group.c job_files.c over_mpi.c shared_memory.c
    LINKS trireme_base ${CMAKE_DL_LIBS})
target_link_libraries(trireme_host PRIVATE MPI::MPI_C)
target_compile_options(trireme_host PRIVATE -ftree-vectorize)
