/* Which positions of a sequence make up the vectors of a forward-only task, and the vectors so far. */
#pragma once

#include "comm/link/plan.h"

struct sequence_pooling {
    int32_t count; /* of vectors */
    int32_t width;
    /* [count] One position for each vector, ascending. NULL if a single vector pools all positions from
     * `first` on. */
    int32_t *positions;
    int32_t first;
    int32_t second_type_from; /* as in `struct pooling_request` */
    float *vectors;           /* [count, width] */
};

/* `*length` comes in as the prompt's length. For a decoder it is lowered to end at the last position that a
 * vector needs. */
struct sequence_pooling *sequence_pooling_create(const struct model_config *model,
                                                 const struct pooling_request *request, const int32_t *prompt,
                                                 int32_t *length);
void sequence_pooling_destroy(struct sequence_pooling *pooling);

/* The first position that must be run for the vectors from `next` on. */
int32_t sequence_pooling_start(const struct sequence_pooling *pooling, int32_t next);

/* Adds the `plan_pool` entries for the run that `plan` gets next. That run is the sequence's last if `ends`.
 * `next` is the first vector that no earlier run completes. Returns how many vectors this run completes. */
int32_t sequence_pooling_plan(const struct sequence_pooling *pooling, int32_t next, struct range positions,
                              bool ends, struct plan *plan);
