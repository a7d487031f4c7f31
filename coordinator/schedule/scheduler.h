/* Continuous batching: which rows of which sequences make up each step. No I/O and no clock.
 *
 * Sequences are served in order of priority, then of arrival. A step has one budget of rows, which decoding
 * sequences take first and prompts fill in chunks. When pages run out, the last running sequence gives its
 * own up, and computes them again later. Plans are made ahead of results, so a sequence that ends on a token
 * may have run one row too many.
 *
 * With several pipeline stages, the stage that samples is not the one that embeds. A sequence then waits for
 * its token before its next row, and the decoding ones are spread over as many steps as there are stages.
 *
 * A forward-only task's sequence draws vectors in place of tokens. An encoder's has no pages and is never
 * chunked; one that is longer than the budget has a step to itself. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "comm/link/plan.h"
#include "coordinator/schedule/attachment.h"
#include "coordinator/schedule/pooling.h"

/* Which tokens a sequence may draw. NULL allows all. */
struct sequence_masks {
    const uint32_t *usual;
    const uint32_t *early; /* for a token before `early_length` */
    int32_t early_length;
    int32_t words;
    bool changed; /* the owner sets this when it rewrites either */
};

/* What a sequence's owner does between a result and the sequence's next draw. */
enum steering {
    STEER_NOTHING,
    STEER_MASKS, /* rewrites them; the next step's rows run meanwhile, and only its draws wait */
    /* Picks the token: the sequence is parked until `scheduler_continue`. The whole next step waits, since a
     * round trip costs less than a step for such sequences alone. */
    STEER_TOKENS,
};

/* Its owner fills in the first group of fields, owns what they point to, and zeroes the rest. */
struct sequence {
    void *owner;
    ARRAY(int32_t) tokens; /* the prompt; the scheduler appends each sampled token */
    int32_t prompt_length;
    struct span_list spans; /* within the prompt */
    int32_t max_length;     /* of prompt and output together; above the prompt's length */
    struct sampling sampling;
    const struct token_bias *biases; /* by ascending id */
    int32_t bias_count;
    struct sequence_masks masks;
    enum steering steering;
    struct sample *prompt_samples; /* where the scheduler puts those of the prompt's tokens after the first */
    int32_t unscored;              /* how many of those are still to come */
    int32_t prompt_logprobs;
    struct sequence_pooling
        *pooling; /* NULL unless forward-only; `unscored` then counts all its vectors but the last */
    uint64_t cache_salt;
    uint64_t adapter; /* 0, or a well-mixed number that no other adapter has ever had */
    /* Unless 0: sequences of one family share what they have computed, even without prefix caching. */
    uint64_t family;
    int32_t priority; /* lower first */
    uint64_t arrival; /* 0, or a sibling's, to take its place in the order */

    int32_t cached_tokens; /* of the prompt, found in the prefix cache */
    bool was_admitted;
    double admitted_at; /* first; see `scheduler_set_time` */
    bool is_parked;
    int32_t slot;         /* -1 while waiting */
    int32_t adapter_slot; /* while it runs: as in `plan_admission` */
    int32_t planned;      /* positions whose keys and values are computed or on their way */
    int32_t settled;      /* those of them that were before its last run */
    int32_t pending;      /* new tokens on their way back */
    int32_t scores_pending;
    const uint32_t *mask_sent;
    uint64_t plans_until; /* one past the number of the last plan with rows of it */
    ARRAY(int32_t) pages;
    int32_t pages_sent;
    int32_t pages_published;
    uint64_t prefix; /* the page pool's name for the published pages */
    TAILQ_ENTRY(sequence) queue;
};

struct scheduler_limits {
    int32_t slots;
    int32_t rows;  /* per step */
    int32_t pages; /* at least enough for any one sequence; 0 for an encoder */
    int32_t stages;
    int32_t steps_in_flight; /* a step may be two plans */
    bool prefix_caching;
    struct store_shape store;
    int32_t adapter_slots;
};

struct adapter_load {
    uint64_t adapter;
    int32_t slot; /* from 0 */
};

struct scheduler_counts {
    int32_t running;
    int32_t waiting;
    int32_t pages;
    int32_t pages_used;
    uint64_t preemptions;
    uint64_t steps;
    uint64_t tiles_encoded;
};

struct scheduler;

struct scheduler *scheduler_create(struct scheduler_limits limits);
/* All sequences must have been removed. */
void scheduler_destroy(struct scheduler *scheduler);

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);
/* At any time, finished or not. Its pages are free on return, and its samples in flight are dropped. It may
 * then be added to any scheduler. */
void scheduler_remove(struct scheduler *scheduler, struct sequence *sequence);

/* Gives a parked sequence its token. */
void scheduler_continue(struct sequence *sequence, int32_t token);

bool scheduler_is_in_flight(const struct scheduler *scheduler, const struct sequence *sequence);
/* How many of the sequence's tokens the prefix cache holds now. */
int32_t scheduler_cached_tokens(const struct scheduler *scheduler, const struct sequence *sequence);

bool scheduler_holds_adapter(const struct scheduler *scheduler, uint64_t adapter);
/* An adapter that a sequence waits for, and the slot that it is to be loaded into. Call it until it is false,
 * before each round of plans. See adapter_slots.h. */
bool scheduler_next_load(struct scheduler *scheduler, struct adapter_load *load);
/* After a failure, remove the sequences that wait for that adapter, or it is asked for again. */
void scheduler_end_load(struct scheduler *scheduler, int32_t slot, bool succeeded);

/* The time of the next plans, which only marks the sequences that they admit. */
void scheduler_set_time(struct scheduler *scheduler, double now);
/* The next plan, valid until the next call; NULL if nothing can run or enough steps are in flight. */
const struct plan *scheduler_plan(struct scheduler *scheduler);

/* How many samples the oldest plan in flight asked for; -1 if that is not plan `number`. */
int32_t scheduler_expected_samples(const struct scheduler *scheduler, uint64_t number);

/* Takes the oldest plan's result. Each new token is appended to its sequence, or parks it, and is announced
 * to `on_token`, which may add and remove sequences, and must remove one that has reached its `max_length`.
 */
void scheduler_complete(struct scheduler *scheduler, const struct sample *samples,
                        void (*on_token)(struct sequence *sequence, const struct sample *sample));

/* The same for a forward-only task, whose result has a vector for each sample. `on_done` must remove a
 * sequence that has them all. */
void scheduler_complete_vectors(struct scheduler *scheduler, const float *vectors, int32_t width,
                                void (*on_done)(struct sequence *sequence));

struct scheduler_counts scheduler_counts(const struct scheduler *scheduler);
