/* Chooses the kernels that this CPU can run. */
#include "kernels/cpu/cpu.h"

#include "kernels/cpu/tuned.h"

/* NULL if the CPU lacks the instructions. */
static const struct cpu_kernels *find_kernels(enum cpu_kernel_choice choice)
{
#if defined(__x86_64__)
    bool any = choice == CPU_KERNELS_AUTO;
    if ((any || choice == CPU_KERNELS_AVX512) && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw"))
        return __builtin_cpu_supports("avx512bf16") ? &cpu_kernels_avx512_bf16 : &cpu_kernels_avx512;
    /* Every CPU with these two has F16C as well. */
    if ((any || choice == CPU_KERNELS_AVX2) && __builtin_cpu_supports("avx2") &&
        __builtin_cpu_supports("fma"))
        return &cpu_kernels_avx2;
#else
    (void)choice;
#endif
    return NULL;
}

struct backend *cpu_backend_create(const struct backend_options *options, enum cpu_kernel_choice choice,
                                   struct error *error)
{
    const struct cpu_kernels *kernels = find_kernels(choice);
    if (kernels)
        return tuned_backend_create(options, kernels, error);
    if (choice == CPU_KERNELS_AUTO || choice == CPU_KERNELS_SCALAR)
        return reference_backend_create(options);
    error_format(error,
                 "this CPU lacks the instructions that --cpu-kernels asks for; use --cpu-kernels auto");
    return NULL;
}
