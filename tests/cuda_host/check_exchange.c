/* Checks the CUDA back end's sums and gathers across the ranks of an MPI job, eagerly and in graphs, against
 * values that every rank can work out alone. It runs on the harness and on real GPUs alike.
 *
 *     mpirun -np N check_exchange [SUMS | stall | error | slow | stall_at_start]
 *
 * SUMS more follow, eagerly and as many in graphs, with each rank delayed at random. With a word, the
 * harness's NCCL behaves that way, after warm-up unless it says otherwise. The back end must report a
 * failure, and must not take slowness for one. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/activity.h"
#include "base/memory.h"
#include "comm/host/group.h"
#include "kernels/cuda/load.h"

enum {
    HIDDEN = 1024,
    MAX_ROWS = 256, /* so many are summed in bfloat16 */
    SLOTS = 4,
    SHARD_TOKENS = 8,
    LONGEST_DELAY_NANOSECONDS = 50000, /* several times what a small sum takes */
    SLOW_SUMS = 15,                    /* which the harness makes last longer than a step's deadline */
};

struct model {
    struct backend *backend;
    struct collectives *shards;
    struct weight *table;
    float *partial, *residual, *scale, *logits;
    void *normalized;
};

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "check_exchange: %s\n", what);
    _Exit(EXIT_FAILURE); /* the other ranks may be inside a collective, and mpirun ends them */
}

/* Small integers, whose sums are exact in bfloat16 in any order. */
static float value_of(int32_t key, int32_t column)
{
    return (float)(random_at((uint64_t)key, (uint64_t)column) % 7) - 3;
}

static void forward(void *state, const struct batch *batch)
{
    struct model *model = state;
    const struct ops *ops = model->backend->ops;
    ops->sum_and_normalize(model->backend, batch->row_count, model->partial, model->residual,
                           &(struct norm){.scale = model->scale, .epsilon = 1, .width = HIDDEN},
                           model->normalized);
    ops->embed(model->backend, batch, model->table, model->partial, (float *)model->normalized);
    ops->sum_and_normalize(model->backend, batch->row_count, model->partial, model->residual,
                           &(struct norm){.scale = model->scale, .epsilon = 1, .width = HIDDEN},
                           model->normalized);
    ops->sample(model->backend, batch, model->logits);
}

static void build_model(struct model *model)
{
    struct backend *backend = model->backend;
    size_t bytes = sizeof(float) * MAX_ROWS * HIDDEN;
    model->partial = backend->ops->allocate(backend, bytes);
    model->residual = backend->ops->allocate(backend, bytes);
    model->normalized = backend->ops->allocate(backend, bytes);
    model->scale = backend->ops->allocate(backend, sizeof(float) * HIDDEN);
    model->logits = backend->ops->allocate(backend, sizeof(float) * SLOTS * SHARD_TOKENS);
    model->table = backend->ops->weight_create(
        backend, (struct weight_shape){.outputs = SHARD_TOKENS, .inputs = HIDDEN});
    require(model->partial && model->residual && model->normalized && model->scale && model->logits &&
                model->table,
            "the device is full");
    for (int32_t token = 0; token < SHARD_TOKENS; token++) {
        float row[HIDDEN];
        for (int32_t column = 0; column < HIDDEN; column++)
            row[column] = value_of(-1 - (model->shards->rank * SHARD_TOKENS + token), column);
        backend->ops->weight_write(backend, model->table, (struct range){token, 1}, row, DTYPE_FLOAT32);
    }
}

static int32_t token_of(const struct model *model, int32_t step, int32_t row)
{
    return (step * 5 + row * 11) % (model->shards->count * SHARD_TOKENS);
}

/* Each draw's largest logit is at its row's token, on whichever shard has that. */
static void upload_inputs(struct model *model, int32_t step, float *values)
{
    struct backend *backend = model->backend;
    size_t bytes = sizeof(float) * MAX_ROWS * HIDDEN;
    memset(values, 0, bytes);
    backend->ops->upload(backend, model->residual, values, bytes);
    for (int32_t i = 0; i < SLOTS * SHARD_TOKENS; i++)
        values[i] =
            token_of(model, step, i / SHARD_TOKENS) == model->shards->rank * SHARD_TOKENS + i % SHARD_TOKENS;
    backend->ops->upload(backend, model->logits, values, sizeof(float) * SLOTS * SHARD_TOKENS);
    for (int32_t i = 0; i < MAX_ROWS * HIDDEN; i++)
        values[i] = value_of(step * model->shards->count + model->shards->rank, i);
    backend->ops->upload(backend, model->partial, values, bytes);
}

/* Up to SLOTS rows are a decode step, and so a graph. More are one run. */
static void submit_step(struct model *model, forward_function work, int32_t step, int32_t rows, int32_t top_k)
{
    int32_t run_count = rows <= SLOTS ? rows : 1;
    int32_t tokens[MAX_ROWS];
    int32_t zeros[MAX_ROWS] = {0};
    struct batch_run runs[SLOTS];
    struct batch_draw draws[SLOTS];
    for (int32_t row = 0; row < rows; row++)
        tokens[row] = token_of(model, step, row);
    for (int32_t i = 0; i < run_count; i++) {
        runs[i] = (struct batch_run){.first_row = i, .row_count = rows / run_count};
        draws[i] = (struct batch_draw){{.temperature = (float)top_k, .top_p = 1, .top_k = top_k}, .slot = i};
    }
    struct batch batch = {rows,  run_count, 1,     run_count, tokens,        zeros,
                          zeros, runs,      zeros, zeros,     .draws = draws};
    model->backend->ops->submit(model->backend, &batch, work, model);
}

