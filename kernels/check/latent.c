/* The cases of latent attention, on the model's own sizes and two of its heads. */
#include <math.h>

#include "kernels/check/cases.h"

enum {
    PAGES = TRIAL_ROWS / KV_PAGE_TOKENS,
};

struct latent_call {
    struct trial *trial;
    struct latent_shape shape;
    struct latent *latent;
    struct latent_layer layer;
    float *frequencies;
    float *rotations;
    void *in;
    void *out;
};

static void store(void *context, const struct batch *batch)
{
    const struct latent_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->rope_rotations(backend, batch, call->shape.rotated, call->frequencies, 1, call->rotations);
    backend->ops->latent_store(backend, batch, call->latent, &call->layer, call->in, call->out);
}

static void attend(void *context, const struct batch *batch)
{
    const struct latent_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->rope_rotations(backend, batch, call->shape.rotated, call->frequencies, 1, call->rotations);
    backend->ops->latent_attention(backend, batch, call->latent, &call->layer, call->in, call->out);
}

/* Keys and values are about as large as the queries, and scores have a standard deviation of about 1. */
static struct latent_call make_layer(struct trial *trial)
{
    struct latent_shape shape = *(const struct latent_shape *)trial->detail;
    shape.heads = MIN(shape.heads, 2);
    if (team_divides(&shape.team))
        shape.team = trial_team(shape.heads);
    shape.query_rank = trial_size_like(shape.query_rank, 32);
    struct head_layout heads = latent_cached_heads(&shape);
    struct weight_shape expansion = {shape.heads * (shape.unrotated + shape.value_size), shape.rank,
                                     .read_by_heads = true};
    struct latent_call call = {.trial = trial, .shape = shape};
    call.latent = trial_require(trial, trial->ops->latent_create(trial->backend, shape));
    call.frequencies = trial_array(trial, (size_t)shape.rotated / 2, DTYPE_FLOAT32, 1);
    call.rotations = trial_array(trial, (size_t)TRIAL_ROWS * shape.rotated, DTYPE_FLOAT32, 1);
    call.layer = (struct latent_layer){.epsilon = 1e-6F,
                                       .score_scale = 3 / sqrtf((float)(shape.unrotated + shape.rotated)),
                                       .rotations = call.rotations};
    call.layer.query_scale = trial_array(trial, (size_t)shape.query_rank, DTYPE_FLOAT32, 0.25F);
    call.layer.latent_scale = trial_array(trial, (size_t)shape.rank, DTYPE_FLOAT32, 1);
    call.layer.expansion = trial_weight(trial, expansion, exp2f(rintf(1 - log2f((float)shape.rank) / 2)));
    call.layer.pool = trial_require(trial, trial->ops->kv_pool_create(trial->backend, &heads, 1, PAGES));
    return call;
}

/* Stores one sequence in scattered pages, and attends to it from `runs`, of which the last sees the most. */
static void run_latent(struct trial *trial, const struct batch_run *runs, int32_t run_count)
{
    struct latent_call call = make_layer(trial);
    const struct latent_shape *shape = &call.shape;
    enum dtype dtype = trial->backend->activation_dtype;
    struct batch_run last = runs[run_count - 1];
    int32_t pages[PAGES];
    for (int32_t i = 0; i < PAGES; i++)
        pages[i] = i * 7 % PAGES;

    struct batch_run whole = {.row_count = last.first_position + last.row_count};
    call.in = trial_array(trial, (size_t)whole.row_count * latent_compressed_width(shape), dtype, 1);
    call.out = trial_array(trial, (size_t)whole.row_count * shape->query_rank, dtype, 1);
    trial_step(trial, (struct batch){.run_count = 1, .runs = &whole, .pages = pages}, store, &call);
    trial_record(trial, call.out, (size_t)last.row_count * shape->query_rank, dtype);

    size_t heads = (size_t)(last.first_row + last.row_count) * shape->heads;
    call.in = trial_array(trial, heads * (shape->unrotated + shape->rotated), dtype, 1);
    call.out = trial_array(trial, heads * shape->value_size, dtype, 1);
    trial_step(trial, (struct batch){.run_count = run_count, .runs = runs, .pages = pages}, attend, &call);
    trial_record(trial, call.out, heads * shape->value_size, dtype);
}

/* Single rows and short runs, each with a context of one block and with one that may be split. */
static void run_short(struct trial *trial)
{
    static const struct batch_run runs[] = {{0, 1, 0, 0},    {1, 1, 16, 0},   {2, 18, 25, 0},
                                            {20, 1, 140, 0}, {21, 1, 287, 0}, {22, 2, 300, 0}};
    run_latent(trial, runs, COUNT_OF(runs));
}

/* A prompt's start, and a later chunk. */
static void run_long(struct trial *trial)
{
    static const struct batch_run runs[] = {{0, 32, 0, 0}, {32, 33, 20, 0}};
    run_latent(trial, runs, COUNT_OF(runs));
}

static void allow_team(const struct backend_options *model, const void *detail, struct backend_options *small)
{
    (void)model;
    trial_allow_team(&((const struct latent_shape *)detail)->team, small);
}

const struct trial_case trial_latent_short_runs = {allow_team, run_short};
const struct trial_case trial_latent_long_runs = {NULL, run_long};
