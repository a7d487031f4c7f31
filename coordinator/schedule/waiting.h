/* The sequences that have no slot, in the order of `sequence_precedes`.
 *
 * They are kept in lanes of sequences that are alike: one adapter, and a similar number of tokens to read. A
 * walk merges the lanes, and can pass a whole lane at once. So a step costs the same however many sequences
 * wait for an adapter, or behind a long prompt. */
#pragma once

#include "coordinator/schedule/sequence.h"

struct lane {
    uint64_t adapter;
    int32_t size_class; /* each class has twice the tokens of the one below; or LANE_OF_RESUMERS */
    struct sequence_list sequences; /* never empty */
    struct sequence *newest; /* NULL, or the last that was added: the next one likely belongs beside it */
    struct sequence *next;   /* in the current walk; NULL once the walk is done with this lane */
};

/* For sequences that have run before, or have output. A lane of any other class holds only new requests. */
enum {
    LANE_OF_RESUMERS = -1
};

/* All zeros is an empty queue. */
struct waiting {
    ARRAY(struct lane *) lanes;
    ARRAY(struct lane *) walked; /* the lanes of the current walk */
};

/* The queue must be empty. */
void waiting_free(struct waiting *waiting);

int32_t waiting_size_class(int32_t tokens_to_read);
void waiting_add(struct waiting *waiting, struct sequence *sequence, int32_t size_class);
/* May be called during a walk. */
void waiting_remove(struct waiting *waiting, struct sequence *sequence);

/* Begins a walk over the lanes for which `is_open` is true. It may miss sequences that are added later. */
void waiting_begin_walk(struct waiting *waiting,
                        bool (*is_open)(const void *context, const struct lane *lane), const void *context);
/* The first sequence that the walk has not passed, or NULL. */
struct sequence *waiting_peek(const struct waiting *waiting);
/* Both functions skip the sequence that `waiting_peek` returned. `waiting_pass_lane` also skips the rest of
 * its lane. */
void waiting_pass(const struct sequence *sequence);
void waiting_pass_lane(const struct sequence *sequence);
