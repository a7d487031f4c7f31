/* The cases of the operations that pass once over rows, and of sampling. */
#include <stdlib.h>

#include "kernels/check/cases.h"

enum {
    ROWS = 3,
};

static const int32_t backwards[ROWS] = {2, 1, 0};

static void keep_hidden_size(const struct backend_options *model, const void *detail,
                             struct backend_options *small)
{
    (void)detail;
    small->max_hidden_size = model->max_hidden_size;
}

static void *hidden_rows(struct trial *trial, size_t rows, enum dtype dtype)
{
    return trial_array(trial, rows * (size_t)trial->options->max_hidden_size, dtype, 1);
}

static void record_rows(struct trial *trial, const void *rows, enum dtype dtype)
{
    trial_record(trial, rows, (size_t)ROWS * (size_t)trial->options->max_hidden_size, dtype);
}

struct rows_call {
    struct trial *trial;
    struct weight *embedding;
    float *table; /* [ROWS, hidden], for positions, token types and supplied rows */
    float *partial;
    float *residual;
    void *normalized;
    void *selected;
    struct norm norm;
    struct pointwise change;
};

/* A model's first steps, with all that any family adds to them. */
static void embed_and_normalize(void *context, const struct batch *batch)
{
    const struct rows_call *call = context;
    struct backend *backend = call->trial->backend;
    const struct ops *ops = backend->ops;
    int32_t hidden = call->trial->options->max_hidden_size;
    ops->embed(backend, batch, call->embedding, call->partial, call->residual);
    ops->pointwise(backend, ROWS, hidden, call->partial, DTYPE_FLOAT32,
                   (struct pointwise){.function = POINTWISE_SCALE, .amount = 2});
    ops->embed_supplied(backend, batch, hidden, call->table, call->trial->options->vocabulary->count,
                        call->partial);
    ops->add_supplied(backend, batch, hidden, call->table, call->trial->options->vocabulary->count + 1,
                      call->partial);
    ops->embed_positions(backend, batch, hidden, call->table, call->residual);
    ops->add_rows(backend, ROWS, hidden, call->residual, call->table, DTYPE_FLOAT32, batch->token_types);
    ops->sum_and_normalize(backend, ROWS, call->partial, call->residual, &call->norm, call->normalized);
    ops->pointwise(backend, ROWS, hidden, call->normalized, backend->activation_dtype, call->change);
    ops->select_draw_rows(backend, batch, hidden, call->normalized, call->selected);
}

/* What some families do within a block. */
static void gate_and_normalize(void *context, const struct batch *batch)
{
    const struct rows_call *call = context;
    struct backend *backend = call->trial->backend;
    enum dtype dtype = backend->activation_dtype;
    struct row_norm norm = {call->norm.scale, 1e-5F, call->norm.width, 0.75F, dtype, DTYPE_FLOAT32, true};
    backend->ops->gate_rows(backend, batch->row_count, norm.width, call->normalized, call->selected,
                            norm.width);
    backend->ops->gate_rows(backend, batch->row_count, norm.width, call->normalized, call->selected, 1);
    backend->ops->normalize_rows(backend, batch->row_count, call->normalized, &norm, call->partial);
}

