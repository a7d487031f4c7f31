/* Lays out all that a step uploads in one buffer: the batch, padded to its bucket, and the work lists of
 * attention and of recurrent layers. Lengths, page tables and state slots reach the kernels only this way, so
 * a recorded graph serves any batch of its bucket. */
#include "kernels/cuda/backend.h"

enum {
    PADDING = -1, /* as a KV row and as a slot */
};

struct step_counts {
    int32_t rows, runs, draws, pages;
    int32_t pools, vectors, typed_rows;
    struct attention_counts attention[CUDA_MAX_KINDS];
    struct recurrent_counts recurrent;
    bool adapted;
};

/* Byte offsets. The pages come last, since only their count varies within a bucket. */
struct step_layout {
    size_t tokens, positions, kv_rows, page_shifts, runs, draw_rows, draws, pools, token_types;
    size_t tiles[CUDA_MAX_KINDS], decodes[CUDA_MAX_KINDS], merges[CUDA_MAX_KINDS];
    size_t coordinates, recurrent_runs, chunk_runs;
    size_t adapters, draw_adapters, pages, end;
};

int32_t cuda_page_tables(const struct cuda_backend *cuda)
{
    return MAX(cuda->options.page_tables, 1);
}

static size_t place(size_t *end, int32_t count, size_t size)
{
    size_t start = ROUND_UP(*end, 16);
    *end = start + (size_t)count * size;
    return start;
}

static struct step_layout lay_out(const struct cuda_backend *cuda, struct step_counts counts)
{
    int32_t tables = cuda_page_tables(cuda);
    struct step_layout layout = {0};
    layout.tokens = place(&layout.end, counts.rows, sizeof(int32_t));
    layout.positions = place(&layout.end, counts.rows, sizeof(int32_t));
    layout.kv_rows = place(&layout.end, tables * counts.rows, sizeof(int32_t));
    layout.page_shifts = place(&layout.end, tables > 1 ? tables * counts.rows : 0, sizeof(int32_t));
    layout.runs = place(&layout.end, counts.runs, sizeof(struct batch_run));
    layout.draw_rows = place(&layout.end, counts.draws, sizeof(int32_t));
    layout.draws = place(&layout.end, counts.draws, sizeof(struct batch_draw));
    for (int32_t i = 0; i < CUDA_MAX_KINDS; i++) {
        int32_t bands = MAX(counts.attention[i].bands, 1);
        layout.tiles[i] =
            place(&layout.end, bands * counts.attention[i].tiles, sizeof(struct attention_part));
        layout.decodes[i] =
            place(&layout.end, bands * counts.attention[i].decodes, sizeof(struct attention_part));
        layout.merges[i] =
            place(&layout.end, bands * counts.attention[i].merges, sizeof(struct attention_merge));
    }
    layout.coordinates =
        place(&layout.end, cuda->options.has_coordinates ? CUDA_AXES * counts.rows : 0, sizeof(int32_t));
    layout.recurrent_runs = place(&layout.end, counts.recurrent.long_runs + counts.recurrent.single_runs,
                                  sizeof(struct recurrent_run));
    layout.chunk_runs = place(&layout.end, counts.recurrent.chunks, sizeof(int32_t));
    layout.pools = place(&layout.end, counts.pools, sizeof(struct batch_pool));
    layout.token_types = place(&layout.end, counts.typed_rows, sizeof(int32_t));
    layout.adapters = place(&layout.end, counts.adapted ? counts.rows : 0, sizeof(int32_t));
    layout.draw_adapters =
        place(&layout.end, counts.adapted ? MAX(counts.draws, counts.vectors) : 0, sizeof(int32_t));
    layout.pages = place(&layout.end, counts.pages, sizeof(int32_t));
    return layout;
}

size_t cuda_step_input_capacity(const struct cuda_backend *cuda)
{
    int32_t rows = cuda->options.max_rows;
    int32_t slots = cuda->options.max_slots;
    int32_t vectors = cuda->options.max_vectors;
    int32_t draws = backend_most_draws(&cuda->options);
    struct step_counts counts = {rows,    slots,   draws, cuda_most_step_pages(&cuda->options),
                                 vectors, vectors, rows,  .adapted = true};
    for (int32_t i = 0; i < CUDA_MAX_KINDS; i++)
        counts.attention[i] = cuda_most_attention_work(cuda, i >= MAX_ATTENTION_KINDS);
    counts.recurrent = cuda_most_recurrent_work(cuda);
    return lay_out(cuda, counts).end;
}

