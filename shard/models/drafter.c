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

/* This shard's columns of the features, at the batch's positions. */
static struct moved_rows stored_features(const struct model *model, const struct batch *batch)
{
    struct moved_rows stored =
        activations(model, model->features, model->slice->partition.feature_columns.count, 0);
    stored.rows = batch->kv_rows;
    return stored;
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

void drafter_keep_features(const struct model *drafter, const struct batch *batch)
{
    const struct model_slice *slice = drafter->slice;
    struct range columns = slice->partition.feature_columns;
    if (columns.count == 0)
        return;
    struct moved_rows made = activations(drafter, drafter->target->stack.normalized,
                                         slice->config->stack.hidden_size, columns.first);
    if (slice->drafter.fusion) {
        fuse_taps(drafter, batch->row_count);
        made = activations(drafter, drafter->buffers[slice->drafter.fused], columns.count, 0);
    }
    move(drafter, batch->row_count, made, stored_features(drafter, batch), columns.count);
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
        move(model, batch->row_count, stored_features(model, batch),
             floats(stack->partial, hidden, columns.first), columns.count);
    else if (stack->leads_stage)
        move(model, batch->row_count, activations(model, model->buffers[handed], hidden, 0),
             floats(stack->partial, hidden, 0), hidden);
    join(model, batch, slice->drafter.feature_norm, 1);
}

/* The stream starts from a projection of what was joined. */
static void run_mtp(const struct model *model, const struct batch *batch)
{
    const struct drafter_slice *own = &model->slice->drafter;
    const struct stack *stack = &model->stack;
    struct range columns = model->slice->partition.joined_columns;
    void *inputs = model->buffers[own->inputs];
    move(model, batch->row_count,
         activations(model, model->buffers[own->joined], 2 * stack->final_norm.width, columns.first),
         activations(model, inputs, columns.count, 0), columns.count);
    stack_clear(stack, batch, stack->residual);
    model->backend->ops->linear(model->backend, batch->row_count, inputs, model->tensors[own->joining].weight,
                                stack->partial, DTYPE_FLOAT32);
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

static void sample(const struct model *model, const struct batch *batch)
{
    struct backend *backend = model->backend;
    const struct model_slice *slice = model->slice;
    int32_t hidden = slice->config->stack.hidden_size;
    void *outputs = model->buffers[slice->drafter.outputs];
    void *drawn = model->buffers[slice->ending.drawn];
    float *logits = model->buffers[slice->ending.logits];
    stack_sum_and_normalize(&model->stack, &(struct norm){.width = hidden}, batch);
    backend->ops->select_draw_rows(backend, batch, hidden, model->stack.normalized, outputs);
    normalize(model, batch->draw_count, hidden, outputs, slice->stack.final_norm.scale, drawn);
    compute_logits(model, batch->draw_count, drawn, logits);
    backend->ops->sample(backend, batch, logits);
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
    join_features(model, batch, is_first_pass);
    (kind == DRAFTER_MTP ? run_mtp : run_eagle3)(model, batch);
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
