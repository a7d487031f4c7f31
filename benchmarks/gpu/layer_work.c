/* The operations that layer_times.c times: their seeded inputs, their calls, and the least work that they
 * need.
 */
#include <math.h>

#include "base/memory.h"
#include "benchmarks/gpu/layer_bench.h"

/* Recurrent layers. A decoding step is checked after several calls, since the first meets only zeros. */

static void prepare_recurrence(struct layer_side *side)
{
    const struct recurrence_shape *shape = &side->tried.recurrence;
    int32_t heads = recurrence_heads(shape);
    int32_t channels = recurrence_channels(shape);
    int32_t width = heads * shape->value_size;
    size_t floats = recurrence_state_floats(shape);
    double state_bytes = (double)side->step.runs * (double)floats * sizeof(float);
    side->recurrence = layer_allocated(side->backend->ops->recurrence_create(side->backend, *shape));
    side->weights = (struct recurrence_weights){.epsilon = 1e-6F, .most_step = 0.125F};
    side->weights.taps = layer_vector(side, (int64_t)shape->taps * channels, 1);
    side->weights.log_decays = layer_vector(side, heads, 2);
    side->weights.step_biases = side->weights.skips = layer_vector(side, heads, 1);
    side->weights.norm_scale = layer_vector(side, width, 1);
    side->in = layer_activations(side, channels);
    side->other = layer_activations(side, width);
    side->floats = layer_matrix(side, recurrence_rates(shape), DTYPE_FLOAT32);
    layer_make_output(side, width, side->backend->activation_dtype);
    side->layers = layer_copies_for(side, state_bytes);
    side->states = (struct state_array){
        layer_rows_from(side, 0, (size_t)side->step.runs * side->layers * floats / RECURRENCE_ALIGNMENT,
                        RECURRENCE_ALIGNMENT, DTYPE_FLOAT32, 0),
        floats * side->layers};
    side->checked_calls = side->step.rows == 1 ? shape->taps : 1;
    side->bytes = 2 * state_bytes + 2.0 * layer_step_rows(side) * (channels + 2 * width);
    side->operations =
        (shape->rule == RECURRENCE_DELTA ? 6.0 : 4.0) * layer_step_rows(side) * width * shape->key_size;
}

static void recur(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    struct state_array states = side->states;
    states.first += layer * recurrence_state_floats(&side->tried.recurrence);
    side->backend->ops->recur(side->backend, batch, side->recurrence, &side->weights, states,
                              (struct recurrence_rows){side->in, side->other, side->floats, side->out});
}

const struct layer_work work_recurrence = {prepare_recurrence, recur, INPUT_PERIOD, .builds_up = true};

/* Mixtures */

static void prepare_mixture(struct layer_side *side)
{
    const struct layer_case *tried = &side->tried;
    struct expert_routing routing = tried->routing;
    int32_t held = tried->held_experts;
    int64_t count = routing.experts;
    routing.rank_biases = routing.rank_biases ? layer_vector(side, count, 0x1p-4F) : NULL;
    routing.up_biases = routing.up_biases ? layer_vector(side, 2 * count * routing.width, 1) : NULL;
    routing.down_biases = routing.down_biases ? layer_vector(side, count * tried->latent, 1) : NULL;
    struct weight_shape up = {(routing.function.form == EXPERT_PLAIN ? 1 : 2) * routing.width, tried->latent,
                              .gated = routing.function.form == EXPERT_GATED, .experts = held};
    struct weight **weights = memory_new(2 * (size_t)held, sizeof *weights);
    struct weight *router = NULL;
    layer_make_weights(side, (struct weight_shape){routing.experts, .inputs = tried->hidden}, 1, &router);
    layer_make_weights(side, up, held, weights);
    layer_make_weights(side, (struct weight_shape){tried->latent, routing.width, .experts = held}, held,
                       weights + held);
    struct expert *experts = memory_new((size_t)count, sizeof *experts);
    for (int32_t i = 0; i < held; i++)
        experts[i] = (struct expert){weights[i], weights[held + i]};
    side->mixture =
        layer_allocated(side->backend->ops->mixture_create(side->backend, routing, router, experts));
    free(experts), free(weights);
    side->in = layer_activations(side, tried->hidden);
    side->other = layer_activations(side, tried->latent);
    layer_make_output(side, tried->latent, DTYPE_FLOAT32);

    /* As if every expert were as likely. */
    double chance = (double)routing.per_token / routing.experts;
    double values = (double)(up.outputs + routing.width) * tried->latent;
    side->bytes = 2 * values * held * (1 - pow(1 - chance, MIN(layer_step_rows(side), INPUT_PERIOD)));
    side->operations = 2 * values * held * chance * layer_step_rows(side);
}