static struct attention_work attention_work_at(char *input, const struct step_layout *layout, int32_t kind,
                                               struct attention_counts counts)
{
    return (struct attention_work){.tiles = (struct attention_part *)(input + layout->tiles[kind]),
                                   .decodes = (struct attention_part *)(input + layout->decodes[kind]),
                                   .merges = (struct attention_merge *)(input + layout->merges[kind]),
                                   .counts = counts};
}

static struct recurrent_work recurrent_work_at(char *input, const struct step_layout *layout,
                                               struct recurrent_counts counts)
{
    return (struct recurrent_work){(struct recurrent_run *)(input + layout->recurrent_runs),
                                   (int32_t *)(input + layout->chunk_runs), .counts = counts};
}

static void put(char *target, const void *source, int32_t count, size_t size)
{
    if (count > 0)
        memcpy(target, source, (size_t)count * size);
}

/* The targets are [tables, rows], where `rows` includes the padding. */
static void put_tables(const struct cuda_backend *cuda, const struct batch *batch, int32_t rows,
                       int32_t *kv_rows, int32_t *page_shifts)
{
    for (int32_t table = 0; table < cuda_page_tables(cuda); table++) {
        struct batch own = batch_of_table(batch, table);
        size_t start = (size_t)table * (size_t)rows;
        put((char *)(kv_rows + start), own.kv_rows, own.row_count, sizeof(int32_t));
        for (int32_t row = own.row_count; row < rows; row++)
            kv_rows[start + row] = PADDING;
        if (own.page_shifts)
            put((char *)(page_shifts + start), own.page_shifts, own.row_count, sizeof(int32_t));
    }
}

/* A batch without coordinates is text, whose three are its positions. */
static void put_coordinates(const struct batch *batch, int32_t *coordinates)
{
    for (int32_t i = 0; i < CUDA_AXES * batch->row_count; i++)
        coordinates[i] = batch->coordinates ? batch->coordinates[i] : batch->positions[i / CUDA_AXES];
}

/* Padding is zeros, except that its rows store no KV and its draws have no slot. */
static size_t pack(struct cuda_backend *cuda, const struct batch *batch, struct step_counts counts,
                   char *host)
{
    CHECK(counts.rows <= cuda->options.max_rows && counts.pages <= cuda_most_step_pages(&cuda->options));
    CHECK(counts.runs <= cuda->options.max_slots && counts.draws <= backend_most_draws(&cuda->options));
    CHECK(counts.pools <= cuda->options.max_vectors && (!batch->page_shifts || cuda_page_tables(cuda) > 1));
    struct step_layout layout = lay_out(cuda, counts);
    memset(host, 0, layout.pages);
    put(host + layout.tokens, batch->tokens, batch->row_count, sizeof(int32_t));
    put(host + layout.positions, batch->positions, batch->row_count, sizeof(int32_t));
    put(host + layout.runs, batch->runs, batch->run_count, sizeof(struct batch_run));
    put(host + layout.draw_rows, batch->draw_rows, batch->draw_count, sizeof(int32_t));
    put(host + layout.draws, batch->draws, batch->draw_count, sizeof(struct batch_draw));
    put(host + layout.pages, batch->pages, batch->page_count, sizeof(int32_t));
    put(host + layout.pools, batch->pools, batch->pool_count, sizeof(struct batch_pool));
    put(host + layout.token_types, batch->token_types, batch->token_types ? batch->row_count : 0,
        sizeof(int32_t));
    if (batch->adapters) {
        put(host + layout.adapters, batch->adapters, batch->row_count, sizeof(int32_t));
        put(host + layout.draw_adapters, batch->draw_adapters, MAX(batch->draw_count, batch->vector_count),
            sizeof(int32_t));
    }
    put_tables(cuda, batch, counts.rows, (int32_t *)(host + layout.kv_rows),
               (int32_t *)(host + layout.page_shifts));
    for (int32_t draw = batch->draw_count; draw < counts.draws; draw++)
        ((struct batch_draw *)(host + layout.draws))[draw].slot = PADDING;

    const char *device = cuda->step_input;
    cuda->step = (struct device_step){.batch = {.row_count = counts.rows,
                                                .run_count = counts.runs,
                                                .page_count = cuda_most_step_pages(&cuda->options),
                                                .draw_count = counts.draws,
                                                .tokens = (const int32_t *)(device + layout.tokens),
                                                .positions = (const int32_t *)(device + layout.positions),
                                                .kv_rows = (const int32_t *)(device + layout.kv_rows),
                                                .runs = (const struct batch_run *)(device + layout.runs),
                                                .pages = (const int32_t *)(device + layout.pages),
                                                .draw_rows = (const int32_t *)(device + layout.draw_rows),
                                                .draws = (const struct batch_draw *)(device + layout.draws)}};
    cuda->step.host_runs = (const struct batch_run *)(host + layout.runs);
    for (int32_t i = 0; i < cuda->kind_count; i++) {
        struct attention_counts used = cuda_plan_attention(
            cuda, &cuda->kinds[i], batch, attention_work_at(host, &layout, i, counts.attention[i]));
        CHECK(used.tiles <= counts.attention[i].tiles && used.decodes <= counts.attention[i].decodes &&
              used.merges <= counts.attention[i].merges);
        cuda->step.attention[i] = attention_work_at(cuda->step_input, &layout, i, counts.attention[i]);
    }
    struct recurrent_counts listed =
        cuda_plan_recurrence(cuda, batch, recurrent_work_at(host, &layout, counts.recurrent));
    CHECK(listed.long_runs <= counts.recurrent.long_runs &&
          listed.single_runs <= counts.recurrent.single_runs && listed.chunks <= counts.recurrent.chunks);
    cuda->step.recurrent = recurrent_work_at(cuda->step_input, &layout, counts.recurrent);
    if (cuda->options.has_coordinates) {
        put_coordinates(batch, (int32_t *)(host + layout.coordinates));
        cuda->step.batch.coordinates = (const int32_t *)(device + layout.coordinates);
    }
    cuda->step.batch.pool_count = counts.pools;
    cuda->step.batch.vector_count = counts.vectors;
    cuda->step.batch.pools = (const struct batch_pool *)(device + layout.pools);
    cuda->step.batch.token_types = counts.typed_rows ? (const int32_t *)(device + layout.token_types) : NULL;
    if (cuda_page_tables(cuda) > 1)
        cuda->step.batch.page_shifts = (const int32_t *)(device + layout.page_shifts);
    if (counts.adapted) {
        cuda->step.batch.adapters = (const int32_t *)(device + layout.adapters);
        cuda->step.batch.draw_adapters = (const int32_t *)(device + layout.draw_adapters);
    }
    cuda->step.longest_list = draws_longest_list(batch->draws, batch->draw_count);
    CHECK(cuda->step.longest_list <= backend_longest_list(&cuda->options));
    cuda->step.draw_needs =
        cuda_upload_adjustments(cuda, (struct batch_draw *)(host + layout.draws), batch->draw_count);
    return layout.end;
}

