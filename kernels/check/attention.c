/* The cases of attention and of what comes before it, on the model's own size and grouping of heads. */
#include <math.h>

#include "kernels/check/cases.h"

enum {
    PAGES = TRIAL_ROWS / KV_PAGE_TOKENS,
    WINDOW = 150, /* long enough to be split over blocks, and no whole number of pages */
    ROPE_ROWS = 5,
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
    void *qkv;
    void *out;
};

static int32_t query_width(const struct head_layout *heads)
{
    return heads->queries.count * heads->head_size;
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
    call->out = trial_array(call->trial, (size_t)rows * query_width(&call->heads), dtype, 1);
}

static void record_output(const struct attention_call *call, int32_t rows)
{
    trial_record(call->trial, call->out, (size_t)rows * query_width(&call->heads),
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
    struct attention_call call = {trial, shape.heads, .rotated = attention_rotated(&shape)};
    size_t rotated = (size_t)call.rotated;
    call.kind = trial_require(trial, trial->ops->attention_kind_create(trial->backend, shape));
    call.pool = trial_require(trial, trial->ops->kv_pool_create(trial->backend, &call.heads, 1, PAGES + 1));
    call.frequencies = trial_array(trial, rotated / 2, DTYPE_FLOAT32, frequency_scale);
    call.rotations =
        trial_require(trial, trial->ops->allocate(trial->backend, TRIAL_ROWS * rotated * sizeof(float)));
    return call;
}

static void rotate_and_store(void *context, const struct batch *batch)
{
    const struct attention_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->rope_rotations(backend, batch, call->rotated, call->frequencies, 1, call->rotations);
    if (call->norms.query_scale)
        backend->ops->normalize_and_store(backend, batch, call->kind, &call->heads, &call->norms,
                                          call->rotations, call->qkv, call->pool, 0);
    else
        backend->ops->rope_and_store(backend, batch, call->kind, call->rotations, call->qkv, call->pool, 0);
}

/* Only the queries stay in a place where every back end has them. */
static void run_rope(struct trial *trial)
{
    struct attention_call call = make_pool(trial, 1);
    size_t size = (size_t)call.heads.head_size;
    enum dtype dtype = trial->backend->activation_dtype;
    call.norms.query_scale = trial_array(trial, size, DTYPE_FLOAT32, 2);
    call.norms.key_scale = trial_array(trial, size, DTYPE_FLOAT32, 2);
    call.norms.epsilon = 1e-5F;
    make_inputs(&call, ROPE_ROWS);
    struct batch_run run = {.row_count = ROPE_ROWS, .first_position = 14};
    trial_step(trial, (struct batch){.run_count = 1, .runs = &run}, rotate_and_store, &call);
    for (size_t row = 0; !trial->failed && row < ROPE_ROWS; row++)
        trial_record(trial, (char *)call.qkv + row * qkv_width(&call.heads) * dtype_size(dtype),
                     (size_t)query_width(&call.heads), dtype);
}

const struct trial_case trial_rope = {NULL, run_rope};

static void attend(void *context, const struct batch *batch)
{
    const struct attention_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->attention(backend, batch, call->kind, call->qkv, call->pool, 0, call->rule, call->out);
}

/* Stores one long sequence in scattered pages, and attends to it from `runs`. Nothing is rotated, so that the
 * pool holds the keys exactly in any type. */
static void run_attention(struct trial *trial, const struct batch_run *runs, int32_t run_count)
{
    struct attention_call call = make_pool(trial, 0);
    int32_t pages[PAGES];
    for (int32_t i = 0; i < PAGES; i++)
        pages[i] = i * 7 % PAGES;
    call.qkv =
        trial_array(trial, (size_t)TRIAL_ROWS * qkv_width(&call.heads), trial->backend->activation_dtype, 1);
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
    for (int32_t slides = 0; slides <= shape->has_windows; slides++) {
        call.rule = (struct attention_rule){sharp_scale(&call.heads), shape->caps_scores ? 3 : 0,
                                            .window = slides * WINDOW};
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

const struct trial_case trial_prefill_attention = {NULL, run_prefill};
const struct trial_case trial_decode_attention = {NULL, run_decode};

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

static void run_whole_attention(struct trial *trial)
{
    static const struct batch_run runs[] = {{0, 1, 0, 0}, {1, 70, 0, 0}, {71, 9, 0, 0}};
    struct attention_call call = {trial, .heads = {{0, 2}, {0, 2}, 1, trial->options->whole_runs.head_size}};
    make_inputs(&call, 80);
    trial_step(trial, (struct batch){.run_count = COUNT_OF(runs), .runs = runs}, attend_whole, &call);
    record_output(&call, 80);
}

const struct trial_case trial_whole_attention = {choose_whole_runs, run_whole_attention};
