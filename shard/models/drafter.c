#include "shard/models/drafter.h"

/* The logit of a token that the drafter's head lacks. It is never drawn, and stays finite at any temperature.
 */
#define ABSENT_LOGIT (-30000.0F)

static struct moved_rows activations(const struct model *model, void *values, int32_t width, int32_t first)
{
    return (struct moved_rows){values, model->backend->activation_dtype, width, .first = first};
}

static struct moved_rows floats(float *values, int32_t width, int32_t first)
{
    return (struct moved_rows){values, DTYPE_FLOAT32, width, .first = first};
}

static void move(const struct model *model, int32_t rows, struct moved_rows in, struct moved_rows out,
                 int32_t columns)
{
    model->backend->ops->move_rows(model->backend, rows, &(struct row_move){in, out, .columns = columns});
}

/* Copies this shard's features between `rows` and the pages of the batch's positions. */
static void move_features(const struct model *model, const struct batch *batch, struct moved_rows rows,
                          bool stores)
{
    struct feature_pages pages = model->features;
    for (int32_t left = model->slice->drafter.feature_values, table = pages.first_table; left > 0;
         left -= pages.width, table++) {
        struct moved_rows stored = activations(model, pages.values, pages.width, 0);
        stored.rows = batch_of_table(batch, table).kv_rows;
        move(model, batch->row_count, stores ? rows : stored, stores ? stored : rows, MIN(left, pages.width));
        rows.first += pages.width;
    }
}

static void normalize(const struct model *model, int32_t rows, int32_t width, const void *in, tensor_id scale,
                      void *out)
{
    struct backend *backend = model->backend;
    enum dtype dtype = backend->activation_dtype;
    struct row_norm norm = {
        model->tensors[scale].values, model->stack.final_norm.epsilon, width, 1, dtype, .out_dtype = dtype};
    backend->ops->normalize_rows(backend, rows, in, &norm, out);
}

/* EAGLE-3's features are made as the target runs, since they take a third of the memory that its taps do. */
static void fuse_taps(const struct model *model, int32_t rows)
{
    const struct drafter_slice *own = &model->slice->drafter;
    const struct drafter_spec *spec = &model->slice->config->drafter;
    int32_t width = spec->tap_width;
    int32_t all = spec->tap_count * width;
    void *inputs = model->buffers[own->inputs];
    for (int32_t i = 0; i < spec->tap_count; i++) {
        void *tap = model->target->buffers[model->target->slice->stack.taps[i]];
        if (own->tap_norms[i])
            normalize(model, rows, width, tap, own->tap_norms[i], tap);
        move(model, rows, activations(model, tap, width, 0), activations(model, inputs, all, i * width),
             width);
    }
    if (own->fusion_norm)
        normalize(model, rows, all, inputs, own->fusion_norm, inputs);
    model->backend->ops->linear(model->backend, rows, inputs, model->tensors[own->fusion].weight,
                                model->buffers[own->fused], model->backend->activation_dtype);
}

/* Normalizes each of streams[rows, S, hidden], and leaves this shard's columns of them in `fused`. */
static void fuse_streams(const struct model *model, int32_t rows, const float *streams)
{
    struct backend *backend = model->backend;
    const struct drafter_slice *own = &model->slice->drafter;
    struct range columns = model->slice->partition.feature_columns;
    int32_t hidden = model->stack.final_norm.width;
    int32_t count = model->stack.final_mixing.streams;
    void *normalized = model->buffers[own->joined];
    struct row_norm norm = {
        model->tensors[own->feature_norm].values, model->stack.final_norm.epsilon, hidden, 1, DTYPE_FLOAT32,
        .out_dtype = backend->activation_dtype};
    backend->ops->normalize_rows(backend, rows * count, streams, &norm, normalized);
    for (int32_t i = 0; i < count; i++)
        move(model, rows, activations(model, normalized, count * hidden, i * hidden + columns.first),
             activations(model, model->buffers[own->fused], own->feature_values, i * columns.count),
             columns.count);
}

void drafter_keep_features(const struct model *drafter, const struct batch *batch)
{
    const struct model_slice *slice = drafter->slice;
    struct range columns = slice->partition.feature_columns;
    if (columns.count == 0)
        return;
    struct moved_rows made = activations(drafter, drafter->target->stack.normalized,
                                         slice->config->stack.hidden_size, columns.first);
    if (slice->drafter.fusion)
        fuse_taps(drafter, batch->row_count);
    if (slice->drafter.stream_projection)
        fuse_streams(drafter, batch->row_count, drafter->target->stack.residual);
    if (slice->drafter.fused)
        made = activations(drafter, drafter->buffers[slice->drafter.fused], slice->drafter.feature_values, 0);
    move_features(drafter, batch, made, true);
}