static void check_step(struct model *model, int32_t step, int32_t rows, int32_t top_k)
{
    struct backend *backend = model->backend;
    int32_t shards = model->shards->count;
    float *values = memory_new((size_t)MAX_ROWS * HIDDEN, sizeof *values);
    struct sample samples[SLOTS];
    struct error error;
    upload_inputs(model, step, values);
    submit_step(model, forward, step, rows, top_k);
    require(backend->ops->collect(backend, true, samples, &error) == STEP_DONE, error.message);

    backend->ops->download(backend, values, model->residual, sizeof(float) * MAX_ROWS * HIDDEN);
    for (int32_t i = 0; i < rows * HIDDEN; i++) {
        float expected = value_of(-1 - token_of(model, step, i / HIDDEN), i % HIDDEN);
        for (int32_t rank = 0; rank < shards; rank++)
            expected += value_of(step * shards + rank, i);
        require(values[i] == expected, "a sum over the shards is wrong");
    }
    float logprob = 1 - logf(expf(1) + (float)(shards * SHARD_TOKENS - 1));
    for (int32_t i = 0; i < (rows <= SLOTS ? rows : 1); i++)
        require(samples[i].chosen.token == token_of(model, step, i) &&
                    fabsf(samples[i].chosen.logprob - logprob) < 1e-5F,
                "a draw over the shards is wrong");
    free(values);
}

static void check_failure(struct model *model, const char *fault)
{
    struct sample samples[SLOTS];
    struct error error;
    setenv("TRIREME_HARNESS_NCCL_FAULT", fault, 1);
    submit_step(model, forward, 0, 1, 0);
    require(model->backend->ops->collect(model->backend, true, samples, &error) == STEP_FAILED,
            "a collective that never ends went unnoticed");
    printf("reported: %s\n", error.message);
}

static void sum_often(void *state, const struct batch *batch)
{
    struct model *model = state;
    for (int i = 0; i < SLOW_SUMS; i++)
        model->backend->ops->sum_and_normalize(
            model->backend, batch->row_count, model->partial, model->residual,
            &(struct norm){.scale = model->scale, .epsilon = 1, .width = HIDDEN}, model->normalized);
}

static void check_slowness(struct model *model)
{
    struct sample samples[SLOTS];
    struct error error;
    uint64_t before = activity_count();
    setenv("TRIREME_HARNESS_NCCL_FAULT", "slow", 1);
    submit_step(model, sum_often, 0, 1, 0);
    require(model->backend->ops->collect(model->backend, true, samples, &error) == STEP_DONE, error.message);
    require(activity_count() - before >= SLOW_SUMS, "a slow step did not tell of its progress");
    printf("a slow step was left to finish\n");
}

int main(int count, char **arguments)
{
    int32_t sums = count > 1 ? (int32_t)strtol(arguments[1], NULL, 10) : 0;
    const char *fault = count > 1 && sums == 0 ? arguments[1] : NULL;
    bool stalls_at_start = fault && strcmp(fault, "stall_at_start") == 0;
    if (stalls_at_start)
        setenv("TRIREME_HARNESS_NCCL_FAULT", fault, 1);
    struct model model = {.shards = group_join()};
    struct range *vocabulary = memory_new((size_t)model.shards->count, sizeof *vocabulary);
    for (int32_t rank = 0; rank < model.shards->count; rank++)
        vocabulary[rank] = (struct range){rank * SHARD_TOKENS, SHARD_TOKENS};
    struct backend_options options = {
        .collectives = model.shards,
        .checkpoint_dtype = DTYPE_BFLOAT16,
        .compute = {.gpu_memory_utilization = 0.9, .step_timeout = fault ? 1 : 30},
        .start_timeout = stalls_at_start ? 1 : 0,
        .max_rows = MAX_ROWS,
        .max_slots = SLOTS,
        .max_context = MAX_ROWS,
        .max_hidden_size = HIDDEN,
        .vocabulary = vocabulary};
    struct error error;
    const struct cuda_plugin *plugin = cuda_plugin_load(&error);
    require(plugin && (model.backend = plugin->create(&options, &error)), error.message);
    build_model(&model);
    require(model.backend->ops->prepare(model.backend, forward, &model, &error), error.message);
    require(model.backend->ops->record(model.backend, forward, &model, &error), error.message);
    require(model.backend->replaced.count == 0, model.backend->replaced.items[0].reason);

    const int32_t rows[] = {1, 3, 4, 1, 3, 37, MAX_ROWS, 3, 2, 3};
    for (int32_t step = 0; step < (int32_t)COUNT_OF(rows); step++)
        check_step(&model, step, rows[step], step % 3 == 2);
    if (sums > 0)
        require(plugin->stress_exchange(model.backend, sums, LONGEST_DELAY_NANOSECONDS, &error),
                error.message);
    else if (fault && strcmp(fault, "slow") == 0)
        check_slowness(&model);
    else if (fault)
        check_failure(&model, fault);
    printf("rank %d on %s: sums and draws are right\n", model.shards->rank, model.backend->device);

    model.backend->ops->destroy(model.backend);
    free(vocabulary);
    group_leave(model.shards);
    return EXIT_SUCCESS;
}
