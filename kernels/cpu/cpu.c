/* Chooses the kernels that this CPU can run. */
#include "kernels/cpu/cpu.h"

#include <sys/auxv.h>

#include "kernels/cpu/tuned.h"

struct kernel_set cpu_find_kernels(enum cpu_kernel_choice choice)
{
    bool any = choice == CPU_KERNELS_AUTO;
#if defined(__x86_64__)
    if ((any || choice == CPU_KERNELS_AVX512) && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512bw")) {
        if (!__builtin_cpu_supports("avx512vnni"))
            return (struct kernel_set){"avx512", &cpu_kernels_avx512, &cpu_kernels_avx2_integer, NULL};
        if (!__builtin_cpu_supports("avx512bf16"))
            return (struct kernel_set){"avx512, vnni", &cpu_kernels_avx512, &cpu_kernels_avx512_vnni, NULL};
        return (struct kernel_set){"avx512, vnni, bf16", &cpu_kernels_avx512, &cpu_kernels_avx512_vnni,
                                   &cpu_kernels_avx512_bf16};
    }
    /* Every CPU with these two has F16C as well. */
    if ((any || choice == CPU_KERNELS_AVX2) && __builtin_cpu_supports("avx2") &&
        __builtin_cpu_supports("fma"))
        return (struct kernel_set){"avx2", &cpu_kernels_avx2, &cpu_kernels_avx2_integer, NULL};
#elif defined(__aarch64__)
    if ((any || choice == CPU_KERNELS_NEON) && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP))
        return (struct kernel_set){"neon, dotprod", &cpu_kernels_neon, &cpu_kernels_neon_dot, NULL};
    if (any || choice == CPU_KERNELS_NEON)
        return (struct kernel_set){"neon", &cpu_kernels_neon, NULL, NULL};
#else
    (void)any;
#endif
    return (struct kernel_set){0};
}

struct backend *cpu_backend_create(const struct backend_options *options, enum cpu_kernel_choice choice,
                                   struct error *error)
{
    struct kernel_set set = cpu_find_kernels(choice);
    if (set.floats)
        return tuned_backend_create(options, set, error);
    if (choice == CPU_KERNELS_AUTO || choice == CPU_KERNELS_SCALAR)
        return reference_backend_create(options);
    error_format(error,
                 "this CPU lacks the instructions that --cpu-kernels asks for; use --cpu-kernels auto");
    return NULL;
}
