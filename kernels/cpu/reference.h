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
void reference_add_entries(struct ops *ops);
void reference_add_mixture(struct ops *ops);
void reference_add_products(struct ops *ops);
void reference_add_recurrence(struct ops *ops);
void reference_add_rows(struct ops *ops);
void reference_add_streams(struct ops *ops);

/* For `struct host_hooks`. */
struct host_page reference_find_page(struct backend *backend, const struct kv_pool *pool, int32_t layer,
                                     int32_t page, bool will_write);
void reference_attend_to_pages(struct backend *backend, const struct batch *batch,
                               const struct attention_kind *kind, const struct page_call *call,
                               const struct held_part *part);
void reference_rank_entries(struct backend *backend, const struct ranking *ranking);
void reference_attend_to_entries(struct backend *backend, const struct entry_call *call);

double reference_activate(enum activation activation, double x);
