/* How a shard's host memory reaches the other shards. comm/host implements this and back ends call it, so
 * that no kernel sees MPI. Every rank makes the same calls in the same order, from one thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct collectives {
    int32_t rank;
    int32_t count;
    int32_t host_rank;  /* among the shards on this host */
    int32_t host_count; /* shards on this host */

    /* Sums in place, adding in rank order whatever the length. */
    void (*all_reduce)(struct collectives *self, float *values, size_t count);
    /* `all` receives `bytes` from each rank, in rank order. */
    void (*all_gather)(struct collectives *self, const void *mine, void *all, size_t bytes);
    /* From rank 0. A long wait here sleeps. */
    void (*broadcast)(struct collectives *self, void *data, size_t bytes);
};

/* The collectives of a process that is the only shard. */
struct collectives collectives_alone(void);
