/* POST / for a forward-only model, as huggingface_hub's InferenceClient calls it: feature extraction,
 * sentence similarity and text classification; and the endpoint toolkit's ranking. */
#include <stdlib.h>

#include "coordinator/api/pooled/pooled.h"
#include "coordinator/api/routes.h"

static bool read_function(struct request *request, const cJSON *value, struct error *error)
{
    static const char *const names[] = {
        [SQUASH_NONE] = "none", [SQUASH_SIGMOID] = "sigmoid", [SQUASH_SOFTMAX] = "softmax"};
    struct pooled_inference *self = (struct pooled_inference *)request;
    self->activates = true;
    for (self->squash = 0; cJSON_IsString(value) && self->squash < COUNT_OF(names); self->squash++)
        if (strcasecmp(value->valuestring, names[self->squash]) == 0)
            return true;
    return FAIL(error, "function_to_apply must be sigmoid, softmax or none");
}

static const struct field fields[] = {
    INTEGER("top_k", POOLED(top_count), 1, INT32_MAX),
    CUSTOM("function_to_apply", read_function),
    SWITCH("return_documents", IN_REQUEST(echo)),
    {0},
};

static bool add_inputs(struct pooled_inference *self, const cJSON *body, struct error *error)
{
    const struct served_model *model = self->inference.request.model;
    const cJSON *inputs = json_get(body, "inputs");
    const cJSON *holder = cJSON_IsObject(inputs) ? inputs : body;
    self->ranks = json_get(holder, "texts");
    const cJSON *query = json_get(holder, self->ranks ? "query" : "source_sentence");
    const cJSON *documents = json_get(holder, self->ranks ? "texts" : "sentences");
    if (cJSON_IsString(query) && documents)
        return ability_require(model, ABILITY_SCORE, error) &&
               pooled_add_pairs(self, query, documents, error);
    if (!inputs || cJSON_IsObject(inputs))
        return FAIL(error, "inputs must be a text, a list of texts, or an object with source_sentence and "
                           "sentences, or with query and texts");
    return (model->task.kind == TASK_EMBED || ability_require(model, ABILITY_CLASSIFY, error)) &&
           pooled_add_inputs(self, inputs, error);
}

static bool read_pipeline(struct inference *inference, const struct api_input *input, struct error *error)
{
    struct pooled_inference *self = (struct pooled_inference *)inference;
    return pooled_read_fields(self, fields, input->body, error) &&
           pooled_read_more_fields(self, fields, json_get(input->body, "parameters"), error) &&
           add_inputs(self, input->body, error) && pooled_complete(self, error);
}

static void write_pairs(const struct pooled_inference *self, struct buffer *out)
{
    struct ranked *scores = pooled_score_pairs(self);
    if (self->ranks)
        pooled_rank(scores, self->pair_count);
    int32_t count = self->ranks ? pooled_top(self, self->pair_count) : self->pair_count;
    for (const struct ranked *item = scores; item < scores + count; item++) {
        api_next_item(out);
        if (self->ranks)
            buffer_printf(out, "{\"index\":%d,\"score\":", item->index);
        json_write_float(out, item->score);
        if (self->ranks && self->inference.request.echo) {
            buffer_append_string(out, ",\"text\":");
            json_write_bytes(out, item->text->data, item->text->length);
        }
        buffer_append_string(out, self->ranks ? "}" : "");
    }
    free(scores);
}

static void write_labels(const struct pooled_inference *self, const struct prompt *prompt, struct buffer *out)
{
    struct ranked *labels = pooled_rank_values(pooled_finish(self, prompt, 0), self->dimensions);
    buffer_append_byte(out, '[');
    for (int32_t i = 0; i < pooled_top(self, self->dimensions); i++) {
        buffer_append_string(api_next_item(out), "{\"label\":");
        pooled_write_label(self, labels[i].index, out);
        buffer_append_string(out, ",\"score\":");
        json_write_float(out, labels[i].score);
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, ']');
    free(labels);
}

static void write_pipeline(struct inference *inference, struct buffer *out)
{
    const struct pooled_inference *self = (const struct pooled_inference *)inference;
    const struct request *request = &inference->request;
    bool embeds = request->model->task.kind == TASK_EMBED;
    if (embeds && self->single) {
        pooled_write_vectors(self, request->prompts.items, out);
        return;
    }
    buffer_append_byte(out, '[');
    if (self->pair_count > 0)
        write_pairs(self, out);
    for (size_t i = 0; self->pair_count == 0 && i < request->prompts.count; i++)
        (embeds ? pooled_write_vectors : write_labels)(self, &request->prompts.items[i], api_next_item(out));
    buffer_append_byte(out, ']');
}

const struct api_route huggingface_pooled_route = {
    .write_error = huggingface_write_error,
    .dialect = POOLED_DIALECT(ABILITY_POOL, read_pipeline, write_pipeline)};
