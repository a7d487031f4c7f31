/* ms-swift's form of the forward-only tasks, on the chat route and /infer/. Embeddings come as OpenAI's list,
 * and the rest as a chat completion whose content is a number or a list. */
#include <math.h>
#include <stdlib.h>

#include "coordinator/api/openai.h"
#include "coordinator/api/openai_chat.h"
#include "coordinator/api/pooled/pooled.h"
#include "coordinator/api/prompt.h"
#include "coordinator/api/routes.h"

#define DEFAULT_TOP_LABELS 20

/* Its client sends every sampling field too, and they change nothing here. */
static const struct field fields[] = {
    INTEGER("top_logprobs", POOLED(top_count), 0, INT32_MAX),
    SWITCH("reranker_use_activation", POOLED(activates)),
    REFUSED("n", "1"),
    {0},
};

static bool is_reranker(const struct served_model *model)
{
    return model->settings->reranks && model->task.kind != TASK_EMBED;
}

static bool has_role(const cJSON *message, const char *role)
{
    return strcmp(json_get_string(message, "role"), role) == 0;
}

/* A system message is the instruction, and the two after it are the query and the document. */
static bool add_pair(struct pooled_inference *self, const cJSON *messages, struct error *error)
{
    const cJSON *query = messages->child;
    if (has_role(query, "system")) {
        self->instruction = json_get_string(query, "content");
        query = query->next;
    }
    if (!query || !query->next || query->next->next)
        return FAIL(error,
                    "a reranker takes two messages, the query and the document, after any system message");
    return pooled_add_pairs(self, json_get(query, "content"), json_get(query->next, "content"), error);
}

/* If no message has a step mark, the last message is one step. */
static void mark_last_step(const struct served_model *model, const cJSON *messages)
{
    struct buffer mark = {0};
    prompt_token_to_text(model, model->settings->step_token, &mark);
    const cJSON *message = messages->child;
    while (message->next && !strstr(json_get_string(message, "content"), buffer_text(&mark)))
        message = message->next;
    cJSON *content = json_get(message, "content");
    if (!strstr(content->valuestring, buffer_text(&mark))) {
        struct buffer text = {0};
        buffer_printf(&text, "%s%s", content->valuestring, buffer_text(&mark));
        CHECK(cJSON_SetValuestring(content, text.data));
        buffer_free(&text);
    }
    buffer_free(&mark);
}

static bool add_messages(struct pooled_inference *self, cJSON *body, struct error *error)
{
    const struct served_model *model = self->inference.request.model;
    const cJSON *messages = json_get(body, "messages");
    if (is_reranker(model))
        return add_pair(self, messages, error);
    if (model->task.kind == TASK_EMBED)
        return pooled_add_chat(self, body, false, error);
    if (model->settings->scores_steps)
        mark_last_step(model, messages);
    if (!json_get(body, "add_generation_prompt"))
        CHECK(cJSON_AddBoolToObject(body, "add_generation_prompt",
                                    !has_role(messages->child->prev, "assistant")));
    return pooled_add_chat(self, body, model->chat_template, error);
}

static bool read_chat(struct inference *inference, const struct api_input *input, struct error *error)
{
    struct pooled_inference *self = (struct pooled_inference *)inference;
    const struct served_model *model = input->model;
    if (!pooled_read_fields(self, NULL, NULL, error))
        return false;
    /* ms-swift does not look at the activation that a cross-encoder's folder names. */
    self->activates |= is_reranker(model) && !model->settings->activation_given;
    if (!pooled_read_more_fields(self, fields, input->body, error) ||
        !openai_chat_prepare_messages(model, json_get(input->body, "messages"), error) ||
        !add_messages(self, input->body, error))
        return false;
    self->top_count = self->top_count ? self->top_count : DEFAULT_TOP_LABELS;
    return pooled_complete(self, error);
}

static enum problem problem_of(const struct served_model *model)
{
    enum problem stated = model->settings->problem;
    return stated ? stated : model->task.outputs == 1 ? PROBLEM_REGRESSION : PROBLEM_SINGLE_LABEL;
}

/* Log-sigmoid, or log-softmax, of ranked logits. */
static void take_logarithms(struct ranked *labels, int32_t count, bool independent)
{
    double highest = labels[0].score;
    double sum = 0;
    for (int32_t i = 0; i < count; i++)
        sum += exp(labels[i].score - highest);
    for (int32_t i = 0; i < count; i++) {
        double logit = labels[i].score;
        labels[i].score =
            (float)(independent ? fmin(logit, 0) - log1p(exp(-fabs(logit))) : logit - highest - log(sum));
    }
}

