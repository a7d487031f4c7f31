trireme_library(cpu
    SOURCES attention.c coded_weight.c cpu.c cutoff.c entries.c head_products.c heads.c kv_pool.c linear.c lora.c
            mixture.c pool.c recurrence.c routing.c rows.c sample.c sparse.c streams.c tuned.c weight.c
            whole_attention.c
            host_backend.c host_composed.c host_heads.c host_latent.c host_moves.c host_lora.c host_sparse.c host_team.c
            host_vectors.c
            reference.c reference_attention.c reference_entries.c reference_lora.c reference_mixture.c
            reference_products.c reference_recurrence.c reference_rows.c reference_sampler.c reference_streams.c
    LINKS trireme_base)

if(TRIREME_SANITIZERS)
    target_compile_definitions(trireme_cpu PRIVATE SIMD_WITHOUT_SPEED)
else()
    target_compile_options(trireme_cpu PRIVATE -O3 -fno-trapping-math -fno-math-errno)
    # A short loop that happens to straddle two cache lines is a fifth slower on some CPUs.
    target_compile_options(trireme_cpu PRIVATE -falign-loops=64)
endif()

# Only these files use newer instructions, and cpu.c checks for them before any is called.
function(add_kernels name)
    target_sources(trireme_cpu PRIVATE simd/${name}.c)
    set_source_files_properties(simd/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN};-g1")
    # Watched for races, their inner loops would leave a test no time for anything else.
    if(TRIREME_SANITIZE_THREADS)
        set_property(SOURCE simd/${name}.c APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
    endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_kernels(avx2 -mavx2 -mfma -mf16c)
    add_kernels(avx2_integer -mavx2 -mfma -mf16c)
    add_kernels(avx512 -mavx512f -mavx512bw)
    add_kernels(avx512_bf16 -mavx512f -mavx512bw -mavx512bf16)
    add_kernels(avx512_vnni -mavx512f -mavx512bw -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_kernels(neon)
    add_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()
