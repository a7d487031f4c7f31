/* Attention over a cache that a team divides, for both back ends in host memory.
 *
 * The members usually exchange queries: each attends with all the team's heads to the positions that it
 * holds, and a head's owner merges the members' results in the order of their places. That changes the order
 * of the sums. So under --deterministic they exchange pages, and each then computes exactly what it would
 * alone. */
#pragma once

#include "kernels/ops.h"

enum {
    TEAM_BAND_ROWS = 64 /* whose queries are exchanged at once */
};

struct query_exchange {
    struct team team;
    int32_t query_size;
    int32_t result_size;
    size_t row_width; /* of `queries` */
    float *queries;   /* [band, row width]: all the team's heads, at the start of each row */
    float *results;   /* [band, all the team's heads, result size], over this shard's positions */
    float *log_sums;  /* [band, all the team's heads] of the exponentials of their scores */
    float *sent; /* these two: [members, band, the most heads of one, a query or a result and one more] */
    float *received;
};

/* False if there is too little memory. */
bool query_exchange_init(struct query_exchange *exchange, struct backend *backend, const struct team *team,
                         int32_t query_size, int32_t result_size, size_t row_width);

struct team_call {
    int32_t rows;
    const float *queries; /* this shard's heads, at the start of each row */
    size_t row_width;
    const float *sinks;
    float *out; /* [rows, this shard's heads, result size] */
    /* Fills the exchange's `results` and `log_sums` for a band. It may leave out a row that sees nothing
     * here. */
    void (*attend)(void *job, struct range band);
    void *job;
};

/* Collective. */
void query_exchange_attend(const struct query_exchange *exchange, struct backend *backend,
                           const struct team_call *call);

/* The arguments of `attention`. */
struct page_call {
    const float *qkv;
    const struct kv_pool *pool;
    int32_t layer;
    struct attention_rule rule;
    float *out;
};

/* The batch's page tables list only the pages of one member, and the results are partial. */
struct held_part {
    int32_t team_size;
    int32_t place;
    float *log_sums; /* [rows, query heads] */
};

/* What an `attention_kind` with a team has in place of scratch memory. */
struct team_attention;

/* NULL if there is too little memory. */
struct team_attention *host_team_attention_create(struct backend *backend,
                                                  const struct attention_shape *shape);
void host_team_attention(struct backend *backend, const struct batch *batch,
                         const struct team_attention *team, struct page_call call);
