/* Chooses the kernels that this CPU can run. */
#include "kernels/cpu/cpu.h"

#include <sys/auxv.h>

#include "kernels/cpu/tuned.h"

enum feature {
    HAS_AVX2 = 1 << 0,
    HAS_AVX512 = 1 << 1,
    HAS_VNNI = 1 << 2,
    HAS_BF16 = 1 << 3,
    HAS_NEON = 1 << 4,
    HAS_DOT = 1 << 5,
};

static uint32_t forgone;

uint32_t cpu_features(void)
{
    uint32_t features = 0;
#if defined(__x86_64__)
    /* Every CPU with these two has F16C as well. */
    features |= __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? HAS_AVX2 : 0;
    features |= __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") ? HAS_AVX512 : 0;
    features |= __builtin_cpu_supports("avx512vnni") ? HAS_VNNI : 0;
    features |= __builtin_cpu_supports("avx512bf16") ? HAS_BF16 : 0;
#elif defined(__aarch64__)
    features |= HAS_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? HAS_DOT : 0);
#endif
    return features & ~forgone;
}

void cpu_forgo_features(uint32_t features)
{
    forgone = features;
}

struct kernel_set cpu_find_kernels(enum cpu_kernel_choice choice)
{
    bool any = choice == CPU_KERNELS_AUTO;
    uint32_t features = cpu_features();
#if defined(__x86_64__)
    if ((any || choice == CPU_KERNELS_AVX512) && (features & HAS_AVX512)) {
        if (!(features & HAS_VNNI))
            return (struct kernel_set){"avx512", &cpu_kernels_avx512, &cpu_kernels_avx2_integer, NULL};
        if (!(features & HAS_BF16))
            return (struct kernel_set){"avx512, vnni", &cpu_kernels_avx512, &cpu_kernels_avx512_vnni, NULL};
        return (struct kernel_set){"avx512, vnni, bf16", &cpu_kernels_avx512, &cpu_kernels_avx512_vnni,
                                   &cpu_kernels_avx512_bf16};
    }
    if ((any || choice == CPU_KERNELS_AVX2) && (features & HAS_AVX2))
        return (struct kernel_set){"avx2", &cpu_kernels_avx2, &cpu_kernels_avx2_integer, NULL};
#elif defined(__aarch64__)
    if ((any || choice == CPU_KERNELS_NEON) && (features & HAS_DOT))
        return (struct kernel_set){"neon, dotprod", &cpu_kernels_neon, &cpu_kernels_neon_dot, NULL};
    if ((any || choice == CPU_KERNELS_NEON) && (features & HAS_NEON))
        return (struct kernel_set){"neon", &cpu_kernels_neon, NULL, NULL};
#else
    (void)any, (void)features;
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
