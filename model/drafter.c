/* The tensors and buffers of a drafter that reads features. */
#include "model/lister.h"

static const char *const tap_norms[STACK_MAX_TAPS] = {"fc_norm.0", "fc_norm.1", "fc_norm.2", "fc_norm.3",
                                                      "fc_norm.4", "fc_norm.5", "fc_norm.6", "fc_norm.7"};

/* For a tensor that a whole model has outside its layers, and a drafter's checkpoint in its one layer. */
static struct tensor_spec *move_into_layer(struct model_slice *slice, tensor_id id)
{
    slice->tensors.items[id].scope = SCOPE_LAYER;
    return &slice->tensors.items[id];
}

static void list_mtp_of_streams(struct lister *lister)
{
    struct model_slice *slice = lister->slice;
    struct drafter_slice *own = &slice->drafter;
    int32_t hidden = slice->config->stack.hidden_size;
    struct range columns = slice->partition.feature_columns;
    struct tensor_spec projection = {.parts = {{"e_proj", axis_whole(hidden)}},
                                     .columns = axis_in_blocks(hidden, columns)};
    lister->layer = 0;
    own->embedding_norm = list_norm_scale(lister, "enorm", hidden);
    own->feature_norm = list_norm_scale(lister, "hnorm", hidden);
    own->embedding_projection = list_in_layer(lister, projection);
    projection.parts[0].module = "h_proj";
    own->stream_projection = list_in_layer(lister, projection);
    own->inputs = list_buffer(lister, ROW_PER_TOKEN, columns.count, DTYPE_AUTO);
    own->fused = list_buffer(lister, ROW_PER_TOKEN, own->feature_values, DTYPE_AUTO);

    struct norm_slice last = slice->stack.final_norm;
    const tensor_id ending[] = {last.scale, last.mixing_projection, last.mixing_biases, last.mixing_scales};
    for (size_t i = 0; i < COUNT_OF(ending); i++)
        move_into_layer(slice, ending[i]);
}

static void list_mtp(struct lister *lister)
{
    struct model_slice *slice = lister->slice;
    struct drafter_slice *own = &slice->drafter;
    int32_t hidden = slice->config->stack.hidden_size;
    bool is_apart = slice->config->drafter.layout == MTP_APART;
    lister->layer = is_apart ? -1 : 0;
    own->embedding_norm = list_norm_scale(lister, is_apart ? "pre_fc_norm_embedding" : "enorm", hidden);
    own->feature_norm = list_norm_scale(lister, is_apart ? "pre_fc_norm_hidden" : "hnorm", hidden);
    own->joining = list_in_layer(
        lister, (struct tensor_spec){.parts = {{is_apart ? "fc" : "eh_proj", axis_whole(hidden)}},
                                     .columns = axis_in_blocks(2 * hidden, slice->partition.joined_columns)});
    own->inputs = list_buffer(lister, ROW_PER_TOKEN, slice->partition.joined_columns.count, DTYPE_AUTO);
    if (!is_apart)
        move_into_layer(slice, slice->stack.final_norm.scale)->parts[0].module = "shared_head.norm";
}

/* Only its checkpoint shows whether it has its own embedding, and its own head for the whole vocabulary. A
 * head for fewer tokens is not split, since their ids are not known before it is read. */
static void list_eagle3_vocabulary(struct lister *lister)
{
    struct model_slice *slice = lister->slice;
    const struct model_config *config = slice->config;
    int32_t head_tokens = config->drafter.head_tokens;
    struct tensor_spec tokens = vocabulary_matrix(slice, NAME_EMBEDDING);
    tokens.is_embedding = true;
    tokens.source =
        config->drafter.tap_width == config->stack.hidden_size ? SOURCE_IF_SAVED : SOURCE_CHECKPOINT;
    slice->embedding.tokens = list_tensor(lister, tokens);

    struct tensor_spec head = vocabulary_matrix(slice, NAME_OUTPUT_HEAD);
    head.scope = SCOPE_OUTPUT_HEAD;
    head.source = tokens.source;
    if (head_tokens < config->vocabulary_size) {
        head.parts[0].rows = axis_whole(head_tokens);
        head.source = SOURCE_CHECKPOINT;
        slice->drafter.token_shifts =
            list_tensor(lister, (struct tensor_spec){.kind = TENSOR_BIAS,
                                                     .parts = {{"d2t", axis_whole(head_tokens)}},
                                                     .scope = SCOPE_ROOT,
                                                     .has_bare_name = true,
                                                     .index_limit = config->vocabulary_size});
        slice->drafter.own_logits = list_buffer(lister, ROW_PER_DRAW, head_tokens, DTYPE_FLOAT32);
    }
    slice->ending.output_head = list_tensor(lister, head);
}

static void list_eagle3(struct lister *lister)
{
    struct model_slice *slice = lister->slice;
    struct drafter_slice *own = &slice->drafter;
    const struct drafter_spec *spec = &slice->config->drafter;
    int32_t hidden = slice->config->stack.hidden_size;
    int32_t tapped = spec->tap_count * spec->tap_width;
    struct range columns = slice->partition.feature_columns;

    slice->tensors.items[slice->stack.blocks.items[0].tensors[ATTENTION_QKV]].columns =
        axis_whole(2 * hidden);
    lister->layer = 0;
    own->feature_norm = list_norm_scale(lister, "hidden_norm", hidden);
    lister->layer = -1;
    own->fusion = list_tensor(lister, (struct tensor_spec){.parts = {{"fc", axis_in_blocks(hidden, columns)}},
                                                           .columns = axis_whole(tapped)});
    if (spec->norms_all_taps)
        own->fusion_norm = list_norm_scale(lister, "input_norm", tapped);
    for (int32_t i = 0; spec->norms_each_tap && i < spec->tap_count; i++)
        own->tap_norms[i] = list_norm_scale(lister, tap_norms[i], spec->tap_width);
    own->inputs = list_buffer(lister, ROW_PER_TOKEN, tapped, DTYPE_AUTO);
    own->fused = list_buffer(lister, ROW_PER_TOKEN, columns.count, DTYPE_AUTO);
    list_eagle3_vocabulary(lister);
}

void list_drafter(struct lister *lister)
{
    struct model_slice *slice = lister->slice;
    const struct model_config *config = slice->config;
    int64_t hidden = config->stack.hidden_size;
    list_stack(lister, &config->stack, slice->partition.layers, slice->partition.blocks, true);
    int32_t streams = config->stack.streams.count;
    struct drafter_slice *own = &slice->drafter;
    own->feature_values = MAX(streams, 1) * slice->partition.feature_columns.count;
    (streams > 0                           ? list_mtp_of_streams
     : config->drafter.kind == DRAFTER_MTP ? list_mtp
                                           : list_eagle3)(lister);
    own->joined = list_buffer(lister, ROW_PER_TOKEN, MAX(streams, 2) * hidden, DTYPE_AUTO);
    own->outputs = list_buffer(lister, ROW_PER_DRAW, streams > 0 ? own->feature_values : hidden, DTYPE_AUTO);
    slice->ending.drawn = list_buffer(lister, ROW_PER_DRAW, hidden, DTYPE_AUTO);
    slice->ending.logits =
        list_buffer(lister, ROW_PER_DRAW, slice->partition.vocabulary.count, DTYPE_FLOAT32);
}
