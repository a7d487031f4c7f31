pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

# What shards and the coordinator must have in common.
set(patterns "")
foreach(folder base checkpoint comm coordinator hub kernels model shard)
    foreach(suffix c h cu cuh)
        list(APPEND patterns ${PROJECT_SOURCE_DIR}/${folder}/*.${suffix})
    endforeach()
endforeach()
file(GLOB_RECURSE identified CONFIGURE_DEPENDS ${patterns})
list(JOIN identified "\n" lines)
file(GENERATE OUTPUT identified.txt CONTENT "${lines}\n")
add_custom_command(OUTPUT build_id.c
    COMMAND ${CMAKE_COMMAND} -DSOURCES_FILE=identified.txt -DOUTPUT=build_id.c
            -P ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake
    DEPENDS ${identified} ${CMAKE_CURRENT_BINARY_DIR}/identified.txt)

trireme_library(link
    SOURCES greeting.c link.c plan.c socket.c ${CMAKE_CURRENT_BINARY_DIR}/build_id.c
    LINKS trireme_base trireme_model PkgConfig::CRYPTO)