/* The chosen labels and their logprobs, as two JSON values. */
static void write_chosen(const struct ranked *labels, const float *logits, int32_t count, bool several,
                         struct buffer *indexes, struct buffer *logprobs)
{
    if (!several) {
        buffer_printf(indexes, "%d", labels[0].index);
        api_write_logprob(logprobs, labels[0].score);
        return;
    }
    float *by_index = memory_new((size_t)count, sizeof *by_index);
    for (int32_t i = 0; i < count; i++)
        by_index[labels[i].index] = labels[i].score;
    buffer_append_byte(indexes, '[');
    buffer_append_byte(logprobs, '[');
    for (int32_t i = 0; i < count; i++) {
        if (logits[i] >= 0) {
            buffer_printf(api_next_item(indexes), "%d", i);
            api_write_logprob(api_next_item(logprobs), by_index[i]);
        }
    }
    buffer_append_byte(indexes, ']');
    buffer_append_byte(logprobs, ']');
    free(by_index);
}

/* Appends the content, closes the message, and appends the logprobs. */
static void write_labels(const struct pooled_inference *self, const float *logits, bool several,
                         struct buffer *out)
{
    int32_t count = self->dimensions;
    struct ranked *labels = pooled_rank_values(logits, count);
    struct buffer indexes = {0};
    struct buffer logprobs = {0};
    take_logarithms(labels, count, several);
    write_chosen(labels, logits, count, several, &indexes, &logprobs);
    buffer_printf(out, "%s},\"logprobs\":{\"content\":[{\"index\":%s,\"logprobs\":%s,\"top_logprobs\":[",
                  indexes.data, indexes.data, logprobs.data);
    for (int32_t i = 0; i < pooled_top(self, count); i++) {
        buffer_printf(api_next_item(out), "{\"index\":%d,\"logprob\":", labels[i].index);
        api_write_logprob(out, labels[i].score);
        buffer_append_byte(out, '}');
    }
    buffer_append_string(out, "]}]}");
    buffer_free(&indexes);
    buffer_free(&logprobs);
    free(labels);
}

/* A step's score is the probability of the last class, which is the good one. */
static void write_steps(const struct pooled_inference *self, const struct prompt *prompt, struct buffer *out)
{
    buffer_append_byte(out, '[');
    for (int32_t row = 0; row < prompt->vector_count; row++)
        json_write_float(api_next_item(out), pooled_finish(self, prompt, row)[self->dimensions - 1]);
    buffer_append_byte(out, ']');
}

static void write_numbers(const struct pooled_inference *self, const struct prompt *prompt,
                          struct buffer *out)
{
    const struct served_model *model = self->inference.request.model;
    if (is_reranker(model))
        pooled_write_floats(out, pooled_finish(self, prompt, 0), 1);
    else if (model->settings->scores_steps)
        write_steps(self, prompt, out);
    else if (model->task.kind == TASK_CLASSIFY_TOKENS)
        pooled_write_vectors(self, prompt, out);
    else if (self->dimensions == 1)
        json_write_float(out, prompt->vectors[0]);
    else
        pooled_write_floats(out, prompt->vectors, self->dimensions);
    buffer_append_string(out, "},\"logprobs\":null");
}

static void write_chat(struct inference *inference, struct buffer *out)
{
    const struct pooled_inference *self = (const struct pooled_inference *)inference;
    const struct served_model *model = inference->request.model;
    const struct prompt *prompt = inference->request.prompts.items;
    if (model->task.kind == TASK_EMBED) {
        pooled_write_embeddings(inference, out);
        return;
    }
    pooled_open_reply(self, "chatcmpl", "chat.completion", out);
    buffer_append_string(out, ",\"choices\":[{\"index\":0,\"finish_reason\":\"stop\",\"message\":{\"role\":"
                              "\"assistant\",\"content\":");
    if (model->task.kind == TASK_CLASSIFY && !is_reranker(model) && problem_of(model) != PROBLEM_REGRESSION)
        write_labels(self, prompt->vectors, problem_of(model) == PROBLEM_MULTI_LABEL, out);
    else
        write_numbers(self, prompt, out);
    buffer_append_string(out, "}]");
    pooled_close_reply(self, 1, out);
}

const struct api_route swift_pooled_chat_route = {
    .write_error = openai_write_error, .dialect = POOLED_DIALECT(ABILITY_POOL, read_chat, write_chat)};
const struct api_route swift_pooled_infer_route = {
    .write_error = openai_write_error,
    .dialect = &(const struct dialect){.size = sizeof(struct pooled_inference),
                                       .ability = ABILITY_POOL,
                                       .read = read_chat,
                                       .write = write_chat,
                                       .split = openai_split_infer_requests}};
