/* The cases of attention and of what comes before it, on the model's own size and grouping of heads. */
#include <math.h>
#include <stdlib.h>

#include "kernels/check/cases.h"

enum {
    PAGES = TRIAL_ROWS / KV_PAGE_TOKENS,
    WINDOW = 150, /* long enough to be split over blocks, and no whole number of pages */
    ROPE_ROWS = KV_PAGE_TOKENS + 2,
    CHANGED_ROWS = 3,
};

struct attention_call {
    struct trial *trial;
    struct head_layout heads;
    int32_t rotated;
    struct attention_kind *kind;
    struct kv_pool *pool;
    struct head_norms norms;
    struct attention_rule rule;
    float *frequencies;
    float *rotations;
    float *squares;
    void *qkv;
    void *out;
};

static int32_t output_width(const struct head_layout *heads)
{
    return heads->queries.count * head_value_size(heads);
}

/* Scores then have a standard deviation of about 2, so that every key of a context can show in a result. */
static float sharp_scale(const struct head_layout *heads)
{
    return 6 / sqrtf((float)heads->head_size);
}

static void make_inputs(struct attention_call *call, int32_t rows)
{
    enum dtype dtype = call->trial->backend->activation_dtype;
    call->qkv = trial_array(call->trial, (size_t)rows * qkv_width(&call->heads), dtype, 1);
    call->out = trial_array(call->trial, (size_t)rows * output_width(&call->heads), dtype, 1);
}

static void record_output(const struct attention_call *call, int32_t rows)
{
    trial_record(call->trial, call->out, (size_t)rows * output_width(&call->heads),
                 call->trial->backend->activation_dtype);
}

/* The first two KV heads, with their query heads. */
static struct head_layout fewer_heads(struct head_layout heads)
{
    heads.kv.count = MIN(heads.kv.count, 2);
    int32_t end = (heads.kv.first + heads.kv.count) * heads.group_size;
    heads.queries.count = MIN(heads.queries.count, end - heads.queries.first);
    return heads;
}

static struct attention_call make_pool(struct trial *trial, float frequency_scale)
{
    struct attention_shape shape = *(const struct attention_shape *)trial->detail;
    shape.heads = fewer_heads(shape.heads);
    if (team_divides(&shape.team)) {
        int32_t count = MIN(shape.heads.queries.count, 4);
        shape.team = trial_team(count);
        shape.heads = (struct head_layout){
            {0, count}, {0, 1}, 2 * count, shape.heads.head_size, shape.heads.value_shortfall};
    }
    struct attention_call call = {trial, shape.heads, .rotated = attention_rotated(&shape)};
    size_t size = (size_t)call.heads.head_size;
    call.kind = trial_require(trial, trial->ops->attention_kind_create(trial->backend, shape));
    call.pool = trial_require(trial, trial->ops->kv_pool_create(trial->backend, &call.heads, 1, PAGES + 1));
    call.frequencies = trial_array(trial, size / 2, DTYPE_FLOAT32, frequency_scale);
    call.rotations =
        trial_require(trial, trial->ops->allocate(trial->backend, TRIAL_ROWS * size * sizeof(float)));
    return call;
}

static void rotate_and_store(void *context, const struct batch *batch)
{
    const struct attention_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->rope_rotations(backend, batch, call->rotated, call->frequencies, 1, call->rotations);
    backend->ops->normalize_and_store(backend, batch, call->kind, &call->heads, &call->norms, call->rotations,
                                      call->qkv, call->pool, 0);
}

static void attend(void *context, const struct batch *batch)
{
    const struct attention_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->attention(backend, batch, call->kind, call->qkv, call->pool, 0, call->rule, call->out);
}

/* Of a model that ends with this shard's KV heads. */
static int32_t model_query_heads(const struct head_layout *heads)
{
    return (heads->kv.first + heads->kv.count) * heads->group_size;
}

static void change_in_place(void *context, const struct batch *batch)
{
    const struct attention_call *call = context;
    struct backend *backend = call->trial->backend;
    const struct ops *ops = backend->ops;
    const struct head_layout *heads = &call->heads;
    ops->normalize_across_heads(backend, batch->row_count, call->qkv, heads, model_query_heads(heads),
                                &call->norms, call->squares);
    ops->scale_queries(backend, batch, call->qkv, heads, (struct query_temperature){0.5F, 2, 1});
    ops->rope_rotations_by_axis(backend, batch, heads->head_size, call->frequencies, 1,
                                (struct rope_sections){heads->head_size / 8, 2}, call->rotations);
    ops->rotate_heads(backend, batch->row_count, call->qkv, heads, call->rotations);
}

