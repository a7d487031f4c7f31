/* Every operation of every back end against the scalar reference. With no argument: each set of CPU kernels
 * that this CPU can run, and the AVX-512 and NEON ones over SIMDe. With the path of a plug-in: that plug-in.
 * TRIREME_CONFORMANCE_ONLY picks tests by a pattern, such as "fp8*", and TRIREME_CONFORMANCE_SKIP leaves some
 * out. */
#include "tests/unit/conformance/rig.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/tuned.h"
#include "kernels/cuda/plugin.h"

extern const struct cpu_kernels emulated_avx512;
extern const struct cpu_kernels emulated_neon;
extern const struct integer_kernels emulated_avx512_vnni;
extern const struct integer_kernels emulated_neon_dot;
extern const struct matrix_kernel emulated_avx512_bf16;

static struct backend *create_tuned(const struct subject *subject, const struct backend_options *options,
                                    struct error *error)
{
    return tuned_backend_create(options, *(const struct kernel_set *)subject->detail, error);
}

static struct backend *create_from_plugin(const struct subject *subject,
                                          const struct backend_options *options, struct error *error)
{
    return ((const struct cuda_plugin *)subject->detail)->create(options, error);
}

static int run_all(struct subject subject)
{
    printf("Testing %s\n", subject.name);
    fflush(stdout);
    rig_subject = &subject;
    int failed = run_linear_tests() + run_coded_tests() + run_gpu_product_tests() + run_lora_tests() +
                 run_row_tests() + run_mixture_tests() + run_attention_tests() + run_gpu_attention_tests() +
                 run_head_tests() + run_latent_tests() + run_recurrence_tests() + run_fused_tests() +
                 run_entry_tests() + run_sparse_tests() + run_stream_tests() + run_team_tests() +
                 run_encoding_tests() + run_sampling_tests();
    rig_subject = NULL;
    return failed;
}

static int run_plugin(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);
    const void *plugin = library ? dlsym(library, CUDA_PLUGIN_SYMBOL) : NULL;
    if (!plugin) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    return run_all((struct subject){path, create_from_plugin, plugin});
}

int main(int count, char **arguments)
{
    cmocka_set_test_filter(getenv("TRIREME_CONFORMANCE_ONLY"));
    cmocka_set_skip_filter(getenv("TRIREME_CONFORMANCE_SKIP"));
    if (count > 1)
        return run_plugin(arguments[1]) != 0;
    const struct kernel_set sets[] = {
        cpu_find_kernels(CPU_KERNELS_AVX2),
        cpu_find_kernels(CPU_KERNELS_AVX512),
        cpu_find_kernels(CPU_KERNELS_NEON),
        {"avx512, vnni, bf16 over SIMDe", &emulated_avx512, &emulated_avx512_vnni, &emulated_avx512_bf16},
        {"neon, dotprod over SIMDe", &emulated_neon, &emulated_neon_dot, NULL},
    };
    int failed = 0;
    for (size_t i = 0; i < COUNT_OF(sets); i++)
        if (sets[i].floats)
            failed += run_all((struct subject){sets[i].name, create_tuned, &sets[i]});
    return failed != 0;
}
