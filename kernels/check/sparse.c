/* The cases of sparse attention and of what surrounds it, on the model's own sizes and a few of its heads. */
#include <math.h>
#include <stdlib.h>

#include "kernels/check/cases.h"

enum {
    PAGES = TRIAL_ROWS / KV_PAGE_TOKENS,
    LONGEST_PERIOD = 32,
    CHANGED_HEADS = 2,
    PRODUCT_ROWS = 18,
};

struct sparse_call {
    struct trial *trial;
    struct sparse_shape shape;
    struct sparse *sparse;
    struct sparse_layer layer;
    struct indexer_rows indexer;
    struct compressor compressor;
    struct head_product product;
    struct head_rows in;
    struct head_rows out;
    int32_t *selection;
};

/* It keeps a count of heads on the same side of the sizes at which a back end takes larger tiles. */
static int32_t heads_like(int32_t heads, int32_t tile)
{
    return heads > tile ? tile + 1 : MIN(heads, 2);
}

static struct sparse_call make_call(struct trial *trial, int32_t most_selected, bool keeps_team)
{
    struct sparse_shape shape = *(const struct sparse_shape *)trial->detail;
    bool has_team = keeps_team && team_divides(&shape.team);
    shape.heads = has_team ? DIVIDE_UP(heads_like(team_all_heads(&shape.team).count, 16), 2)
                           : heads_like(shape.heads, 16);
    shape.team = has_team ? trial_team(shape.heads) : (struct team){0};
    shape.index_heads = heads_like(shape.index_heads, 32);
    shape.period = MIN(shape.period, LONGEST_PERIOD);
    shape.window = MIN(shape.window, TRIAL_ROWS / 2);
    shape.most_selected = MIN(shape.most_selected, MAX(most_selected / MAX(shape.period, 1), 1));
    return (struct sparse_call){
        trial, shape, .sparse = trial_require(trial, trial->ops->sparse_create(trial->backend, shape))};
}

static struct head_rows make_heads(struct trial *trial, int32_t rows, int32_t heads, int32_t size,
                                   enum dtype dtype)
{
    return (struct head_rows){trial_array(trial, (size_t)rows * heads * size, dtype, 1), heads * size, size,
                              dtype};
}

/* Every entry of every page has values that its type holds exactly. Only FP8 has scales other than 1. */
static struct entry_cache make_cache(struct trial *trial, struct entry_layout layout)
{
    enum dtype dtype = entry_dtype(layout, trial->backend->kv_dtype);
    struct entry_cache cache = {.stride = entry_page_bytes(layout, dtype), .layout = layout, .dtype = dtype};
    char *host = memory_new(PAGES, cache.stride);
    for (char *page = host; page < host + PAGES * cache.stride; page += cache.stride) {
        for (int32_t i = 0; i < entries_in_a_page(layout); i++) {
            float scale = dtype == DTYPE_FP8 && i % 3 == 1 ? 0.25F : 1;
            trial_fill(trial, page + i * entry_bytes(layout, dtype), dtype, (size_t)layout.width, 1 / scale);
            memcpy(page + entry_scales_offset(layout, dtype) + i * sizeof scale, &scale, sizeof scale);
        }
    }
    cache.pages = trial_upload(trial, host, PAGES * cache.stride);
    free(host);
    return cache;
}

/* Of one sequence in scattered pages, some of which a team's other member holds. */
static void run_step(struct sparse_call *call, const struct batch_run *runs, int32_t run_count,
                     forward_function forward)
{
    int32_t pages[PAGES];
    for (int32_t i = 0; i < PAGES; i++)
        pages[i] = i % MAX(call->shape.team.size, 1) == 0 ? i * 7 % PAGES : -1;
    trial_step(call->trial, (struct batch){.run_count = run_count, .runs = runs, .pages = pages}, forward,
               call);
}

/* Entries */

static void make_entries(void *context, const struct batch *batch)
{
    const struct sparse_call *call = context;
    struct backend *backend = call->trial->backend;
    const struct compressor *compressor = &call->compressor;
    backend->ops->store_entries(backend, batch, &(struct head_change){.size = call->in.row_stride}, call->in,
                                &compressor->inputs);
    backend->ops->compress_entries(backend, batch, compressor);
    backend->ops->change_heads(backend, batch, CHANGED_HEADS, &compressor->change, call->out, call->out);
}

