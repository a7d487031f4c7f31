trireme_library(cpu
    SOURCES attention.c cpu.c cutoff.c host_backend.c kv_pool.c linear.c pool.c reference.c sample.c tuned.c
            weight.c
    LINKS trireme_common)

if(TRIREME_SANITIZE)
    target_compile_definitions(trireme_cpu PRIVATE SIMD_WITHOUT_SPEED)
else()
    target_compile_options(trireme_cpu PRIVATE -O3)
endif()

# Only these files use newer instructions, and cpu.c checks for them before any is called.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_sources(trireme_cpu PRIVATE simd/avx2.c simd/avx512.c simd/avx512_bf16.c)
    set_source_files_properties(simd/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
    set_source_files_properties(simd/avx512.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw")
    set_source_files_properties(simd/avx512_bf16.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512bf16")
endif()
