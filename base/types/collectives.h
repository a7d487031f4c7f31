/* How a shard's host memory reaches the other shards. comm/host implements this and back ends call it, so
 * that no kernel sees MPI. Every rank makes the same calls in the same order, from one thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Some of a replica's shards. A back end is given those of its own pipeline stage. */
struct collectives {
    int32_t rank;
    int32_t count;
    int32_t stage;
    int32_t stage_count;
    int32_t seat;         /* among the shards on this host, of all stages and replicas */
    int32_t seats;        /* how many those are */
    uint64_t host_memory; /* this shard's share of it; 0 if that is not known */
    bool on_one_host;
    struct collectives *job; /* all the replica's shards; NULL if these are all */

    /* Sums in place, adding in rank order whatever the length. */
    void (*all_reduce)(struct collectives *self, float *values, size_t count);
    /* For numbers whose sum is exact in any order. */
    void (*all_reduce_exact)(struct collectives *self, double *values, size_t count);
    /* `all` receives `bytes` from each rank, in rank order. */
    void (*all_gather)(struct collectives *self, const void *mine, void *all, size_t bytes);
    /* From rank 0. A long wait here sleeps. */
    void (*broadcast)(struct collectives *self, void *data, size_t bytes);
    /* To the same rank of the next stage, and from that of the one before. A send may wait for its receive.
     */
    void (*send)(struct collectives *self, const void *data, size_t bytes);
    void (*receive)(struct collectives *self, void *data, size_t bytes);

    /* Says that this shard is getting on with its work. Each sum says so by itself. */
    void (*note_progress)(void);
};

static inline struct collectives *collectives_job(struct collectives *stage)
{
    return stage->job ? stage->job : stage;
}

/* The collectives of a process that is the only shard. */
struct collectives collectives_alone(void);