static void mix(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    side->backend->ops->run_mixture(side->backend, batch->row_count, side->mixture,
                                    (struct mixture_rows){side->in, side->other, side->out, side->out_width,
                                                          .out_dtype = side->out_dtype});
}

const struct layer_work work_mixture = {prepare_mixture, mix, .checked_rows = 4};

/* Attention. Every run's pages hold the same context. */

static void store_context(void *context, const struct batch *batch)
{
    const struct layer_side *side = context;
    for (int32_t layer = 0; layer < side->layers; layer++)
        side->backend->ops->rope_and_store(side->backend, batch, side->kind, NULL, side->other, side->pool,
                                           layer);
}

static void prepare_attention(struct layer_side *side)
{
    const struct ops *ops = side->backend->ops;
    struct layer_step step = side->step;
    struct attention_shape shape = side->tried.attention;
    const struct head_layout *heads = &shape.heads;
    int32_t pages = DIVIDE_UP(step.context, KV_PAGE_TOKENS);
    double seen =
        side->tried.window > 0 ? MIN(side->tried.window, step.context) : step.context - (step.rows - 1) / 2.0;
    double sizes = heads->head_size + head_value_size(heads);
    shape.unrotated = heads->head_size;
    side->bytes = step.runs * (double)ops->kv_page_bytes(side->backend, heads) / KV_PAGE_TOKENS *
                      fmin(seen + step.rows - 1, step.context) +
                  2 * sizes * layer_step_rows(side) * heads->queries.count;
    side->operations = 2 * sizes * layer_step_rows(side) * heads->queries.count * seen;
    side->layers = layer_copies_for(side, side->bytes * step.context / seen);
    side->kind = layer_allocated(ops->attention_kind_create(side->backend, shape));
    side->pool = layer_allocated(ops->kv_pool_create(side->backend, heads, side->layers, step.runs * pages));
    side->scales = shape.has_sinks ? layer_vector(side, heads->queries.count, 4) : NULL;
    side->other = layer_rows_from(side, 0, (size_t)step.context, (size_t)qkv_width(heads),
                                  side->backend->activation_dtype, 1);
    for (int32_t run = 0; run < step.runs; run++)
        layer_run_step(side, (struct layer_step){1, step.context, step.context}, run * pages, store_context,
                       side);
    side->in = layer_activations(side, qkv_width(heads));
    layer_make_output(side, heads->queries.count * head_value_size(heads), side->backend->activation_dtype);
}

static float sharp_scale(const struct layer_side *side)
{
    return 6 / sqrtf((float)side->tried.attention.heads.head_size);
}

static void attend(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    struct attention_rule rule = {sharp_scale(side), .window = side->tried.window, .sinks = side->scales};
    side->backend->ops->attention(side->backend, batch, side->kind, side->in, side->pool, layer, rule,
                                  side->out);
}

const struct layer_work work_attention = {prepare_attention, attend, .checked_rows = 2};

static void prepare_whole_attention(struct layer_side *side)
{
    const struct head_layout *heads = &side->tried.attention.heads;
    side->in = layer_activations(side, qkv_width(heads));
    layer_make_output(side, heads->queries.count * heads->head_size, side->backend->activation_dtype);
    side->bytes = 8.0 * layer_step_rows(side) * side->out_width;
    side->operations = 4.0 * layer_step_rows(side) * side->step.rows * side->out_width;
}

