/* What the scheduler runs: one prompt and one line of output, with its place on a replica. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "comm/link/plan.h"
#include "coordinator/schedule/attachment.h"
#include "coordinator/schedule/cache/block_tables.h"
#include "coordinator/schedule/odds.h"
#include "coordinator/schedule/pooling.h"

/* Which tokens a sequence may draw. NULL allows all. */
struct sequence_masks {
    const uint32_t *usual;
    const uint32_t *early; /* for a token before `early_length` */
    int32_t early_length;
    int32_t words;
    bool changed; /* the owner sets this when it rewrites either mask */
};

/* The mask for the draw of the token at `position`. */
static inline const uint32_t *sequence_masks_at(const struct sequence_masks *masks, int32_t position)
{
    return position < masks->early_length ? masks->early : masks->usual;
}

/* What a sequence's owner does between a result and the sequence's next draw. */
enum steering {
    STEER_NOTHING,
    /* The owner rewrites the masks; the next step's rows run meanwhile, and only its sampling waits. */
    STEER_MASKS,
    /* The owner picks the token, and the sequence is parked until `scheduler_continue`. The whole next step
     * waits, since a round trip costs less than an extra step for such sequences alone. */
    STEER_TOKENS,
};

struct sequence;

/* The owner's guess at the tokens after the sequence's last one. The scheduler may take some leading ones as
 * proposals: the sequence's next run computes them as extra rows, and samples after each. A sample is
 * accepted if all samples before it equalled their proposals. So one result may give the sequence several
 * tokens, the same that it would have got one by one. All zeros guesses nothing. */
struct sequence_draft {
    int32_t count;
    float chances[SAMPLING_MAX_PROPOSALS]; /* that the tokens up to this one are all right */
    int32_t tokens[SAMPLING_MAX_PROPOSALS];
    /* Needed with STEER_MASKS, and called for one `index` after the other from 0. Returns the masks that
     * would hold after `tokens[index]`, with `changed` set if they differ from those before it. NULL if that
     * token cannot be drawn, or would be the last. */
    struct sequence_masks *(*look_ahead)(struct sequence *sequence, int32_t index);
};

/* What was asked. The sequence's owner fills it in, and owns what it points to. */
struct sequence_request {
    const int32_t *prompt; /* several sequences may point to one */
    int32_t prompt_length;
    int32_t max_length;     /* of prompt and output together; above the prompt's length */
    struct span_list spans; /* within the prompt */
    struct sampling sampling;
    const struct token_bias *biases; /* by ascending id */
    int32_t bias_count;
    const int32_t *listed; /* NULL, or as in `batch_draw` */
    enum steering steering;
    struct sequence_masks masks;
    /* From `samples_create`: NULL, or where the scores of the prompt's tokens after the first go. */
    struct sample *prompt_samples;
    int32_t prompt_logprobs;          /* how many top tokens each of those lists */
    int32_t priority;                 /* lower first */
    struct sequence_pooling *pooling; /* NULL unless the task is forward-only */
    uint64_t cache_salt;
    struct digest cache_scope; /* of the salt and the adapter, in a form that outlives the process */
    uint64_t adapter; /* 0, or the adapter's key: a well-mixed number that no other adapter has ever had */
    /* 0, or a number common to the choices or beams of one prompt. They share the KV pages that they have
     * computed, even without prefix caching. */
    uint64_t fork_group;
};

/* How far the sequence has come. The owner sets `scores_left`, may put first tokens into `output`, and frees
 * `output`. */
struct sequence_progress {
    ARRAY(int32_t) output; /* the scheduler appends each sampled token */
    /* Results that must come back before its first token: the scores of its prompt's tokens, or all but the
     * last vector of a forward-only task. */
    int32_t scores_left;
    int32_t scores_in_flight;         /* the part of `scores_left` that plans have asked for */
    int32_t tokens_in_flight;         /* new tokens that plans have asked for and that are not back yet */
    int32_t planned;                  /* positions whose KV is computed, or will be by the plans so far */
    int32_t computed_before_last_run; /* positions whose KV existed before its latest planned run */
    int32_t cached_tokens;            /* of the prompt, found in the prefix cache at its first admission */
    /* While a run with proposals has samples to come: the position of its first proposal. Otherwise 0. */
    int32_t verifies_from;
    bool is_parked; /* it waits for its owner to pick a token; see STEER_TOKENS */
    bool was_admitted;
    double admitted_at; /* the time of its first admission; see `scheduler_set_time` */
};