static void run_rows(struct trial *trial)
{
    enum dtype dtype = trial->backend->activation_dtype;
    const struct backend_options *options = trial->options;
    struct rows_call call = {.trial = trial};
    /* The table has only the rows that are read. */
    call.embedding =
        trial_weight(trial, (struct weight_shape){.outputs = ROWS, .inputs = options->max_hidden_size}, 1);
    call.table = hidden_rows(trial, ROWS, DTYPE_FLOAT32);
    call.partial = hidden_rows(trial, ROWS, DTYPE_FLOAT32);
    call.residual = hidden_rows(trial, ROWS, DTYPE_FLOAT32);
    call.normalized = hidden_rows(trial, ROWS, dtype);
    call.selected = hidden_rows(trial, ROWS, dtype);
    const float *scale = hidden_rows(trial, 1, DTYPE_FLOAT32);
    const float *bias = hidden_rows(trial, 1, DTYPE_FLOAT32);
    const struct {
        struct norm norm;
        struct pointwise change;
    } kinds[] = {
        {{.sum_scale = bias,
          .epsilon = 1e-5F,
          .residual_factor = trial_upload(trial, &(float){0.25F}, sizeof(float))},
         {.function = POINTWISE_ACTIVATE, .activation = ACTIVATION_RELU_SQUARED}},
        {{scale, .epsilon = 1e-5F}, {.function = POINTWISE_KEEP}},
        {{scale, .sum_scale = bias, .epsilon = 1e-5F}, {.function = POINTWISE_CAP, .amount = 1}},
        {{scale, bias, .epsilon = 1e-5F, .replaces_residual = true},
         {bias, POINTWISE_ACTIVATE, .activation = ACTIVATION_GELU}},
        {{scale, bias, .epsilon = 1e-5F}, {bias, POINTWISE_ACTIVATE, .activation = ACTIVATION_GELU_TANH}},
        {{scale, bias, .epsilon = 1e-5F}, {bias, POINTWISE_ACTIVATE, .activation = ACTIVATION_SILU}},
        {{scale, bias, .epsilon = 1e-5F}, {bias, POINTWISE_ACTIVATE, .activation = ACTIVATION_RELU}},
    };
    const int32_t tokens[ROWS] = {2, options->vocabulary->count + 1, 0};
    const struct batch_draw draws[ROWS] = {{.slot = 0}, {.slot = 1}, {.slot = 2}};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        call.norm = kinds[i].norm;
        call.norm.width = options->max_hidden_size;
        call.change = kinds[i].change;
        trial_step(trial,
                   (struct batch){.run_count = 1,
                                  .runs = &(struct batch_run){.row_count = ROWS},
                                  .tokens = tokens,
                                  .token_types = backwards,
                                  .draw_count = ROWS,
                                  .draw_rows = backwards,
                                  .draws = draws},
                   embed_and_normalize, &call);
        record_rows(trial, call.residual, DTYPE_FLOAT32);
        record_rows(trial, call.selected, dtype);
    }
    call.partial = hidden_rows(trial, ROWS, DTYPE_FLOAT32);
    trial_step_rows(trial, ROWS, gate_and_normalize, &call);
    record_rows(trial, call.normalized, dtype);
    record_rows(trial, call.partial, DTYPE_FLOAT32);
    /* A copy between steps, as of a recurrent state. It leaves the last row alone. */
    if (!trial->failed)
        trial->ops->copy(trial->backend, call.table, call.partial,
                         sizeof(float) * (ROWS - 1) * (size_t)options->max_hidden_size);
    record_rows(trial, call.table, DTYPE_FLOAT32);
}

const struct trial_case trial_rows = {keep_hidden_size, run_rows};

struct sampling_call {
    struct trial *trial;
    struct weight *embedding;
    float *embedded;
    float *residual;
    float *logits;
};

static void embed_and_sample(void *context, const struct batch *batch)
{
    const struct sampling_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->embed(backend, batch, call->embedding, call->embedded, call->residual);
    backend->ops->sample(backend, batch, call->logits);
}

static void record_token(struct trial *trial, struct token_logprob token, bool with_logprob)
{
    ARRAY_PUSH(&trial->tokens, token.token);
    if (with_logprob)
        ARRAY_PUSH(&trial->results, token.logprob);
}

static void draw_and_record(struct sampling_call *call, const int32_t *tokens, const struct batch_draw *draws)
{
    static const struct batch_run runs[ROWS] = {{0, 1, 0, 0}, {1, 1, 0, 0}, {2, 1, 0, 0}};
    struct trial *trial = call->trial;
    call->logits = trial_array(trial, (size_t)ROWS * trial->options->vocabulary->count, DTYPE_FLOAT32, 4);
    trial_step(trial,
               (struct batch){.run_count = ROWS,
                              .runs = runs,
                              .tokens = tokens,
                              .draw_count = ROWS,
                              .draw_rows = backwards,
                              .draws = draws},
               embed_and_sample, call);
    record_rows(trial, call->embedded, DTYPE_FLOAT32);
    for (int32_t i = 0; !trial->failed && i < ROWS; i++) {
        record_token(trial, trial->samples[i].chosen, draws[i].sampling.logprobs != SAMPLING_NO_LOGPROBS);
        for (int32_t place = 0; place < draws[i].sampling.logprobs; place++)
            record_token(trial,
                         place < trial->samples[i].top_count ? trial->samples[i].top[place]
                                                             : (struct token_logprob){0},
                         true);
    }
}

