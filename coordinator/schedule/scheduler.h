/* Continuous batching: which rows of which sequences make up each step. No I/O and no clock.
 *
 * Sequences are served in order of priority, then of arrival. A step has one budget of rows, which decoding
 * sequences take first and prompts fill in chunks; rows.c has the rules. When pages run out, the last running
 * sequence gives its own up, and computes them again later. Plans are made ahead of results, so a sequence
 * that ends on a token may have run one row too many.
 *
 * With several pipeline stages, the stage that samples is not the one that embeds. A sequence then waits for
 * its token before its next row, and the decoding ones are spread over as many steps as there are stages.
 *
 * A decoding sequence may have a draft of its next tokens. depths.c decides how much of it a step verifies. A
 * model's drafts take a plan of their own before that step.
 *
 * A forward-only task's sequence draws vectors in place of tokens. An encoder's has no pages and is never
 * chunked; one that is longer than the budget has a step to itself. */
#pragma once

#include "coordinator/schedule/offload.h"
#include "coordinator/schedule/sequence.h"
#include "coordinator/schedule/step_cost.h"

/* A model that drafts on the shards. All zeros for none. */
struct drafter_limits {
    float cost;   /* a first guess at the time of one of its passes, as a share of a step of as many rows */
    int32_t lead; /* its row at position t takes the token at t + this */
    int32_t context; /* the most rows that it can have */
    int32_t window;  /* if not 0, it has one layer, which reads only so many rows */
};

/* All zeros verifies no drafts. */
struct speculation_limits {
    int32_t depth; /* the most proposals of one run */
    enum step_cost_kind device;
    /* Steps are timed, and depths follow those times. That is right only if no bit depends on the batch. */
    bool follows_clock;
    struct drafter_limits drafter;
};

struct scheduler_limits {
    int32_t slots;
    int32_t rows;  /* per step */
    int32_t draws; /* per step; 0 stands for `slots` */
    int32_t pages; /* at least enough for any one sequence; 0 for an encoder */
    struct cache_groups groups;
    int32_t state_slots; /* 0 without recurrent layers. See `link_most_running` */
    int32_t context;     /* the most tokens of a sequence */
    int32_t stages;
    int32_t steps_in_flight; /* a step may be two plans */
    /* A full step takes far longer than a round trip to the shards. So while a long prompt is read, no step
     * is planned ahead, and a request that arrives meanwhile gets into the next one. */
    bool has_slow_steps;
    bool prefix_caching;
    struct store_shape store;
    int32_t adapter_slots;
    struct speculation_limits speculation;
    struct offload_limits offload;
};

struct adapter_load {
    uint64_t adapter;
    int32_t slot; /* from 0 */
};

struct proposal_counts {
    uint64_t runs; /* that had proposals */
    uint64_t tokens;
    uint64_t accepted[SAMPLING_MAX_PROPOSALS]; /* by place in the run */
};

void proposal_counts_add(struct proposal_counts *total, const struct proposal_counts *more);
uint64_t proposal_counts_accepted(const struct proposal_counts *counts);

struct scheduler_counts {
    int32_t running;
    int32_t waiting;
    /* `pages` and `pages_used` are in units of KV_PAGE_TOKENS positions in all layers, which is one block of
     * every cache group. */
    int32_t pages;
    int32_t pages_used;
    bool has_windows; /* sliding layers release pages, so the pool holds more tokens than `pages` suggests */
    int32_t most_running;
    int32_t state_slots; /* each running sequence has one, if the model has recurrent layers */
    int32_t state_snapshots;
    uint64_t preemptions;
    uint64_t steps;
    uint64_t tiles_encoded;
    struct proposal_counts proposals;
    struct offload_counts offload;
};

struct scheduler;

struct scheduler *scheduler_create(struct scheduler_limits limits);
/* All sequences must have been removed. */
void scheduler_destroy(struct scheduler *scheduler);

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);
/* May be called at any time, whether or not the sequence has finished. Its pages are free on return, and its
 * samples in flight are dropped. It may then be added to any scheduler. */
