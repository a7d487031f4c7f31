/* The back ends that compute on the host. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/ops.h"

/* These values are part of the link protocol. */
enum cpu_kernel_choice {
    CPU_KERNELS_AUTO, /* the best that this CPU has */
    CPU_KERNELS_SCALAR,
    CPU_KERNELS_AVX2,
    CPU_KERNELS_AVX512,
    CPU_KERNELS_NEON,
};

/* A bit for each instruction set of this CPU that changes the arithmetic. */
uint32_t cpu_features(void);
/* From now on, this process behaves as if its CPU lacked these. */
void cpu_forgo_features(uint32_t features);

/* All zeros if this CPU lacks the instructions. */
struct kernel_set cpu_find_kernels(enum cpu_kernel_choice choice);

/* CPU_KERNELS_SCALAR gives the reference: plain loops on one thread, which every other back end is tested
 * against. */
struct backend *cpu_backend_create(const struct backend_options *options, enum cpu_kernel_choice choice,
                                   struct error *error);
