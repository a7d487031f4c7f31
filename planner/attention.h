/* What attention costs one shard in a step, over all its layers. */
#pragma once

#include "planner/estimate.h"

struct step_shape {
    double rows;
    double draws;
    double runs;
    double keys_read; /* by all sequences together */
    double keys_per_row;
};

struct attention_cost {
    double bytes_read;
    double operations;
    double bytes_sent; /* to the other members of its team */
    double exchanges;  /* the collectives in which it sends those */
};

struct attention_cost attention_cost_of(const struct question *question, const struct footprint *footprint,
                                        struct step_shape step);