static void record_entry(struct trial *trial, const struct entry_cache *cache, int32_t entry)
{
    const char *page = cache->pages + entry_block(cache->layout, entry) * cache->stride;
    size_t place = (size_t)(entry % entries_in_a_page(cache->layout));
    float scale = 0;
    size_t first = trial->results.count;
    trial->ops->download(trial->backend, &scale,
                         page + entry_scales_offset(cache->layout, cache->dtype) + place * sizeof scale,
                         sizeof scale);
    trial_record(trial, page + place * entry_bytes(cache->layout, cache->dtype), (size_t)cache->layout.width,
                 cache->dtype);
    for (size_t i = first; i < trial->results.count; i++)
        trial->results.items[i] *= scale;
}

/* The entries are not in FP8, where a last bit could have sent an element to the next code. */
static void run_entries(struct trial *trial)
{
    const struct sparse_shape *shape = trial->detail;
    int32_t size = MIN(shape->size, ENTRY_MAX_WIDTH / 4);
    int32_t period = MIN(MAX(shape->period, 1), LONGEST_PERIOD);
    int32_t rows = 2 * period + 1;
    int32_t rotated = size / 8 * 2;
    struct sparse_call call = {trial, .compressor.overlaps = shape->most_selected > 0};
    struct compressor *compressor = &call.compressor;
    int32_t values = compressor->overlaps ? 2 * size : size;
    compressor->inputs = make_cache(trial, (struct entry_layout){2 * values, 1, true});
    compressor->entries =
        make_cache(trial, (struct entry_layout){size, period, trial->backend->kv_dtype == DTYPE_FP8});
    compressor->biases = trial_array(trial, (size_t)period * values, DTYPE_FLOAT32, 2);
    compressor->change = (struct head_change){size,
                                              {0, size},
                                              .epsilon = 1e-6F,
                                              .rotated = {size - rotated, rotated},
                                              .amplitude = 1,
                                              .adjacent_pairs = true};
    compressor->change.scale = trial_array(trial, (size_t)size, DTYPE_FLOAT32, 1);
    compressor->change.frequencies = trial_array(trial, (size_t)rotated / 2, DTYPE_FLOAT32, 1);
    call.in = make_heads(trial, rows, 1, 2 * values, DTYPE_FLOAT32);
    call.out = make_heads(trial, rows, CHANGED_HEADS, size, trial->backend->activation_dtype);
    trial_step_rows(trial, rows, make_entries, &call);
    for (int32_t entry = 0; !trial->failed && entry < 2; entry++)
        record_entry(trial, &compressor->entries, entry);
    trial_record(trial, call.out.values, (size_t)rows * call.out.row_stride, call.out.dtype);
}

const struct trial_case trial_entries = {NULL, run_entries};

/* Selecting */

static void select_entries(void *context, const struct batch *batch)
{
    const struct sparse_call *call = context;
    call->trial->ops->select_entries(call->trial->backend, batch, call->sparse, &call->indexer,
                                     call->selection);
}

/* Rows that share their keys, one that takes all its entries, and one with the longest context. Scores are
 * exact in any order of sums, so every back end must select alike. */
static void run_selection(struct trial *trial)
{
    static const struct batch_run runs[] = {{0, 8, 60, 0}, {8, 1, 5, 0}, {9, 1, TRIAL_ROWS - 1, 0}};
    const int32_t rows = 10;
    struct sparse_call call = make_call(trial, 32, false);
    const struct sparse_shape *shape = &call.shape;
    size_t count = (size_t)rows * shape->most_selected;
    call.indexer.keys = make_cache(trial, (struct entry_layout){shape->index_size, shape->period, false});
    call.indexer.queries =
        make_heads(trial, rows, shape->index_heads, shape->index_size, trial->backend->activation_dtype)
            .values;
    call.indexer.weights = trial_array(trial, (size_t)rows * shape->index_heads, DTYPE_FLOAT32, 1);
    call.selection = trial_array(trial, count, DTYPE_FLOAT32, 1);
    run_step(&call, runs, COUNT_OF(runs), select_entries);
    if (trial->failed)
        return;
    ARRAY_RESERVE(&trial->tokens, count);
    trial->ops->download(trial->backend, trial->tokens.items, call.selection, count * sizeof *call.selection);
    trial->tokens.count = count;
}

