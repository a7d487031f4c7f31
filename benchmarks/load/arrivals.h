/* When requests arrive: all at once, or with gamma-distributed gaps, which at a burstiness of 1 make a
 * Poisson process. */
#pragma once

#include "benchmarks/load/request.h"

/* Sets each request's `arrival`; the first is 0. */
void arrivals_schedule(const struct bench_options *options, struct run *run);
