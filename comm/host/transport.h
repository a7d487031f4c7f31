/* The two ways in which host memory travels. Each moves a bounded piece; group.c cuts messages into such
 * pieces. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/numbers.h"

#define PIECE_BYTES (128 * KIB)

struct transport {
    void (*all_reduce)(struct transport *self, float *values, size_t count);
    /* Rank r's piece goes to `all` + r * `stride`. */
    void (*all_gather)(struct transport *self, const void *mine, size_t bytes, char *all, size_t stride);
    void (*broadcast)(struct transport *self, void *data, size_t bytes);
    void (*destroy)(struct transport *self);
    int32_t rank;
    int32_t count;
};

struct transport *transport_over_mpi(int32_t rank, int32_t count);

/* Collective over `setup`. NULL on every rank if any could not map the memory. */
struct transport *transport_in_shared_memory(struct transport *setup);

/* out = the sum of `parts` arrays that lie `stride` floats apart, first to last. */
void transport_sum(float *restrict out, const float *restrict first, size_t stride, int32_t parts,
                   size_t count);