const struct trial_case trial_selection = {NULL, run_selection};

/* Attending */

static void attend(void *context, const struct batch *batch)
{
    const struct sparse_call *call = context;
    call->trial->ops->sparse_attention(call->trial->backend, batch, call->sparse, &call->layer,
                                       call->in.values, call->out.values);
}

/* Evenly spread entries, for runs of one row. */
static int32_t *make_selection(const struct sparse_call *call, const struct batch_run *runs, int32_t rows)
{
    int32_t most = call->shape.most_selected;
    int32_t *host = memory_new((size_t)rows * most, sizeof *host);
    for (int32_t i = 0; i < rows * most; i++) {
        int32_t seen = entries_seen(call->shape.period, runs[i / most].first_position);
        host[i] = i % most >= seen ? -1 : i % most * MAX(seen, most) / most;
    }
    int32_t *device = trial_upload(call->trial, host, (size_t)rows * most * sizeof *host);
    free(host);
    return device;
}

/* One vector, less than two tiles of them, and enough to be split over blocks. */
static void run_attention(struct trial *trial)
{
    static const struct batch_run runs[] = {{0, 1, 0, 0}, {1, 1, 40, 0}, {2, 1, 300, 0}};
    const int32_t rows = COUNT_OF(runs);
    enum dtype dtype = trial->backend->activation_dtype;
    struct sparse_call call = make_call(trial, 256, true);
    const struct sparse_shape *shape = &call.shape;
    call.layer.scale = 4 / sqrtf((float)shape->size);
    if (shape->window > 0) {
        call.layer.latest = make_cache(trial, (struct entry_layout){shape->size, 1, false});
        call.layer.sinks = trial_array(trial, (size_t)shape->heads, DTYPE_FLOAT32, 4);
    }
    if (shape->period > 0)
        call.layer.entries = make_cache(trial, (struct entry_layout){shape->size, shape->period, false});
    if (shape->most_selected > 0)
        call.layer.selection = make_selection(&call, runs, rows);
    call.in = make_heads(trial, rows, shape->heads, shape->size, dtype);
    call.out = make_heads(trial, rows, shape->heads, shape->value_size, dtype);
    run_step(&call, runs, rows, attend);
    trial_record(trial, call.out.values, (size_t)rows * call.out.row_stride, dtype);
}

static void allow_team(const struct backend_options *model, const void *detail, struct backend_options *small)
{
    (void)model;
    trial_allow_team(&((const struct sparse_shape *)detail)->team, small);
}

const struct trial_case trial_sparse_attention = {allow_team, run_attention};

/* Products by head */

static void multiply(void *context, const struct batch *batch)
{
    const struct sparse_call *call = context;
    call->trial->ops->multiply_by_heads(call->trial->backend, batch->row_count, &call->product, call->in,
                                        call->out);
}

static void run_head_product(struct trial *trial)
{
    enum dtype dtype = trial->backend->activation_dtype;
    struct sparse_call call = {trial, .product = *(const struct head_product *)trial->detail};
    struct head_product *product = &call.product;
    int32_t lines = product->lines.count;
    product->heads = MIN(product->heads, 2);
    product->weight = trial_weight(
        trial,
        (struct weight_shape){product->heads * product->head_lines, product->columns, .read_by_heads = true},
        0.125F);
    call.in = make_heads(trial, PRODUCT_ROWS, product->heads, product->to_columns ? lines : product->columns,
                         dtype);
    call.out = make_heads(trial, PRODUCT_ROWS, product->heads, product->to_columns ? product->columns : lines,
                          dtype);
    trial_step_rows(trial, PRODUCT_ROWS, multiply, &call);
    trial_record(trial, call.out.values, (size_t)PRODUCT_ROWS * call.out.row_stride, dtype);
}

const struct trial_case trial_head_product = {NULL, run_head_product};
