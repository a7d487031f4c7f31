/* Sparse attention for both back ends in host memory: which entries a row reads, and what a team exchanges.
 * Each back end has its own arithmetic. */
#pragma once

#include "kernels/cpu/host_team.h"

enum {
    RANKED_ROWS = 16 /* whose entries are ranked at once */
};

struct sparse {
    struct sparse_shape shape;
    int32_t most_entries; /* of a sequence */
    int32_t *first_pages; /* [2, rows]: `batch_first_page` for each row, in two caches */
    uint32_t *ranks;      /* [RANKED_ROWS, most entries] */
    void *scratch;        /* the back end's own */

    /* Of a team. */
    struct query_exchange exchange;
    struct candidate *candidates; /* [members + 1, RANKED_ROWS, most selected] */
    /* NULL unless pages are exchanged: [members + 1, the most pages that one member sends]. */
    char *gathered;
    int32_t *table; /* [the blocks of a sequence] into `gathered` */
};

/* A cache, with the page table of each row of the batch. */
struct entry_tables {
    struct entry_cache cache;
    const int32_t *pages;
    const int32_t *first_pages; /* [rows] */
};

struct host_entry {
    char *elements; /* NULL if another member of the team holds it */
    float *scale;
};

static inline struct host_entry host_entry_in(const struct entry_cache *cache, int32_t page, int32_t entry)
{
    if (page < 0)
        return (struct host_entry){0};
    char *start = cache->pages + (size_t)page * cache->stride;
    size_t place = (size_t)(entry & (entries_in_a_page(cache->layout) - 1));
    return (struct host_entry){start + place * entry_bytes(cache->layout, cache->dtype),
                               (float *)(start + entry_scales_offset(cache->layout, cache->dtype)) + place};
}

static inline struct host_entry host_entry_of(const struct entry_tables *tables, int32_t row, int32_t entry)
{
    int32_t page = tables->pages[tables->first_pages[row] + entry_block(tables->cache.layout, entry)];
    return host_entry_in(&tables->cache, page, entry);
}

/* The place of the entry that the batch's row completes. */
static inline struct host_entry host_entry_ended_by(const struct batch *batch,
                                                    const struct entry_cache *cache, int32_t row)
{
    int32_t kv_row = batch_of_table(batch, cache->table).kv_rows[row];
    return host_entry_in(cache, kv_row < 0 ? -1 : kv_row / KV_PAGE_TOKENS,
                         batch->positions[row] / cache->layout.period);
}

/* The vector of `position` in a cache of period 1, for the run that has `row`. */
struct host_entry host_entry_before(const struct batch *batch, const struct entry_cache *cache, int32_t row,
                                    int32_t position);

/* The scale for an entry of `dtype` with these values. */
float host_entry_scale(enum dtype dtype, const float *values, size_t count);

/* Ranks compare as their scores do, and are above 0. */
static inline uint32_t host_rank_of(float score)
{
    uint32_t bits = float_to_bits(score + 0.0F);
    return MAX(bits >> 31 ? ~bits : bits | 0x80000000U, 1U);
}

/* Asks for the ranks of some rows' entries, in `sparse->ranks`. One that another member holds gets 0. */
struct ranking {
    const struct sparse *sparse;
    struct entry_tables keys;
    const float *queries; /* these two as in `struct indexer_rows` */
    const float *weights;
    struct range rows;
    int32_t counts[RANKED_ROWS]; /* of the first entries of each row; may be 0 */
};

/* Asks for the attention of some rows, over those of their vectors that `host_visit_entries` gives. */
struct entry_call {
    const struct sparse *sparse;
    const struct sparse_layer *layer;
    struct entry_tables latest;
    struct entry_tables entries;
    const int32_t *positions; /* the batch's */
    struct range rows;
    int32_t heads;
    const float *queries; /* [rows.count, heads, size] */
    float *out;           /* [rows.count, heads, value size] */
    /* NULL, or [rows.count, heads] for a member's partial results, in which the layer's sinks do not count.
     */
    float *log_sums;
};

/* The row's vectors that are this shard's to read, in a fixed order. */
void host_visit_entries(const struct entry_call *call, int32_t row,
                        void (*visit)(void *context, struct host_entry entry, enum dtype dtype),
                        void *context);

struct sparse *host_sparse_create(struct backend *backend, struct sparse_shape shape);
void host_select_entries(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                         const struct indexer_rows *indexer, int32_t *selection);
void host_sparse_attention(struct backend *backend, const struct batch *batch, const struct sparse *sparse,
                           const struct sparse_layer *layer, const void *queries, void *out);

#define HOST_SPARSE_OPS                                                         \
    .sparse_create = host_sparse_create, .select_entries = host_select_entries, \
    .sparse_attention = host_sparse_attention