void scheduler_remove(struct scheduler *scheduler, struct sequence *sequence);

/* Gives a parked sequence its token. */
void scheduler_continue(struct sequence *sequence, int32_t token);
/* Makes a parked sequence a copy of `leader`, which is a parked sequence of the same fork group with the same
 * prompt and length. The sequence keeps its slot and shares the leader's pages. The cost grows only with what
 * differs between the two. False, with nothing changed, if either has been preempted. */
bool scheduler_follow(struct scheduler *scheduler, struct sequence *sequence, const struct sequence *leader);

bool scheduler_is_in_flight(const struct scheduler *scheduler, const struct sequence *sequence);
/* How many of the sequence's tokens the prefix cache holds. For estimates: it may be a plan out of date. */
int32_t scheduler_cached_tokens(struct scheduler *scheduler, const struct sequence *sequence);

/* Sequences that are admitted from now on find nothing that the device has cached so far, nor anything that
 * the running ones add to that. Those blocks are evicted in their turn, so this cannot fail. Outside the
 * device they find only what was saved under `outside_salt`. */
void scheduler_forget_prefixes(struct scheduler *scheduler, uint64_t outside_salt);

bool scheduler_holds_adapter(const struct scheduler *scheduler, uint64_t adapter);
/* An adapter that a sequence waits for, and the slot that it is to be loaded into. Call it until it is false,
 * before each round of plans. See adapter_slots.h. */
bool scheduler_next_load(struct scheduler *scheduler, struct adapter_load *load);
/* After a failure, remove the sequences that wait for that adapter, or it is asked for again. */
void scheduler_end_load(struct scheduler *scheduler, int32_t slot, bool succeeded);

/* Call it before plans and results. The time goes into `admitted_at`, and has no effect on scheduling unless
 * `speculation_limits.follows_clock`. */
void scheduler_set_time(struct scheduler *scheduler, double now);
/* The next plan, valid until the next call; NULL if nothing can run or enough steps are in flight. */
const struct plan *scheduler_plan(struct scheduler *scheduler);

/* With offloading, these two append frames for the shards. Call the first before each `scheduler_plan`, and
 * the second after it. Send what they give before that plan. */
void scheduler_take_saves(struct scheduler *scheduler, struct buffer *out);
void scheduler_take_orders(struct scheduler *scheduler, struct buffer *out);
/* Takes the payload of a shard's LINK_OFFLOAD_FOUND. False if it fits no query. */
bool scheduler_take_found(struct scheduler *scheduler, struct link_reader payload);
/* Gives up the queries that are late, and says whether others are unanswered. */
bool scheduler_awaits_found(struct scheduler *scheduler);

/* How many samples the oldest plan in flight asked for; -1 if that is not plan `number`. */
int32_t scheduler_expected_samples(const struct scheduler *scheduler, uint64_t number);

/* Shows `visit` each sequence that the oldest plan's result has a sample for. It must change nothing. */
void scheduler_preview(const struct scheduler *scheduler, const struct sample *samples,
                       void (*visit)(const struct sequence *sequence, const struct sample *sample));
/* Takes the oldest plan's result. Each new token is appended to its sequence, or parks it, and is announced
 * to `on_token`. A sequence with proposals may get several. `on_token` may add and remove sequences, and must
 * remove one that has reached its `max_length`. */
void scheduler_complete(struct scheduler *scheduler, const struct sample *samples,
                        void (*on_token)(struct sequence *sequence, const struct sample *sample));

/* Like `scheduler_complete`, for a forward-only task, whose result has vectors in place of samples. `on_done`
 * must remove a sequence that has all its vectors. */
void scheduler_complete_vectors(struct scheduler *scheduler, const float *vectors, int32_t width,
                                void (*on_done)(struct sequence *sequence));

struct scheduler_counts scheduler_counts(const struct scheduler *scheduler);
