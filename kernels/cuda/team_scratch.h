/* The memory that the CUDA back end takes for each shape of attention whose cache a team divides. The back
 * end allocates by these sizes, and memory estimates add `cuda_team_bytes`. This header needs no CUDA
 * toolkit.
 */
#pragma once

#include "kernels/cuda/scratch.h"

enum {
    /* Of the rows whose queries are exchanged at once. */
    TEAM_LEAST_BAND_ROWS = 128,
    TEAM_MOST_BAND_ROWS = 1024,
    TEAM_BAND_BYTES = 32 << 20,

    TEAM_LEAST_GATHERED_ROWS = 192, /* of a run whose pages are exchanged instead */
    TEAM_MOST_GATHERED_BYTES = 128 << 20,
    TEAM_RECORD_HEADER = 16, /* bytes; see `struct team_results` */
};

/* What the members exchange. It is the same on all of them, but for the place in `team`. */
struct team_shape {
    struct team team;
    int32_t query_size;
    int32_t result_size;
    int32_t row_width; /* of all the team's queries, as the attention kernels read them */
    size_t page_bytes;
    int32_t gathered_pages; /* the most of one step or stretch; a multiple of the team's size */
};

enum team_buffer {
    TEAM_GATHERED_QUERIES, /* [members, band, the most heads of one, query size] */
    TEAM_QUERIES,          /* [band, row width] */
    TEAM_SENT_RESULTS,     /* [the team's heads, band] records */
    TEAM_RECEIVED_RESULTS, /* [members, this shard's heads, band] records */
    TEAM_PAGES,            /* [members, the pages that each sends] */
    TEAM_PAGE_TABLE,       /* into those */
    TEAM_BUFFER_COUNT,
};

static inline int32_t cuda_team_record_bytes(const struct backend_options *options,
                                             const struct team_shape *shape)
{
    return TEAM_RECORD_HEADER + ROUND_UP(shape->result_size * (int32_t)dtype_size(cuda_dtype(options)), 16);
}

/* One row's queries, as they are gathered. */
static inline size_t cuda_team_row_bytes(const struct backend_options *options,
                                         const struct team_shape *shape)
{
    return dtype_size(cuda_dtype(options)) * (size_t)shape->team.size *
           (size_t)team_most_heads(&shape->team) * (size_t)shape->query_size;
}

static inline int32_t cuda_team_band_rows(const struct backend_options *options,
                                          const struct team_shape *shape)
{
    int32_t rows = TEAM_MOST_BAND_ROWS;
    while (rows > TEAM_LEAST_BAND_ROWS &&
           (size_t)rows * cuda_team_row_bytes(options, shape) > TEAM_BAND_BYTES)
        rows /= 2;
    return MIN(rows, options->max_rows);
}

/* Room for one whole context and for the short ones that may share its step, as far as the limit allows. */
static inline int32_t cuda_team_gathered_pages(const struct backend_options *options, int32_t members,
                                               size_t page_bytes)
{
    if (options->compute.deterministic || options->max_rows < TEAM_LEAST_GATHERED_ROWS)
        return 0;
    size_t rounds = DIVIDE_UP((size_t)options->max_context + (size_t)options->max_rows,
                              (size_t)members * KV_PAGE_TOKENS) +
                    (size_t)(options->max_rows / TEAM_LEAST_GATHERED_ROWS);
    return members * (int32_t)MIN(rounds, TEAM_MOST_GATHERED_BYTES / ((size_t)members * page_bytes));
}

static inline size_t cuda_team_buffer_bytes(const struct backend_options *options,
                                            const struct team_shape *shape, enum team_buffer buffer)
{
    const struct team *team = &shape->team;
    size_t band = (size_t)cuda_team_band_rows(options, shape);
    size_t records = band * (size_t)cuda_team_record_bytes(options, shape);
    switch (buffer) {
    case TEAM_GATHERED_QUERIES:
        return band * cuda_team_row_bytes(options, shape);
    case TEAM_QUERIES:
        return band * (size_t)shape->row_width * dtype_size(cuda_dtype(options));
    case TEAM_SENT_RESULTS:
        return records * (size_t)team_all_heads(team).count;
    case TEAM_RECEIVED_RESULTS:
        return records * (size_t)team->size * (size_t)team_heads_of(team, team->place).count;
    case TEAM_PAGES:
        return (size_t)shape->gathered_pages * shape->page_bytes;
    case TEAM_PAGE_TABLE:
        return (size_t)shape->gathered_pages * sizeof(int32_t);
    case TEAM_BUFFER_COUNT:
        break;
    }
    return 0;
}

static inline uint64_t cuda_team_bytes(const struct backend_options *options, struct team_shape shape)
{
    uint64_t bytes = 0;
    for (int buffer = 0; buffer < TEAM_BUFFER_COUNT; buffer++)
        bytes += cuda_team_buffer_bytes(options, &shape, (enum team_buffer)buffer);
    return bytes;
}

/* Of `attention`, in a team that divides the cache of these heads. */
static inline struct team_shape cuda_attention_team(const struct backend_options *options,
                                                    struct head_layout heads, const struct team *team)
{
    size_t page_bytes = cuda_page_bytes(options, &heads);
    heads.queries = team_all_heads(team);
    struct team_shape shape = {*team,
                               heads.head_size,
                               head_value_size(&heads),
                               qkv_width(&heads),
                               page_bytes,
                               cuda_team_gathered_pages(options, team->size, page_bytes)};
    return shape;
}
