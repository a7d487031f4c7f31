add_executable(conformance main.c attention.c coded.c encoding.c entries.c fused.c gpu_attention.c gpu_products.c
    growth.c heads.c latent.c linear.c lora.c mixture.c product.c recurrence.c rig.c rig_team.c rows.c sampling.c sparse.c
    streams.c teams.c)
target_link_libraries(conformance PRIVATE PkgConfig::CMOCKA trireme_cpu ${CMAKE_DL_LIBS})
add_test(NAME conformance COMMAND conformance)

# The AVX-512 and NEON kernels once more, over SIMDe.
foreach(kernels avx512 avx512_bf16 avx512_vnni neon neon_dot)
    add_library(emulated_${kernels} OBJECT ${PROJECT_SOURCE_DIR}/kernels/cpu/simd/${kernels}.c)
    target_include_directories(emulated_${kernels} SYSTEM PRIVATE emulated)
    target_compile_definitions(emulated_${kernels} PRIVATE SIMD_WITHOUT_SPEED cpu_kernels_${kernels}=emulated_${kernels})
    target_compile_options(emulated_${kernels} PRIVATE -O1 -g1 -Wno-psabi -fno-sanitize=undefined)
    target_link_libraries(conformance PRIVATE emulated_${kernels})
endforeach()
