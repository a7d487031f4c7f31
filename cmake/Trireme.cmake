# Compiler settings for the whole project, and the function that declares each folder's library.

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE TRIREME_VERSION="${PROJECT_VERSION}")

# With contraction on, the compiler may fuse a multiply and an add in one tile shape and not in another,
# and a result would depend on the batch. Kernels ask for each fused operation by name.
set(TRIREME_C_OPTIONS -ffp-contract=off -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
if(TRIREME_WERROR)
    list(APPEND TRIREME_C_OPTIONS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${TRIREME_C_OPTIONS}>")

if(TRIREME_FUZZ)
    set(TRIREME_SANITIZE ON)
    add_compile_options(-fsanitize=fuzzer-no-link)
endif()
if(TRIREME_SANITIZE)
    set(TRIREME_SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
elseif(TRIREME_SANITIZE_THREADS)
    set(TRIREME_SANITIZERS -fsanitize=thread)
endif()
if(TRIREME_SANITIZERS)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${TRIREME_SANITIZERS};-O1;-g1>")
    add_link_options(${TRIREME_SANITIZERS})
endif()

# trireme_library(NAME [OPEN] SOURCES file... [LINKS library...]) declares trireme_NAME.
#
# In a program, a static library could call into any other. So a build with tests also links each library by itself,
# with nothing but its LINKS, and a call that leaves them fails that link. OPEN skips this, for a library that leaves
# symbols to whoever links it.
function(trireme_library name)
    cmake_parse_arguments(LIBRARY "OPEN" "" "SOURCES;LINKS" ${ARGN})
    add_library(trireme_${name} STATIC ${LIBRARY_SOURCES})
    target_link_libraries(trireme_${name} PUBLIC ${LIBRARY_LINKS})
    if(TRIREME_TESTS AND NOT TRIREME_SANITIZERS AND NOT LIBRARY_OPEN)
        add_library(alone_${name} MODULE $<TARGET_OBJECTS:trireme_${name}>)
        target_link_libraries(alone_${name} PRIVATE trireme_${name})
        target_link_options(alone_${name} PRIVATE LINKER:--no-undefined,--strip-all)
        set_target_properties(alone_${name} PROPERTIES LINKER_LANGUAGE C)
    endif()
endfunction()