static void attend_to_whole_runs(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    side->backend->ops->whole_attention(side->backend, batch, side->in, &side->tried.attention.heads,
                                        sharp_scale(side), side->out);
}

/* A run of whole periods has the results of one period. */
const struct layer_work work_whole_attention = {prepare_whole_attention, attend_to_whole_runs,
                                                .checked_rows = INPUT_PERIOD};

/* Latent attention. Every run's pages hold the same context, and all layers have one expansion. The work that
 * is counted is that of expanded keys and values, whichever form runs. */

static void store_latents(void *context, const struct batch *batch)
{
    const struct layer_side *side = context;
    struct latent_layer layer = side->latent_layer;
    for (layer.layer = 0; layer.layer < side->layers; layer.layer++)
        side->backend->ops->latent_store(side->backend, batch, side->latent, &layer, side->other, NULL);
}

static void prepare_latent(struct layer_side *side)
{
    const struct ops *ops = side->backend->ops;
    const struct latent_shape *shape = &side->tried.latent_attention;
    struct latent_layer *layer = &side->latent_layer;
    struct layer_step step = side->step;
    struct head_layout heads = latent_cached_heads(shape);
    enum dtype dtype = side->backend->activation_dtype;
    int32_t pages = DIVIDE_UP(step.context, KV_PAGE_TOKENS);
    int32_t query_size = shape->unrotated + shape->rotated;
    double elements = (double)layer_step_rows(side) * shape->heads * (query_size + shape->value_size);
    side->bytes = (double)ops->kv_page_bytes(side->backend, &heads) * step.runs * pages + 2 * elements;
    side->operations = 2 * elements * (step.context - (step.rows - 1) / 2.0);
    side->layers = layer_copies_for(side, side->bytes);

    struct weight *expansion = NULL;
    layer_make_weights(side,
                       (struct weight_shape){shape->heads * (shape->unrotated + shape->value_size),
                                             shape->rank, .read_by_heads = true},
                       1, &expansion);
    side->latent = layer_allocated(ops->latent_create(side->backend, *shape));
    *layer = (struct latent_layer){
        .epsilon = 1e-6F, .score_scale = 6 / sqrtf((float)query_size), .expansion = expansion};
    layer->pool =
        layer_allocated(ops->kv_pool_create(side->backend, &heads, side->layers, step.runs * pages));
    layer->latent_scale = layer_vector(side, shape->rank, 1);
    layer->rotations =
        layer_rows_from(side, 0, (size_t)step.context, (size_t)shape->rotated, DTYPE_FLOAT32, 1);
    side->other =
        layer_rows_from(side, 0, (size_t)step.context, (size_t)latent_compressed_width(shape), dtype, 1);
    /* Storing may spoil that matrix, but neither the GPU nor the reference does. */
    for (int32_t run = 0; run < step.runs; run++)
        layer_run_step(side, (struct layer_step){1, step.context, step.context}, run * pages, store_latents,
                       side);
    layer->rotations = layer_matrix(side, shape->rotated, DTYPE_FLOAT32);
    side->in = layer_activations(side, shape->heads * query_size);
    layer_make_output(side, shape->heads * shape->value_size, dtype);
}

static void attend_to_latents(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    struct latent_layer own = side->latent_layer;
    own.layer = layer;
    side->backend->ops->latent_attention(side->backend, batch, side->latent, &own, side->in, side->out);
}

const struct layer_work work_latent = {prepare_latent, attend_to_latents, .checked_rows = 1};

/* The operations that pass once over rows. Each reads one matrix beside the one that it changes. */