size_t cuda_pack_step(struct cuda_backend *cuda, const struct batch *batch, struct step_bucket bucket,
                      char *host)
{
    int32_t runs = MIN(bucket.rows, cuda->options.max_slots);
    int32_t draws = bucket.is_mixed ? MIN(bucket.rows, backend_most_draws(&cuda->options)) : runs;
    struct step_counts counts = {
        .rows = bucket.rows, .runs = runs, .draws = draws, .pages = batch->page_count};
    if (bucket.rows == 0)
        counts = (struct step_counts){batch->row_count,
                                      batch->run_count,
                                      batch->draw_count,

                                      batch->page_count,
                                      .pools = batch->pool_count,
                                      .vectors = batch->vector_count,
                                      .typed_rows = batch->token_types ? batch->row_count : 0};
    for (int32_t i = 0; i < cuda->kind_count; i++) {
        const struct attention_kind *kind = &cuda->kinds[i];
        counts.attention[i] = bucket.rows
                                  ? cuda_attention_work_of_bucket(cuda, kind, bucket)
                                  : cuda_plan_attention(cuda, kind, batch, (struct attention_work){0});
    }
    counts.recurrent = bucket.rows ? cuda_recurrent_work_of_bucket(cuda, bucket)
                                   : cuda_plan_recurrence(cuda, batch, (struct recurrent_work){0});
    counts.adapted = batch->adapters;
    size_t bytes = pack(cuda, batch, counts, host);
    cuda->step.recurrent.is_sparse = bucket.rows > 0 && bucket.is_mixed;
    return bytes;
}

size_t cuda_pack_warm_up(struct cuda_backend *cuda, int32_t rows, bool adapted, char *host)
{
    struct step_counts counts = {
        .rows = rows, .draws = MIN(rows, backend_most_draws(&cuda->options)), .adapted = adapted};
    for (int32_t i = 0; i < cuda->kind_count; i++)
        counts.attention[i] = (struct attention_counts){1, 1, 1, .bands = 0};
    struct recurrent_counts most = cuda_most_recurrent_work(cuda);
    counts.recurrent =
        (struct recurrent_counts){MIN(most.long_runs, 1), MIN(most.single_runs, 1), MIN(most.chunks, 1)};
    if (cuda->options.max_vectors > 0) {
        counts.runs = counts.pools = 1;
        counts.vectors = MIN(rows, cuda->options.max_vectors);
        counts.typed_rows = rows;
    }
    return pack(cuda, &(struct batch){0}, counts, host);
}