static void run_changes_in_place(struct attention_call *call)
{
    static const int32_t coordinates[3 * CHANGED_ROWS] = {0, 0, 0, 1, 4, 7, 5, 2, 3};
    struct trial *trial = call->trial;
    size_t size = (size_t)call->heads.head_size;
    call->norms.query_scale = trial_array(trial, size * (size_t)call->heads.queries.count, DTYPE_FLOAT32, 1);
    call->norms.key_scale = trial_array(trial, size * (size_t)call->heads.kv.count, DTYPE_FLOAT32, 1);
    call->norms.epsilon = 1; /* the sum of squares may be 0, where other shards would count the keys */
    call->squares =
        trial_array(trial, (size_t)2 * CHANGED_ROWS * model_query_heads(&call->heads), DTYPE_FLOAT32, 1);
    make_inputs(call, CHANGED_ROWS);
    trial_step(trial,
               (struct batch){.run_count = 1,
                              .runs = &(struct batch_run){.row_count = CHANGED_ROWS},
                              .coordinates = coordinates},
               change_in_place, call);
    trial_record(trial, call->qkv, (size_t)CHANGED_ROWS * qkv_width(&call->heads),
                 trial->backend->activation_dtype);
}

/* Only the queries stay in a place where every back end has them, so attention reads the rest. It does not
 * read an FP8 pool, where a last bit could have sent an element to the next code. */
static void run_rope(struct trial *trial)
{
    struct attention_call call = make_pool(trial, 1);
    size_t size = (size_t)call.heads.head_size;
    enum dtype dtype = trial->backend->activation_dtype;
    call.norms.query_scale = trial_array(trial, size, DTYPE_FLOAT32, 1);
    call.norms.key_scale = trial_array(trial, size, DTYPE_FLOAT32, 1);
    call.norms.value_scale = trial_array(trial, size, DTYPE_FLOAT32, 0.5F);
    call.norms.epsilon = 1e-5F;
    call.rule.scale = sharp_scale(&call.heads) / 2;
    make_inputs(&call, ROPE_ROWS);
    trial_step_rows(trial, ROPE_ROWS, rotate_and_store, &call);
    for (size_t row = 0; !trial->failed && row < ROPE_ROWS; row++)
        trial_record(trial, (char *)call.qkv + row * qkv_width(&call.heads) * dtype_size(dtype),
                     size * (size_t)call.heads.queries.count, dtype);
    if (trial->backend->kv_dtype != DTYPE_FP8) {
        trial_step_rows(trial, ROPE_ROWS, attend, &call);
        record_output(&call, ROPE_ROWS);
    }
    run_changes_in_place(&call);
}

static void allow_coordinates(const struct backend_options *model, const void *detail,
                              struct backend_options *small)
{
    (void)model, (void)detail;
    small->has_coordinates = true;
}

const struct trial_case trial_rope = {allow_coordinates, run_rope};

/* For an FP8 pool, tokens differ in size, and so in their exponents. */
static void *make_context(struct attention_call *call)
{
    struct trial *trial = call->trial;
    enum dtype dtype = trial->backend->activation_dtype;
    bool is_fp8 = trial->backend->kv_dtype == DTYPE_FP8;
    size_t width = (size_t)qkv_width(&call->heads);
    char *host = memory_new(TRIAL_ROWS * width, dtype_size(dtype));
    for (size_t row = 0; row < TRIAL_ROWS; row++)
        trial_fill(trial, host + row * width * dtype_size(dtype), dtype, width,
                   is_fp8 && row % 3 == 1 ? 0.5F : 1);
    void *device = trial_upload(trial, host, TRIAL_ROWS * width * dtype_size(dtype));
    free(host);
    if (is_fp8) {
        call->norms.stored.key = trial_upload(trial, &(float){0.03F}, sizeof(float));
        call->norms.stored.value = trial_upload(trial, &(float){5}, sizeof(float));
    }
    return device;
}

/* Stores one long sequence in scattered pages, and attends to it from `runs`. Nothing is rotated, so that
 * every back end rounds the keys alike. */
