# The library runs inside mpirun, which has no sanitizer's runtime.
add_library(loopback_preloaded MODULE preloaded.c)
target_compile_options(loopback_preloaded PRIVATE -fno-sanitize=all)
target_link_options(loopback_preloaded PRIVATE -fno-sanitize=all -s)
target_link_libraries(loopback_preloaded PRIVATE ${CMAKE_DL_LIBS})

set(embedded ${CMAKE_CURRENT_BINARY_DIR}/loopback_library.c)
add_custom_command(OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} -DFILE=$<TARGET_FILE:loopback_preloaded> -DNAME=loopback_library -DOUTPUT=${embedded}
            -P ${PROJECT_SOURCE_DIR}/cmake/EmbedFile.cmake
    DEPENDS loopback_preloaded ${PROJECT_SOURCE_DIR}/cmake/EmbedFile.cmake)

trireme_library(loopback SOURCES loopback.c ${embedded} LINKS trireme_base)