static void prepare_rows_of(struct layer_side *side, enum dtype dtype, double element_bytes)
{
    int32_t width = side->tried.hidden;
    side->in = layer_rows_from(side, side->tried.work == &work_add_supplied ? 0 : side->first_row,
                               (size_t)side->step.context, (size_t)width, dtype, 1);
    side->scales = layer_vector(side, width, 1);
    layer_make_output(side, width, dtype);
    side->bytes = 3 * element_bytes * layer_step_rows(side) * width;
}

static void prepare_activations(struct layer_side *side)
{
    prepare_rows_of(side, side->backend->activation_dtype, 2);
}

static void prepare_floats(struct layer_side *side)
{
    prepare_rows_of(side, DTYPE_FLOAT32, sizeof(float));
}

static void gate_rows(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    side->backend->ops->gate_rows(side->backend, batch->row_count, side->out_width, side->out, side->in,
                                  side->out_width);
}

static void normalize_rows(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    struct row_norm norm = {side->scales, 1e-6F, side->out_width, 1, DTYPE_FLOAT32, DTYPE_FLOAT32, true};
    side->backend->ops->normalize_rows(side->backend, batch->row_count, side->in, &norm, side->out);
}

static void add_supplied(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    side->backend->ops->add_supplied(side->backend, batch, side->out_width, side->in, 0, side->out);
}

static void prepare_copy(struct layer_side *side)
{
    side->in = layer_matrix(side, side->tried.hidden, DTYPE_FLOAT32);
    layer_make_output(side, side->tried.hidden, DTYPE_FLOAT32);
    side->bytes = 2.0 * sizeof(float) * layer_step_rows(side) * side->out_width;
}

static void copy_rows(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    side->backend->ops->copy(side->backend, side->out, side->in,
                             sizeof(float) * (size_t)batch->row_count * (size_t)side->out_width);
}

const struct layer_work work_copy = {prepare_copy, copy_rows, .checked_rows = 4};
const struct layer_work work_gate_rows = {prepare_activations, gate_rows, .checked_rows = 4};
const struct layer_work work_normalize_rows = {prepare_floats, normalize_rows, .checked_rows = 4};
const struct layer_work work_add_supplied = {prepare_floats, add_supplied, .checked_rows = 4};

/* The operations that change heads in place. */

static void prepare_heads(struct layer_side *side)
{
    const struct head_layout *heads = &side->tried.attention.heads;
    int32_t changed = heads->queries.count + (side->tried.work == &work_scale_queries ? 0 : heads->kv.count);
    side->scales = layer_vector(side, (int64_t)heads->queries.count * heads->head_size, 1);
    side->floats = layer_matrix(side, MAX(heads->head_size, 2 * heads->queries.count), DTYPE_FLOAT32);
    layer_make_output(side, qkv_width(heads), side->backend->activation_dtype);
    side->bytes = 4.0 * layer_step_rows(side) * changed * heads->head_size;
}

static void normalize_across_heads(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    const struct head_layout *heads = &side->tried.attention.heads;
    side->backend->ops->normalize_across_heads(
        side->backend, batch->row_count, side->out, heads, heads->queries.count,
        &(struct head_norms){side->scales, side->scales, .epsilon = 1e-6F}, side->floats);
}

static void scale_queries(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    side->backend->ops->scale_queries(side->backend, batch, side->out, &side->tried.attention.heads,
                                      (struct query_temperature){0.1F, 1, 1});
}

static void rotate_heads(const struct layer_side *side, const struct batch *batch, int32_t layer)
{
    (void)layer;
    const struct head_layout *heads = &side->tried.attention.heads;
    side->backend->ops->rope_rotations_by_axis(side->backend, batch, heads->head_size, side->scales, 1,
                                               (struct rope_sections){10, 10}, side->floats);
    side->backend->ops->rotate_heads(side->backend, batch->row_count, side->out, heads, side->floats);
}

const struct layer_work work_across_heads = {prepare_heads, normalize_across_heads, .checked_rows = 4};
const struct layer_work work_scale_queries = {prepare_heads, scale_queries, .checked_rows = 4};
const struct layer_work work_rotate_heads = {prepare_heads, rotate_heads, .checked_rows = 4};