/* A step of plain draws, and then one that embeds their tokens and has every option. */
static void run_sampling(struct trial *trial)
{
    int32_t vocabulary = trial->options->vocabulary->count;
    struct sampling_call call = {.trial = trial};
    trial->is_all_float32 = true;
    call.embedding = trial_weight(
        trial, (struct weight_shape){.outputs = vocabulary, .inputs = trial->options->max_hidden_size}, 1);
    call.embedded = hidden_rows(trial, ROWS, DTYPE_FLOAT32);
    call.residual = hidden_rows(trial, ROWS, DTYPE_FLOAT32);
    const struct batch_draw plain[ROWS] = {
        {{.top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS}, .slot = 0},
        {{.key = 1, .temperature = 1, .top_p = 1}, .slot = 1},
        {{.top_p = 1}, .slot = 2, .is_given = true, .given_token = vocabulary - 1},
    };
    draw_and_record(&call, backwards, plain);

    uint32_t *mask = memory_new((size_t)mask_words(vocabulary), sizeof *mask);
    for (int32_t i = 0; i < mask_words(vocabulary); i++)
        mask[i] = trial_draw(trial, UINT32_MAX);
    const struct token_bias biases[] = {{1, 9}, {2, 9}, {vocabulary - 2, 9}};
    const struct batch_draw adjusted[ROWS] = {
        {{.key = 2, .temperature = 2, .top_p = 0.6F, .top_k = 400, .logprobs = 5}, .slot = 0},
        {{.key = 3, .temperature = 3, .top_p = 1, .min_p = 0.5F}, .slot = 1, .mask = mask},
        {{.top_p = 1, .logprobs = 2, .repetition_penalty = 2, .presence_penalty = 8},
         .slot = 2,
         .position = ROWS,
         .biases = biases,
         .bias_count = COUNT_OF(biases),
         .prompt_length = 1,
         .history = backwards},
    };
    draw_and_record(&call, (const int32_t[]){BATCH_LAST_SAMPLED(1), BATCH_LAST_SAMPLED(0), 7}, adjusted);
    free(mask);
}

const struct trial_case trial_sampling = {NULL, run_sampling};

static void allow_vectors(const struct backend_options *model, const void *detail,
                          struct backend_options *small)
{
    keep_hidden_size(model, detail, small);
    small->max_vectors = ROWS;
    small->vector_width = small->max_hidden_size;
}

struct pooling_call {
    struct trial *trial;
    enum pooling pooling;
    void *in;
    float *totals;
    void *out;
};

static void pool(void *context, const struct batch *batch)
{
    const struct pooling_call *call = context;
    struct backend *backend = call->trial->backend;
    backend->ops->pool(backend, batch, call->pooling, call->trial->options->max_hidden_size, call->in,
                       call->totals,
                       (struct pooled_columns){call->out, backend->activation_dtype,
                                               call->trial->options->max_hidden_size, 0});
}

/* One sequence that ends in this step, one that began in an earlier one, and one that goes on. */
static void run_pooling(struct trial *trial)
{
    static const struct batch_run runs[ROWS] = {{0, 4, 0, 0}, {4, 2, 3, 0}, {6, 2, 0, 0}};
    static const struct batch_pool pools[ROWS] = {
        {0, 4, 0, 0, 0, 1}, {4, 2, 3, 3, 1, 0}, {6, 2, 0, 0, 2, -1}};
    enum dtype dtype = trial->backend->activation_dtype;
    struct pooling_call call = {.trial = trial};
    call.in = hidden_rows(trial, 8, dtype);
    call.totals = hidden_rows(trial, ROWS, DTYPE_FLOAT32);
    call.out = hidden_rows(trial, ROWS, dtype);
    static const enum pooling poolings[] = {POOLING_FIRST,     POOLING_MAX,           POOLING_MEAN,
                                            POOLING_MEAN_ROOT, POOLING_WEIGHTED_MEAN, POOLING_LAST};
    for (size_t i = 0; i < COUNT_OF(poolings); i++) {
        call.pooling = poolings[i];
        trial_step(
            trial,
            (struct batch){
                .run_count = ROWS, .runs = runs, .pool_count = ROWS, .vector_count = 2, .pools = pools},
            pool, &call);
        record_rows(trial, call.out, dtype);
        record_rows(trial, call.totals, DTYPE_FLOAT32);
    }
}

const struct trial_case trial_pooling = {allow_vectors, run_pooling};
