/* Attention over a cache that a team divides by position. A run takes one of two forms.
 *
 * Usually the members exchange queries, a band of rows at a time. Each attends with all the team's heads to
 * the positions that it holds, and a head's owner joins the members' results. A long run's queries are larger
 * than its context, so for such a run they gather the pages instead, and each computes what it would alone.
 */
#pragma once

#include "kernels/cuda/team_kernels.h"

struct cuda_backend;

/* All zeros without a team. */
struct team_exchange {
    struct team_shape shape;
    int32_t band_rows;
    void *buffers[TEAM_BUFFER_COUNT];
    const struct latent *latent; /* NULL, or the latent attention whose expanded runs are the gathered ones */
};

void cuda_team_start(struct cuda_backend *cuda, struct team_exchange *exchange, struct team_shape shape);

static inline struct held_blocks team_held_blocks(const struct team *team)
{
    return team_divides(team) ? (struct held_blocks){team->size, team->place} : (struct held_blocks){1, 0};
}

/* Whether a run's pages are gathered. A step's runs are asked in order, with `*places` starting at 0. It
 * grows by the places that the run takes in the table of gathered pages. */
bool cuda_gathers_run(const struct cuda_backend *cuda, const struct team_exchange *exchange,
                      struct batch_run run, int32_t *places);

/* One band of rows. */
struct team_band {
    int32_t index;
    int32_t first_row; /* of the step; the exchange's TEAM_QUERIES and `results` count rows from it */
    struct team_results results;
};

struct team_call {
    struct query_piece own[QUERY_PIECES]; /* this shard's queries, in all the step's rows */
    struct head_rows all[QUERY_PIECES];   /* where a band of the team's is wanted, in TEAM_QUERIES */
    const float *sinks;
    void *out; /* [rows, this shard's heads, result size] */
    void (*attend)(struct cuda_backend *cuda, const struct team_band *band, const void *job);
    const void *job;
};

/* The first form, for the current step. It may spoil the gathered runs' rows of `out`. Collective. */
void cuda_exchange_queries(struct cuda_backend *cuda, const struct team_exchange *exchange,
                           const struct team_call *call);

/* Fills TEAM_PAGES and TEAM_PAGE_TABLE for runs whose places follow each other. Collective. */
void cuda_gather_pages(struct cuda_backend *cuda, const struct team_exchange *exchange,
                       struct page_source source, const struct gathered_run *runs, int32_t count);
/* The same for the whole contexts of the current step's gathered runs. */
void cuda_gather_contexts(struct cuda_backend *cuda, const struct team_exchange *exchange,
                          struct page_source source);
