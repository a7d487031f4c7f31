/* What the machine can do at best, measured now, on `threads` threads. */
#pragma once

#include <stdint.h>

/* A multiply and an add count as two operations. A rate is 0 where the CPU has no such instruction. */
struct limits {
    double read_gbps;
    double float32_gflops;
    double bfloat16_gflops;
    double int16_gops;
    double int8_gops;
};

struct limits limits_measure(int32_t threads);
