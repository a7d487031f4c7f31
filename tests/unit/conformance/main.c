/* Every operation of every back end against the scalar reference. With no argument: each set of CPU kernels
 * that this CPU can run, and the AVX-512 ones over SIMDe. With the path of a plug-in: that plug-in. */
#include "tests/unit/conformance/rig.h"

#include <dlfcn.h>
#include <stdio.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/tuned.h"
#include "kernels/cuda/plugin.h"

extern const struct cpu_kernels emulated_avx512;
extern const struct cpu_kernels emulated_avx512_bf16;

static struct backend *create_tuned(const struct subject *subject, const struct backend_options *options,
                                    struct error *error)
{
    return tuned_backend_create(options, subject->detail, error);
}

static struct backend *create_from_plugin(const struct subject *subject,
                                          const struct backend_options *options, struct error *error)
{
    return ((const struct cuda_plugin *)subject->detail)->create(options, error);
}

static int run_all(struct subject subject, bool runs_here)
{
    printf("%s: %s\n", subject.name, runs_here ? "testing" : "SKIPPED, this CPU lacks the instructions");
    fflush(stdout);
    rig_subject = &subject;
    int failed =
        runs_here ? run_linear_tests() + run_row_tests() + run_attention_tests() + run_sampling_tests() : 0;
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
    return run_all((struct subject){path, create_from_plugin, plugin}, true);
}

int main(int count, char **arguments)
{
    if (count > 1)
        return run_plugin(arguments[1]) != 0;
    int failed = 0;
#if defined(__x86_64__)
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    failed +=
        run_all((struct subject){"avx2", create_tuned, &cpu_kernels_avx2}, __builtin_cpu_supports("avx2"));
    failed += run_all((struct subject){"avx512", create_tuned, &cpu_kernels_avx512}, avx512);
    failed += run_all((struct subject){"avx512 with bf16", create_tuned, &cpu_kernels_avx512_bf16},
                      avx512 && __builtin_cpu_supports("avx512bf16"));
#endif
    failed += run_all((struct subject){"avx512 over SIMDe", create_tuned, &emulated_avx512}, true);
    failed +=
        run_all((struct subject){"avx512 with bf16 over SIMDe", create_tuned, &emulated_avx512_bf16}, true);
    return failed != 0;
}
