/* The reference back end: every operation as the plainest loop, on one thread, with row-major weights and
 * sums in double precision. It defines the right answer for the other back ends, and serves on a CPU that has
 * none of their instructions. */
#pragma once

#include "kernels/cpu/host_backend.h"
#include "kernels/cpu/reference_sampler.h"

struct weight {
    struct weight_shape shape;
    enum dtype dtype; /* quantized weights are kept as the floats that they stand for */
    void *values;     /* [outputs, inputs] */
    int32_t *sources; /* NULL, or the input of each column */
    int32_t source_width;
};

struct reference {
    struct host_backend host;
    struct ops ops;
    double *scores; /* [context] */
    float *lows;    /* see host_lora.h */
    struct reference_sampler sampler;
};

/* Each file puts its own operations into the table. */
void reference_add_attention(struct ops *ops);
void reference_add_latent(struct ops *ops);
void reference_add_mixture(struct ops *ops);
void reference_add_products(struct ops *ops);
void reference_add_recurrence(struct ops *ops);
void reference_add_rows(struct ops *ops);

double reference_activate(enum activation activation, double x);