/* Sums `partial` into `residual`, and puts its norm into one half of `joined`. */
static void join(const struct model *model, const struct batch *batch, tensor_id scale, int32_t half)
{
    const struct stack *stack = &model->stack;
    int32_t hidden = stack->final_norm.width;
    struct norm norm = {model->tensors[scale].values, .epsilon = stack->final_norm.epsilon, .width = hidden};
    stack_sum_and_normalize(stack, &norm, batch);
    move(model, batch->row_count, activations(model, stack->normalized, hidden, 0),
         activations(model, model->buffers[model->slice->drafter.joined], 2 * hidden, half * hidden), hidden);
}

static void join_embeddings(const struct model *model, const struct batch *batch)
{
    const struct model_slice *slice = model->slice;
    const struct weight *table = model->tensors[slice->embedding.tokens].weight;
    if (!table)
        table = model->target->tensors[model->target->slice->embedding.tokens].weight;
    model->backend->ops->embed(model->backend, batch, table, model->stack.partial, model->stack.residual);
    tensor_id scale = slice->drafter.embedding_norm;
    join(model, batch, scale ? scale : slice->stack.blocks.items[0].norm.scale, 0);
}

/* Each value comes from one shard, and the others add zeros. */
static void join_features(const struct model *model, const struct batch *batch, bool is_first_pass)
{
    const struct model_slice *slice = model->slice;
    const struct stack *stack = &model->stack;
    int32_t hidden = stack->final_norm.width;
    struct range columns = slice->partition.feature_columns;
    buffer_id handed =
        slice->config->drafter.hands_on_normalized ? slice->ending.drawn : slice->drafter.outputs;
    stack_clear(stack, batch, stack->partial);
    stack_clear(stack, batch, stack->residual);
    if (is_first_pass)
        move_features(model, batch, floats(stack->partial, hidden, columns.first), false);
    else if (stack->leads_stage)
        move(model, batch->row_count, activations(model, model->buffers[handed], hidden, 0),
             floats(stack->partial, hidden, 0), hidden);
    join(model, batch, slice->drafter.feature_norm, 1);
}

/* partial = this shard's share of a projection, whose inputs are `count` columns of `in`. */
static void project(const struct model *model, int32_t rows, struct moved_rows in, int32_t count,
                    tensor_id matrix)
{
    void *inputs = model->buffers[model->slice->drafter.inputs];
    move(model, rows, in, activations(model, inputs, count, 0), count);
    model->backend->ops->linear(model->backend, rows, inputs, model->tensors[matrix].weight,
                                model->stack.partial, DTYPE_FLOAT32);
}

/* Sets the weights by which a block's output joins the streams: it is added to each, and each stays itself.
 */
static void add_output_to_all_streams(const struct model *model, int32_t rows)
{
    struct backend *backend = model->backend;
    int32_t count = model->stack.final_mixing.streams;
    struct row_move fill = {.out = floats(model->stack.stream_weights, stream_weights(count), 0),
                            .columns = stream_weights(count)};
    backend->ops->move_rows(backend, rows, &fill);
    fill.fill = 1;
    fill.columns = count;
    backend->ops->move_rows(backend, rows, &fill);
    fill.columns = 1;
    for (int32_t i = 0; i < count; i++) {
        fill.out.first = (1 + i) * count + i;
        backend->ops->move_rows(backend, rows, &fill);
    }
}

/* Each stream starts from a projection of its own feature, plus one of the embedding. */
static void run_mtp_of_streams(const struct model *model, const struct batch *batch, bool is_first_pass)
{
    const struct drafter_slice *own = &model->slice->drafter;
    const struct stack *stack = &model->stack;
    struct range columns = model->slice->partition.feature_columns;
    int32_t rows = batch->row_count;
    int32_t hidden = stack->final_norm.width;
    int32_t count = stack->final_mixing.streams;
    struct moved_rows features =
        activations(model, model->buffers[is_first_pass ? own->fused : own->outputs], own->feature_values, 0);
    if (is_first_pass)
        move_features(model, batch, features, false);
    for (int32_t i = 0; i < count; i++, features.first += columns.count) {
        project(model, rows, features, columns.count, own->stream_projection);
        model->backend->ops->sum_over_shards(model->backend, rows, hidden, stack->partial);
        move(model, rows, floats(stack->partial, hidden, 0),
             floats(stack->residual, count * hidden, i * hidden), hidden);
    }
    project(model, rows, activations(model, stack->normalized, hidden, columns.first), columns.count,
            own->embedding_projection);
    add_output_to_all_streams(model, rows);
    stack_forward(stack, batch, 0, 1);
}

