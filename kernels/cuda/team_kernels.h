/* The kernels around what the members of a team exchange, in the manner of kernels.h. */
#pragma once

#include "kernels/cuda/attention_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    QUERY_PIECES = 2,
    GATHERED_RUNS_PER_LAUNCH = 32,
};

/* Consecutive elements of each query. One without a size is left out. */
struct query_piece {
    struct head_rows heads;
    int32_t size;
};

struct move_queries_arguments {
    void *gathered; /* [members, rows.count, most_heads, the pieces' sizes] */
    struct query_piece pieces[QUERY_PIECES];
    struct team team;
    struct range rows; /* of the pieces */
    int32_t most_heads;
    /* From this shard's heads to its part of `gathered`. Otherwise from all of that to the team's heads. */
    bool packs;
};
cudaError_t launch_move_queries(const struct move_queries_arguments *arguments, struct launch_queue queue);

struct join_members_arguments {
    struct team_results received; /* of `heads` heads from each member in turn */
    const float *sinks;
    void *out; /* [rows, heads, size] */
    enum dtype dtype;
    int32_t members;
    int32_t heads;
    int32_t size;
};
cudaError_t launch_join_members(const struct join_members_arguments *arguments, struct launch_queue queue);

/* Consecutive blocks of a run, and their places in the table of gathered pages. Both start at multiples of
 * the team's size. */
struct gathered_run {
    struct batch_run run;
    struct range blocks;
    int32_t first_place;
};

/* One layer of a cache, and the step's page tables for it. */
struct page_source {
    const char *first; /* page 0 */
    int64_t stride;    /* in bytes */
    const int32_t *pages;
    const int32_t *page_shifts;
};

/* Copies this member's pages to its part of gathered[members, each], and fills in the table for all. */
struct pack_pages_arguments {
    struct page_source source;
    char *gathered;
    int32_t *table;
    int64_t page_bytes; /* a multiple of 16 */
    struct held_blocks held;
    int32_t each;
    int32_t run_count;
    struct gathered_run runs[GATHERED_RUNS_PER_LAUNCH];
};
cudaError_t launch_pack_pages(const struct pack_pages_arguments *arguments, struct launch_queue queue);

#ifdef __cplusplus
}
#endif
