/* Spells out `batch.coordinates` for a model with M-RoPE. */
#pragma once

#include "comm/link/plan.h"
#include "kernels/batch.h"

enum {
    COORDINATE_AXES = 3
};

/* Fills coordinates[the batch's rows, axes], and gives them to the batch. Does nothing if they are NULL. */
void coordinates_apply(int32_t *coordinates, const struct plan *plan, struct batch *batch);