/* The stream starts from a projection of what was joined. */
static void run_mtp(const struct model *model, const struct batch *batch)
{
    const struct drafter_slice *own = &model->slice->drafter;
    const struct stack *stack = &model->stack;
    struct range columns = model->slice->partition.joined_columns;
    stack_clear(stack, batch, stack->residual);
    project(model, batch->row_count,
            activations(model, model->buffers[own->joined], 2 * stack->final_norm.width, columns.first),
            columns.count, own->joining);
    stack_forward(stack, batch, 0, 1);
}

/* The stream starts from the feature, and the first attention reads what was joined. */
static void run_eagle3(const struct model *model, const struct batch *batch)
{
    struct stack first = model->stack;
    int32_t hidden = first.final_norm.width;
    if (model->slice->config->drafter.norms_residual)
        move(model, batch->row_count, activations(model, first.normalized, hidden, 0),
             floats(first.residual, hidden, 0), hidden);
    first.normalized = model->buffers[model->slice->drafter.joined];
    first.blocks->runner->forward(&first, first.blocks, batch);
    stack_forward_rest(&model->stack, batch);
}

static void compute_logits(const struct model *model, int32_t draws, const void *drawn, float *logits)
{
    struct backend *backend = model->backend;
    const struct model_slice *slice = model->slice;
    const struct weight *head = model->tensors[slice->ending.output_head].weight;
    if (!head)
        head = model->target->tensors[model->target->slice->ending.output_head].weight;
    if (!slice->drafter.token_shifts) {
        backend->ops->linear(backend, draws, drawn, head, logits, DTYPE_FLOAT32);
        return;
    }
    struct range tokens = slice->partition.vocabulary;
    int32_t head_tokens = slice->config->drafter.head_tokens;
    float *own = model->buffers[slice->drafter.own_logits];
    backend->ops->linear(backend, draws, drawn, head, own, DTYPE_FLOAT32);
    backend->ops->move_rows(backend, draws,
                            &(struct row_move){.out = floats(logits, tokens.count, 0),
                                               .columns = tokens.count,
                                               .fill = ABSENT_LOGIT});
    backend->ops->move_rows(backend, draws,
                            &(struct row_move){floats(own, head_tokens, 0),
                                               floats(logits, tokens.count, -tokens.first), head_tokens,
                                               .shifts = model->tensors[slice->drafter.token_shifts].values});
}

/* Fills `drawn`, and `outputs` for the next pass. */
static void finish(const struct model *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct model_slice *slice = model->slice;
    const struct drafter_slice *own = &slice->drafter;
    int32_t hidden = slice->config->stack.hidden_size;
    void *outputs = model->buffers[own->outputs];
    void *drawn = model->buffers[slice->ending.drawn];
    if (!own->stream_projection) {
        stack_sum_and_normalize(&model->stack, &(struct norm){.width = hidden}, batch);
        backend->ops->select_draw_rows(backend, batch, hidden, model->stack.normalized, outputs);
        normalize(model, batch->draw_count, hidden, outputs, slice->stack.final_norm.scale, drawn);
        return;
    }
    stack_finish(&model->stack, batch);
    backend->ops->select_draw_rows(backend, batch, hidden, model->stack.normalized, drawn);
    if (own->feature_values == 0)
        return;
    fuse_streams(model, batch->row_count, model->stack.residual);
    backend->ops->select_draw_rows(backend, batch, own->feature_values, model->buffers[own->fused], outputs);
}

static void sample(const struct model *model, const struct batch *batch)
{
    float *logits = model->buffers[model->slice->ending.logits];
    finish(model, batch);
    compute_logits(model, batch->draw_count, model->buffers[model->slice->ending.drawn], logits);
    model->backend->ops->sample(model->backend, batch, logits);
}

static void run_pass(struct model *model, const struct batch *batch, bool is_first_pass)
{
    enum drafter_kind kind = model->slice->config->drafter.kind;
    if (kind == DRAFTER_MODEL) {
        model_forward(model, batch);
        return;
    }
    stack_rotate(&model->stack, batch);
    join_embeddings(model, batch);
    if (model->slice->drafter.stream_projection) {
        run_mtp_of_streams(model, batch, is_first_pass);
    } else {
        join_features(model, batch, is_first_pass);
        (kind == DRAFTER_MTP ? run_mtp : run_eagle3)(model, batch);
    }
    if (batch->draw_count > 0)
        sample(model, batch);
}

void drafter_first_pass(void *drafter, const struct batch *batch)
{
    run_pass(drafter, batch, true);
}

void drafter_later_pass(void *drafter, const struct batch *batch)
{
    run_pass(drafter, batch, false);
}
