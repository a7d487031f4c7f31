/* How the time of a decoding step grows with its rows. Only ratios are kept, so the figures hold while
 * contexts grow and the machine's load changes. */
#pragma once

#include <stdint.h>

/* Which curve to start from. */
enum step_cost_kind {
    STEP_COST_CPU,
    STEP_COST_GPU,
    STEP_COST_CPU_EXPERTS, /* each further row reads further experts */
    STEP_COST_GPU_EXPERTS,
};

enum {
    STEP_COST_OCTAVES = 10
};

struct step_cost {
    /* Between 2^i and 2^(i+1) rows, the time grows as the rows to the power of `exponents[i]`. The last one
     * holds from there on. */
    float exponents[STEP_COST_OCTAVES];
    int32_t last_rows; /* of the step that was observed last; 0 for none */
    double last_seconds;
};

struct step_cost step_cost_create(enum step_cost_kind kind);

/* The time of a step of `rows`, in steps of one row. */
double step_cost_of(const struct step_cost *cost, int32_t rows);

/* Learns from how this step's time compares with that of the step before. `rows` is 0 for a step that says
 * nothing about decoding. */
void step_cost_observe(struct step_cost *cost, int32_t rows, double seconds);
