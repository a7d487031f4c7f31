/* /v1/embeddings as OpenAI and vLLM have it, and vLLM's /pooling and /classify: one vector for each input. */
#include <stdlib.h>

#include "coordinator/api/pooled/pooled.h"
#include "coordinator/api/routes.h"

/* vLLM lets a request choose among a model's tasks. Here a server has one. */
static bool check_task(struct request *request, const cJSON *value, struct error *error)
{
    const struct task_config *task = &request->model->task;
    const char *own = task->kind == TASK_EMBED ? (task_takes_positions(task) ? "token_embed" : "embed")
                      : task->kind == TASK_CLASSIFY_TOKENS ? "token_classify"
                                                           : "classify";
    return (cJSON_IsString(value) && strcmp(value->valuestring, own) == 0) ||
           FAIL(error,
                "task must be %s, which this model is served for; --task and --pooler-config choose others",
                own);
}

static bool read_inputs(struct inference *inference, const struct api_input *input, struct error *error)
{
    static const struct field fields[] = {CUSTOM("task", check_task), {0}};
    struct pooled_inference *self = (struct pooled_inference *)inference;
    cJSON *body = input->body;
    const cJSON *inputs = json_get(body, "input");
    if (!pooled_read_fields(self, fields, body, error))
        return false;
    if (!inputs == !json_get(body, "messages"))
        return FAIL(error, "send either input or messages; input is a string, a list of token ids, or a list "
                           "of either");
    if (!inputs && !json_get(body, "add_generation_prompt"))
        CHECK(cJSON_AddFalseToObject(body, "add_generation_prompt"));
    return (inputs ? pooled_add_inputs(self, inputs, error)
                   : pooled_add_chat(self, body, input->model->chat_template, error)) &&
           pooled_complete(self, error);
}

typedef void item_writer(const struct pooled_inference *self, const struct prompt *prompt,
                         struct buffer *out);

static void write_list(const struct inference *inference, const char *id_prefix, item_writer *write,
                       struct buffer *out)
{
    const struct pooled_inference *self = (const struct pooled_inference *)inference;
    pooled_open_reply(self, id_prefix, "list", out);
    buffer_append_string(out, ",\"data\":[");
    for (size_t i = 0; i < inference->request.prompts.count; i++) {
        buffer_printf(api_next_item(out), "{\"index\":%zu,", i);
        write(self, &inference->request.prompts.items[i], out);
        pooled_close_item(inference->request.prompts.items[i].dropped, out);
    }
    buffer_append_byte(out, ']');
    pooled_close_reply(self, 0, out);
}

static void write_embedding(const struct pooled_inference *self, const struct prompt *prompt,
                            struct buffer *out)
{
    buffer_append_string(out, "\"object\":\"embedding\",\"embedding\":");
    pooled_write_vectors(self, prompt, out);
}

static void write_pooling(const struct pooled_inference *self, const struct prompt *prompt,
                          struct buffer *out)
{
    buffer_append_string(out, "\"object\":\"pooling\",\"data\":");
    pooled_write_vectors(self, prompt, out);
}

static void write_class(const struct pooled_inference *self, const struct prompt *prompt, struct buffer *out)
{
    const float *values = pooled_finish(self, prompt, 0);
    struct ranked *labels = pooled_rank_values(values, self->dimensions);
    buffer_append_string(out, "\"label\":");
    pooled_write_label(self, labels[0].index, out);
    buffer_printf(out, ",\"num_classes\":%d,\"probs\":", self->dimensions);
    pooled_write_floats(out, values, self->dimensions);
    free(labels);
}

void pooled_write_embeddings(struct inference *inference, struct buffer *out)
{
    write_list(inference, "embd", write_embedding, out);
}

static void write_poolings(struct inference *inference, struct buffer *out)
{
    write_list(inference, "pool", write_pooling, out);
}

static void write_classes(struct inference *inference, struct buffer *out)
{
    write_list(inference, "classify", write_class, out);
}

const struct api_route embeddings_route = {
    .write_error = openai_write_error,
    .dialect = POOLED_DIALECT(ABILITY_EMBED, read_inputs, pooled_write_embeddings)};
const struct api_route pooling_route = {.write_error = openai_write_error,
                                        .dialect = POOLED_DIALECT(ABILITY_POOL, read_inputs, write_poolings)};
const struct api_route classify_route = {.write_error = openai_write_error,
                                         .dialect =
                                             POOLED_DIALECT(ABILITY_CLASSIFY, read_inputs, write_classes)};
