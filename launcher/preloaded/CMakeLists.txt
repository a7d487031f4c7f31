# The libraries run inside Open MPI's programs, which have no sanitizer's runtime.
set(embedded "")
foreach(name loopback shards_only)
    add_library(${name}_preloaded MODULE ${name}.c)
    target_include_directories(${name}_preloaded PRIVATE ${PROJECT_SOURCE_DIR})
    target_compile_options(${name}_preloaded PRIVATE -fno-sanitize=all)
    target_link_options(${name}_preloaded PRIVATE -fno-sanitize=all -s)
    target_link_libraries(${name}_preloaded PRIVATE ${CMAKE_DL_LIBS})

    set(bytes ${CMAKE_CURRENT_BINARY_DIR}/${name}_library.c)
    add_custom_command(OUTPUT ${bytes}
        COMMAND ${CMAKE_COMMAND} -DFILE=$<TARGET_FILE:${name}_preloaded> -DNAME=${name}_library -DOUTPUT=${bytes}
                -P ${PROJECT_SOURCE_DIR}/cmake/EmbedFile.cmake
        DEPENDS ${name}_preloaded ${PROJECT_SOURCE_DIR}/cmake/EmbedFile.cmake)
    list(APPEND embedded ${bytes})
endforeach()

trireme_library(preloaded SOURCES ${embedded} LINKS trireme_base)
