/* Collectives on host memory. comm/host implements this interface and back ends call it, so that no kernel
 * sees MPI. Every rank makes the same calls in the same order, from one thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A communicator over some of a replica's shards. A back end is given the one for its own pipeline stage. */
struct collectives {
    int32_t rank;
    int32_t count;
    int32_t stage;
    int32_t stage_count;
    int32_t seat;         /* this shard's index among the shards on its host, of all stages and replicas */
    int32_t seats;        /* the number of shards on this host */
    uint64_t host_memory; /* this shard's share of the host's memory, in bytes; 0 if unknown */
    bool on_one_host;
    struct collectives *job; /* all shards of the replica; NULL if this communicator already has them all */
    /* NULL, or the shards with which this one divides its KV cache by position; see team.h. */
    struct collectives *team;

    /* Sums in place, adding in rank order whatever the length. */
    void (*all_reduce)(struct collectives *self, float *values, size_t count);
    /* For numbers whose sum is exact in any order. */
    void (*all_reduce_exact)(struct collectives *self, double *values, size_t count);
    /* `all` receives `bytes` from each rank, in rank order. */
    void (*all_gather)(struct collectives *self, const void *mine, void *all, size_t bytes);
    /* Both are [ranks, bytes]. Part r of `sent` goes to rank r, and part r of `received` comes from it. */
    void (*all_to_all)(struct collectives *self, const void *sent, void *received, size_t bytes);
    /* Rank 0 is the sender. A rank that waits long sleeps instead of spinning. */
    void (*broadcast)(struct collectives *self, void *data, size_t bytes);
    /* `send` goes to the same rank of the next pipeline stage, and `receive` comes from the same rank of the
     * previous one. A send may block until its receive is called. */
    void (*send)(struct collectives *self, const void *data, size_t bytes);
    void (*receive)(struct collectives *self, void *data, size_t bytes);

    /* Reports that this shard is making progress. The all-reduces do so themselves. */
    void (*note_progress)(void);
};

static inline struct collectives *collectives_job(struct collectives *stage)
{
    return stage->job ? stage->job : stage;
}

/* The least of all ranks' numbers. Collective. */
int32_t collectives_least(struct collectives *ranks, int32_t own);

/* The collectives of a process that is the only shard. */
struct collectives collectives_alone(void);
