/* One step, as the coordinator orders it. A shard keeps each admitted sequence in a slot, so a plan carries
 * only what changed: a decoding sequence costs one `struct plan_run`, and a block's page numbers every
 * sixteenth step.
 *
 * Shards apply the lists in the order they stand here, and run plans in the order they were sent. A page or
 * slot may therefore be given to another sequence while a plan that uses it is still on its way.
 *
 * A step comes as two plans when a token mask depends on a result that is not back yet. The first computes
 * the logits while the coordinator makes the masks, and its result has no samples. The second has only
 * `late_masks` and `masks`, and draws.
 *
 * A plan with `drafts` is no step, but runs the drafter. It has only those and `tokens`, and is sent only
 * when no other plan is unanswered. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/memory.h"
#include "base/types/kv_page.h"
#include "base/types/sampling.h"
#include "comm/link/link.h"

struct plan_admission {
    struct sampling sampling;
    int32_t slot;
    int32_t token_count; /* from `plan.tokens`: the prompt, and what was generated before a preemption */
    int32_t prompt_length;
    int32_t prompt_logprobs; /* how many top tokens to list for each scored token of the prompt */
    int32_t bias_count;      /* from `plan.biases`, by ascending id */
    int32_t listed_count;    /* 0, or `sampling.logprobs` ids from `plan.listed`; see `batch_draw.listed` */
    int32_t adapter;         /* a loaded adapter slot, from 1; 0 for the base model */
};

enum plan_mask {
    PLAN_NO_MASK,
    PLAN_SAME_MASK, /* the mask that this slot was last given */
    PLAN_NEW_MASK,  /* from `plan.masks` */
};

/* Stands for the token that the slot sampled last. With it, the coordinator can send the next plan before the
 * result of this one is back. */
enum {
    PLAN_LAST_SAMPLED = -1
};

/* A run is one sequence's consecutive rows in a step. Before its proposals, either all of its rows are
 * admitted tokens or none is. In the second case it has several such rows only if it repeats accepted
 * proposals for the sake of a recurrent state, and all but the last take their tokens from `plan.repeated`.
 */
struct plan_run {
    int32_t slot;
    int32_t first_position;
    int32_t row_count;
    /* How many entries of the slot's block tables stay: all, unless the slot's beam now continues another
     * beam. */
    int32_t kept_blocks;
    int32_t new_blocks; /* how many entries follow the kept ones; see `plan.pages` */
    /* A token is sampled after each of the run's last `draws` rows. Where the next token is one that was
     * admitted, that token is only scored. */
    int32_t draws;
    int32_t last_token; /* of the last row before its proposals: an id, or PLAN_LAST_SAMPLED */
    /* The run's last `proposals` rows are drafted tokens, taken from `plan.proposals`. Each has a draw. */
    int32_t proposals;
    int32_t mask; /* enum plan_mask, for the draw of a new token */
};

struct plan_proposal {
    int32_t token;
    /* An enum plan_mask for the draw after it. PLAN_SAME_MASK means the mask of the draw before, and a new
     * mask does not become the slot's. */
    int32_t mask;
};

/* A sequence's rows in the drafter's first pass. Each further pass has one row, for the token that the pass
 * before drew. The slot has the pages for all of them. The result has each draft's samples in turn. */
struct plan_draft {
    int32_t slot;
    int32_t first_position;
    int32_t row_count; /* their tokens are the next of `plan.tokens` */
    int32_t depth;     /* how many tokens to draw; 0 only fills the drafter's cache */
};

/* The state slots of one run, as in `struct batch_state`. No slot is in two runs of a plan. */
struct plan_state {
    int32_t source; /* -1 for a run at position 0 */
    int32_t target;
    int32_t snapshot;
    int32_t snapshot_rows;
};

/* Rows of the step whose input embeddings come from the store of supplied rows, whatever their token ids. */
struct plan_supply {
    struct range rows;
    int32_t first_stored;
};

/* Rows of the step whose coordinates for M-RoPE are not simply their positions. */
struct plan_stretch {
    struct range rows;
    int32_t origin;  /* all three coordinates of an image's first token, or of the text's first row here */
    int32_t columns; /* of the image's tokens; 0 for text */
    int32_t skipped; /* the image's tokens before these rows */
};

/* A frame that must reach the first stage before the plan does. */
struct plan_delivery {
    struct link_attachment header;
    const void *data;
    size_t size;
};

/* Positions of a run that count towards a vector of a forward-only task. */
struct plan_pool {
    int32_t run; /* in `plan.runs` */
    int32_t first_position;
    int32_t row_count;
    /* How many earlier positions, which the slot has already run, count towards the same vector. */
    int32_t earlier;
    int32_t completes; /* whether the vector is in this plan's result */
};

struct plan {
    uint64_t number;
    bool defers_draws;      /* sampling is left to the next plan */
    ARRAY(int32_t) retired; /* slots */
    ARRAY(struct plan_admission) admissions;
    ARRAY(int32_t) tokens;
    ARRAY(struct token_bias) biases;
    ARRAY(int32_t) listed;
    ARRAY(struct page_copy) copies; /* made before the step, on every stage; no target is also a source */
    ARRAY(struct page_copy) state_copies; /* between state slots; made before the step, one after the other */
    ARRAY(struct plan_run) runs;
    ARRAY(struct plan_state) states; /* for each run, if the model has recurrent layers */
    ARRAY(int32_t) repeated;
    ARRAY(struct plan_proposal) proposals;
    /* For each run and each cache group in turn, the pages of each new block, from `cache_group_first_block`
     * of the run's first position on. */
    ARRAY(int32_t) pages;
    ARRAY(int32_t) late_masks; /* an enum plan_mask for each draw that was deferred */
    ARRAY(uint32_t) masks;     /* see `plan_add_mask`; in the order of their draws */
    ARRAY(struct plan_pool) pools;
    ARRAY(int32_t) second_types; /* for each of an encoder's runs: 0, or the first position of token type 1 */
    ARRAY(struct plan_supply) supplies;
    ARRAY(struct plan_stretch) stretches;
    ARRAY(struct plan_draft) drafts; /* from the deepest on */

    ARRAY(struct plan_delivery) deliveries; /* not part of the plan's own frame */
};

/* Empties the lists and keeps their memory. */
void plan_clear(struct plan *plan);
void plan_free(struct plan *plan);

/* Appends a token mask of `words` words to `plan.masks`. Outside strings a grammar allows few tokens, so a
 * mask that is mostly zeros is stored as its other words alone. */
void plan_add_mask(struct plan *plan, const uint32_t *mask, int32_t words);
/* Reads the mask at `*taken` in `plan.masks`, and moves `*taken` past it. False if it is malformed. */
bool plan_take_mask(const struct plan *plan, size_t *taken, uint32_t *mask, int32_t words);

/* Whether the plan's states and their copies keep the rules above, in a pool of `slots` state slots. `used`
 * is scratch memory of [slots]. */
bool plan_check_states(const struct plan *plan, int32_t slots, bool *used);

/* Appends a whole LINK_PLAN frame. */
void plan_write(const struct plan *plan, struct buffer *out);
/* Reads its payload; false if that is malformed. */
bool plan_read(struct plan *plan, struct link_reader reader);
