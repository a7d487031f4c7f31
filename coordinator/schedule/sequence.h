/* What the scheduler runs: one prompt and one line of output, with its place on a replica. */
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
    const int32_t *prompt; /* several sequences may point to one */
    int32_t prompt_length;
    int32_t max_length;     /* of prompt and output together; above the prompt's length */
    ARRAY(int32_t) output;  /* the scheduler appends each sampled token */
    struct span_list spans; /* within the prompt */
    struct sampling sampling;
    const struct token_bias *biases; /* by ascending id */
    int32_t bias_count;
    enum steering steering;
    struct sequence_masks masks;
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
    int32_t page_to_copy; /* NO_PAGE, or a page that it holds until its next run copies it over its last */
    const uint32_t *mask_sent;
    uint64_t plans_until; /* one past the number of the last plan with rows of it */
    ARRAY(int32_t) pages;
    int32_t pages_sent;
    int32_t pages_published;
    uint64_t prefix;   /* the page pool's name for the published pages */
    struct lane *lane; /* while it waits; see waiting.h */
    TAILQ_ENTRY(sequence) queue;
};

TAILQ_HEAD(sequence_list, sequence);

/* The order in which sequences are served: by priority, then by arrival. */
static inline bool sequence_precedes(const struct sequence *one, const struct sequence *other)
{
    return one->priority != other->priority ? one->priority < other->priority : one->arrival < other->arrival;
}

/* The tokens that the coordinator knows: the prompt, and the output that has come back. */
static inline int32_t sequence_token_count(const struct sequence *sequence)
{
    return sequence->prompt_length + (int32_t)sequence->output.count;
}

static inline int32_t sequence_token(const struct sequence *sequence, int32_t position)
{
    return position < sequence->prompt_length ? sequence->prompt[position]
                                              : sequence->output.items[position - sequence->prompt_length];
}

/* Its tokens, counting those that only the shards know so far. */
static inline int32_t sequence_length(const struct sequence *sequence)
{
    return sequence_token_count(sequence) + sequence->pending;
}

static inline bool sequence_awaits_samples(const struct sequence *sequence)
{
    return sequence->pending > 0 || sequence->scores_pending > 0;
}

/* The first of its vectors that no plan has yet asked for. */
int32_t sequence_next_vector(const struct sequence *sequence);
/* The first row whose logits or hidden state are still wanted. */
int32_t sequence_first_draw(const struct sequence *sequence);
/* How many leading pages it could take from the prefix cache, without missing such a row. */
int32_t sequence_sharable_pages(const struct sequence *sequence);

void sequence_copy_tokens(const struct sequence *sequence, struct range positions, int32_t *out);
/* How many leading tokens are the same in both, up to `most`, which both have. */
int32_t sequence_common_tokens(const struct sequence *one, const struct sequence *other, int32_t most);

/* Inserts it in the order of `sequence_precedes`, after its equals. The search starts at `near`, which is in
 * the list, or at the list's end if that is NULL. */
void sequence_list_insert(struct sequence_list *list, struct sequence *sequence, struct sequence *near);