/* What a model that drafts has done for a sequence since its admission. */
struct sequence_drafting {
    int32_t computed;     /* the drafter's rows that are in its cache, and are of the sequence's own tokens */
    int32_t noted_blocks; /* see `page_pool_note_drafted` */
    int32_t position;     /* of the first token of its last draft */
    int32_t count;        /* of that draft's tokens; 0 once one of them was wrong */
    int32_t tokens[SAMPLING_MAX_PROPOSALS];
    struct odds odds[2]; /* of a draft's first token, and of a later one if those before it were right */
    int32_t retries;     /* how often in a row poor odds were forgotten */
};

/* The sequence's place in one scheduler. The owner zeroes this struct, and may set `arrival`. */
struct sequence_placement {
    /* The sequence's place in the order of arrival. The owner gives 0 to put it last, or a sibling's
     * value. */
    uint64_t arrival;
    TAILQ_ENTRY(sequence) queue; /* among the running sequences, or in its lane */
    struct lane *lane;           /* while it waits; see waiting.h */
    int32_t slot;                /* on the shards; -1 while it waits */
    int32_t adapter_slot;        /* while it runs: as in `plan_admission` */
    int32_t admitted_tokens;     /* while it runs: how many tokens its admission sent */
    int32_t depth;               /* how many proposals the plan being made may give it */
    uint64_t plans_until;        /* one past the number of the last plan that has rows of this sequence */
    const uint32_t *mask_sent;   /* the token mask that its slot has */
    bool has_asked;              /* while it waits: the shards were asked for its KV outside the device */
    struct block_tables tables;
};

struct sequence {
    void *owner;
    struct sequence_request request;
    struct sequence_progress progress;
    struct sequence_placement placement;
    /* The scheduler empties it at each token. The owner may then write it, unless `verifies_from` says that
     * the next token follows at once. */
    struct sequence_draft draft;
    struct sequence_drafting drafting; /* the scheduler's */
};

TAILQ_HEAD(sequence_list, sequence);

/* The order in which sequences are served: by priority, then by arrival. */
static inline bool sequence_precedes(const struct sequence *one, const struct sequence *other)
{
    return one->request.priority != other->request.priority
               ? one->request.priority < other->request.priority
               : one->placement.arrival < other->placement.arrival;
}

/* Whether the sequence has run before. If it waits, it was preempted or has lost its shards. */
static inline bool sequence_has_run(const struct sequence *sequence)
{
    return sequence->progress.was_admitted || sequence->progress.output.count > 0;
}

/* The tokens that the coordinator knows: the prompt, and the output that has come back. */
static inline int32_t sequence_token_count(const struct sequence *sequence)
{
    return sequence->request.prompt_length + (int32_t)sequence->progress.output.count;
}

static inline int32_t sequence_token(const struct sequence *sequence, int32_t position)
{
    return position < sequence->request.prompt_length
               ? sequence->request.prompt[position]
               : sequence->progress.output.items[position - sequence->request.prompt_length];
}

/* Its tokens, counting those that only the shards know so far. */
static inline int32_t sequence_length(const struct sequence *sequence)
{
    return sequence_token_count(sequence) + sequence->progress.tokens_in_flight;
}

static inline bool sequence_awaits_samples(const struct sequence *sequence)
{
    return sequence->progress.tokens_in_flight > 0 || sequence->progress.scores_in_flight > 0;
}

/* Whether its next run follows a token that it has sampled, or is the last row of its prompt alone. */
static inline bool sequence_decodes(const struct sequence *sequence)
{
    return sequence->placement.plans_until > 0 &&
           (sequence_length(sequence) - sequence->progress.planned == 1 ||
            sequence->progress.planned >= sequence->placement.admitted_tokens);
}

/* The first of its vectors that no plan has yet asked for. */
int32_t sequence_next_vector(const struct sequence *sequence);
/* The first row whose logits or hidden state are still wanted. */
int32_t sequence_first_draw(const struct sequence *sequence);
/* How many leading blocks the sequence may take from the prefix cache. They end before the row of
 * `sequence_first_draw`, which must be computed. */
int32_t sequence_sharable_blocks(const struct sequence *sequence);

void sequence_copy_tokens(const struct sequence *sequence, struct range positions, int32_t *out);
/* How many leading tokens the two sequences have in common, up to `most`. Both must have at least `most`
 * tokens. */
int32_t sequence_common_tokens(const struct sequence *one, const struct sequence *other, int32_t most);

/* Inserts it in the order of `sequence_precedes`, after its equals. The search starts at `near`, which is in
 * the list, or at the list's end if that is NULL. */
void sequence_list_insert(struct sequence_list *list, struct sequence *sequence, struct sequence *near);
