/* One step's work, as a back end takes it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/types/sampling.h"

/* A row's token is an id, or this: the token that the sequence in `slot` sampled last. */
#define BATCH_LAST_SAMPLED(slot) (-1 - (slot))

/* The slot of every draw of a step that only computes their logits. `sample` then does nothing, and the next
 * step has the real draws and no rows. */
#define BATCH_DEFERRED (-1)

/* Consecutive rows of one sequence, at consecutive positions. */
struct batch_run {
    int32_t first_row;
    int32_t row_count;
    int32_t first_position;
    int32_t first_page; /* see `batch_first_page` */
};

/* The state slots that one run uses in recurrent layers. No slot that a run writes is read or written by
 * another run of the same step. */
struct batch_state {
    int32_t source;        /* has the state before the run's first row; -1 for zeros */
    int32_t target;        /* gets the state after its last row; may be `source` */
    int32_t snapshot;      /* -1, or a third slot that gets the state after `snapshot_rows` rows */
    int32_t snapshot_rows; /* from 1 to all */
};

/* All zeros after `position` is a plain draw. */
struct batch_draw {
    struct sampling sampling;
    int32_t slot;
    int32_t position; /* of the token being drawn */

    /* The token is known, and only logprobs are wanted. This leaves no trace in the slot, and of all that
     * follows has only `given_token`. */
    bool is_given;
    int32_t given_token;

    const uint32_t *mask;            /* NULL, or a token mask over the whole vocabulary */
    const struct token_bias *biases; /* by ascending id */
    int32_t bias_count;
    /* With penalties, a sequence's first draw in a slot has all its tokens so far, [position]. The back end
     * counts those that it draws from then on. */
    int32_t prompt_length;
    const int32_t *history;

    /* Above 0, this draw's row is the sequence's proposal number `depth`, whose token is `proposal`, and the
     * `depth` draws before it are of the same sequence. Penalties count the proposals up to this one. The
     * draw leaves a trace in the slot only if each of those equals the sample of the draw before its own. */
    int32_t depth;
    int32_t proposal;

    /* NULL, or [sampling.logprobs] the tokens whose logprobs are wanted in place of the likeliest ones. */
    const int32_t *listed;
};

/* Consecutive rows of one sequence that count towards a vector. */
struct batch_pool {
    int32_t first_row;
    int32_t row_count;
    int32_t first_position;
    int32_t earlier; /* how many rows, up to that position, earlier steps have put in the slot's totals */
    int32_t slot;
    int32_t vector; /* the step's vector that these rows complete, or -1 if later steps have more */
};

/* One step's work. `submit` takes it in host memory; the forward function gets the back end's own copy, whose
 * arrays are device memory and whose counts may include padding. A run may read KV rows that another run of
 * the same step writes.
 *
 * In the tables of a cache that a team divides, `kv_rows` and `pages` have -1 where another member holds the
 * position. */
struct batch {
    int32_t row_count;
    int32_t run_count;
    int32_t page_count;
    int32_t draw_count;
    const int32_t *tokens;          /* [rows] */
    const int32_t *positions;       /* [rows] */
    const int32_t *kv_rows;         /* [rows] page * KV_PAGE_TOKENS + place in the page */
    const struct batch_run *runs;   /* [runs] in row order */
    const int32_t *pages;           /* [pages] the runs' page tables, as far as their rows see */
    const int32_t *draw_rows;       /* [draws] the rows whose next token is wanted */
    const struct batch_draw *draws; /* [draws] */

    /* Adapter slots, where 0 is the base model. Both are NULL if all rows are the base model's. */
    const int32_t *adapters;      /* [rows] */
    const int32_t *draw_adapters; /* [draws], or of a forward-only task [vectors] */

    /* Of a forward-only task, which has no draws. */
    int32_t pool_count;
    int32_t vector_count;
    const struct batch_pool *pools; /* [pools] */
    const int32_t *token_types;     /* NULL, or [rows] */

    /* NULL if all layers use one page table for each run. Otherwise [tables, rows], and `kv_rows` is too. An
     * operation reads the first table's; `batch_of_table` gives it another. */
    const int32_t *page_shifts;

    const struct batch_state *states; /* [runs] if `backend_options.has_states`; else NULL */
    /* [rows, 3] if `backend_options.has_coordinates`; else NULL. The time, row and column that RoPE takes for
     * a token, in a model whose images advance these more slowly than `positions`. */
    const int32_t *coordinates;
};

/* The run's page for position p is pages[this + p / KV_PAGE_TOKENS]. The table of a sliding layer starts at
 * the first page that a row sees, so the result may be negative. */
static inline int32_t batch_first_page(const struct batch *batch, const struct batch_run *run)
{
    return run->first_page + (batch->page_shifts ? batch->page_shifts[run->first_row] : 0);
}

/* The batch for `rope_and_store` and `attention` in a layer that uses page table `table`. */
static inline struct batch batch_of_table(const struct batch *batch, int32_t table)
{
    struct batch result = *batch;
    if (batch->page_shifts) {
        result.kv_rows += (size_t)table * (size_t)batch->row_count;
        result.page_shifts += (size_t)table * (size_t)batch->row_count;
    }
    return result;
}
