/* The scheduler's side of KV outside the device (comm/link/offload.h). It keeps no index: before a sequence
 * with a long miss is admitted, the shards are asked. What they have is restored into the prefix cache, where
 * the admission then finds it. */
#pragma once

#include "comm/link/offload.h"
#include "coordinator/schedule/cache/cache.h"
#include "coordinator/schedule/sequence.h"

/* All zeros is no offloading. */
struct offload_limits {
    int32_t shards; /* which all answer a query */
    double timeout; /* after which a query counts as a miss */
    double epoch;   /* the seconds since 1970 when the scheduler's time is 0 */
    uint64_t salt;  /* part of every key */
};

struct offload_counts {
    uint64_t asked_tokens;
    uint64_t restored_tokens;
};

/* One query, from its sending until its sequence is admitted. */
struct fetch {
    struct sequence *sequence;
    struct offload_query query;
    struct offload_key *keys; /* [query.count] */
    offload_parts *found;     /* [query.count] what all answers so far have */
    int32_t unanswered;
    double asked_at;
};

struct offloader {
    struct offload_limits limits;
    ARRAY(struct fetch) fetches;
    uint64_t tickets;
    struct buffer saves;  /* a frame, which must follow the plans so far and precede the next */
    struct buffer orders; /* frames that must precede the plan being made */
    bool has_unsettled_moves;
    struct offload_counts counts;
};

struct scheduler;

void offloader_free(struct offloader *offloader);

/* Saves the blocks that the sequence has published or found since the last call. */
void offload_save(struct scheduler *scheduler, struct sequence *sequence);
/* Saves the snapshot in that slot, which lies at the end of the sequence's published blocks. */
void offload_save_state(struct scheduler *scheduler, struct sequence *sequence, int32_t slot);

enum offload_turn {
    OFFLOAD_READY,
    OFFLOAD_ASKING, /* others may go ahead of it meanwhile */
    OFFLOAD_LATER,  /* too much is being asked for those ahead of it */
};

/* For a waiting sequence that is next in line. Asks the shards, if that is due. */
enum offload_turn offload_ask(struct scheduler *scheduler, struct sequence *sequence);
/* Restores what was found for the sequence, if a seat is free and `needed` pages would fit. */
void offload_restore(struct scheduler *scheduler, struct sequence *sequence, int64_t needed);
/* For a sequence that waits no longer. */
void offload_forget(struct scheduler *scheduler, struct sequence *sequence);
