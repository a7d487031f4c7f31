/* The two transports for host memory: MPI and shared memory. Each call moves a piece of bounded size; group.c
 * cuts messages into such pieces. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/numbers.h"

#define PIECE_BYTES (128 * KIB)

struct transport {
    /* Of floats or doubles, as `size` says. */
    void (*all_reduce)(struct transport *self, char *values, size_t count, size_t size);
    /* Rank r's piece goes to `all` + r * `stride`. */
    void (*all_gather)(struct transport *self, const void *mine, size_t bytes, char *all, size_t stride);
    /* The piece for rank r, and that from it, lie r * `stride` into the arrays. All pieces together are no
     * larger than another call's one. */
    void (*all_to_all)(struct transport *self, const char *sent, size_t bytes, char *received, size_t stride);
    void (*broadcast)(struct transport *self, void *data, size_t bytes);
    void (*destroy)(struct transport *self);
    int32_t rank;
    int32_t count;
};

struct transport *transport_over_mpi(MPI_Comm shards);
/* Waits like MPI_Wait, but sleeps instead of spinning. The sleeps grow with the wait, up to `longest_nap`
 * seconds. */
void transport_wait(MPI_Request *request, double longest_nap);

/* Collective over `setup`. NULL on every rank if any could not map the memory. */
struct transport *transport_in_shared_memory(struct transport *setup);

/* out = the sum of `parts` arrays that lie `stride` bytes apart, first to last. */
void transport_sum(char *restrict out, const char *restrict first, size_t stride, int32_t parts, size_t count,
                   size_t size);