static void run_attention(struct trial *trial, const struct batch_run *runs, int32_t run_count)
{
    struct attention_call call = make_pool(trial, 0);
    int32_t pages[PAGES];
    for (int32_t i = 0; i < PAGES; i++)
        pages[i] = i * 7 % PAGES;
    call.qkv = make_context(&call);
    struct batch_run whole = {.row_count = TRIAL_ROWS};
    trial_step(trial, (struct batch){.run_count = 1, .runs = &whole, .pages = pages}, rotate_and_store,
               &call);
    if (trial->failed)
        return;
    trial->ops->kv_pool_copy(trial->backend, call.pool,
                             &(struct page_copy){.source = pages[0], .target = PAGES}, 1);
    pages[0] = PAGES;

    int32_t rows = runs[run_count - 1].first_row + runs[run_count - 1].row_count;
    const struct attention_shape *shape = trial->detail;
    call.rule = (struct attention_rule){sharp_scale(&call.heads), shape->caps_scores ? 3 : 0,
                                        .output_scale = 1.25F, .stored = call.norms.stored};
    if (shape->has_sinks)
        call.rule.sinks = trial_array(trial, (size_t)call.heads.queries.count, DTYPE_FLOAT32, 8);
    /* Without a window, with one that slides, and in chunks. */
    for (int32_t form = 0; form <= shape->has_windows + shape->has_chunks; form++) {
        call.rule.window = form > 0 ? WINDOW : 0;
        call.rule.chunked = form == 2;
        make_inputs(&call, rows);
        trial_step(trial, (struct batch){.run_count = run_count, .runs = runs, .pages = pages}, attend,
                   &call);
        record_output(&call, rows);
    }
}

/* A prompt's start, a chunk of several tiles in its middle, and a short one past a window, whose keys may be
 * split over blocks. */
static void run_prefill(struct trial *trial)
{
    static const struct batch_run runs[] = {{0, 5, 0, 0}, {5, 37, 45, 0}, {42, 3, 290, 0}};
    run_attention(trial, runs, COUNT_OF(runs));
}

/* Contexts of one key, of one more than a page, and long enough to be split in two and in three. There are
 * many of those, so that even with one head the largest score falls in each of the parts. */
static void run_decode(struct trial *trial)
{
    static const struct batch_run runs[TRIAL_SLOTS] = {{0, 1, 0, 0},   {1, 1, 16, 0},  {2, 1, 140, 0},
                                                       {3, 1, 191, 0}, {4, 1, 255, 0}, {5, 1, 287, 0},
                                                       {6, 1, 299, 0}, {7, 1, 319, 0}};
    run_attention(trial, runs, COUNT_OF(runs));
}

static void allow_team(const struct backend_options *model, const void *detail, struct backend_options *small)
{
    (void)model;
    trial_allow_team(&((const struct attention_shape *)detail)->team, small);
}

const struct trial_case trial_prefill_attention = {allow_team, run_prefill};
const struct trial_case trial_decode_attention = {allow_team, run_decode};

static void choose_whole_runs(const struct backend_options *model, const void *detail,
                              struct backend_options *small)
{
    (void)detail;
    small->whole_runs = (struct whole_run_limits){TRIAL_ROWS, model->whole_runs.head_size};
}

static void attend_whole(void *context, const struct batch *batch)
{
    const struct attention_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->whole_attention(backend, batch, call->qkv, &call->heads, sharp_scale(&call->heads),
                                  call->out);
}

/* Short runs, and then a long one, for which a back end may take larger tiles. */
static void run_whole_attention(struct trial *trial)
{
    static const struct batch_run runs[] = {{0, 1, 0, 0}, {1, 70, 0, 0}, {71, 9, 0, 0}};
    struct attention_call call = {trial, .heads = {{0, 2}, {0, 2}, 1, trial->options->whole_runs.head_size}};
    make_inputs(&call, 80);
    trial_step(trial, (struct batch){.run_count = COUNT_OF(runs), .runs = runs}, attend_whole, &call);
    record_output(&call, 80);
    make_inputs(&call, WINDOW);
    trial_step_rows(trial, WINDOW, attend_whole, &call);
    record_output(&call, WINDOW);
}

const struct trial_case trial_whole_attention = {choose_whole_runs, run_whole_attention};
