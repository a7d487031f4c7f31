/* Turns the shards' raw vectors into embeddings, probabilities and scores, and writes the parts that replies
 * share. */
#include <inttypes.h>
#include <math.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <time.h>

#include "coordinator/api/pooled/pooled.h"

/* The lower bound on a norm, as in torch. */
#define SMALLEST_NORM 1e-12

static double dot(const float *left, const float *right, int32_t count)
{
    double sum = 0;
    for (int32_t i = 0; i < count; i++)
        sum += (double)left[i] * right[i];
    return sum;
}

static double norm(const float *values, int32_t count)
{
    return fmax(sqrt(dot(values, values, count)), SMALLEST_NORM);
}

static void divide(float *values, int32_t count, double divisor)
{
    for (int32_t i = 0; i < count; i++)
        values[i] = (float)(values[i] / divisor);
}

static void squash_values(enum squash squash, float *values, int32_t count)
{
    double highest = -INFINITY;
    double sum = 0;
    for (int32_t i = 0; i < count; i++)
        highest = fmax(highest, values[i]);
    for (int32_t i = 0; squash != SQUASH_NONE && i < count; i++) {
        double value = values[i];
        values[i] = (float)(squash == SQUASH_SIGMOID ? 1 / (1 + exp(-value)) : exp(value - highest));
        sum += values[i];
    }
    if (squash == SQUASH_SOFTMAX)
        divide(values, count, sum);
}

const float *pooled_finish(const struct pooled_inference *self, const struct prompt *prompt, int32_t row)
{
    const struct served_model *model = self->inference.request.model;
    float *values = prompt->vectors + (size_t)row * (size_t)model->task.outputs;
    if (model->task.kind == TASK_COMPARE_TOKENS && model->settings->compared_count == 2)
        values[0] -= values[1];
    if (self->activates && model->task.kind == TASK_EMBED)
        divide(values, self->dimensions, norm(values, self->dimensions));
    else if (self->activates)
        squash_values(self->squash, values, self->dimensions);
    return values;
}

struct ranked *pooled_score_pairs(const struct pooled_inference *self)
{
    const struct request *request = &self->inference.request;
    int32_t count = self->pair_count;
    size_t queries = request->prompts.count - (size_t)count;
    struct ranked *scores = memory_new((size_t)count, sizeof *scores);
    for (int32_t i = 0; i < count; i++) {
        const struct prompt *document = &request->prompts.items[queries + (size_t)i];
        const struct prompt *query = &request->prompts.items[queries > 1 ? i : 0];
        int32_t width = self->dimensions;
        scores[i].index = i;
        scores[i].text = &document->text;
        scores[i].dropped = document->dropped + (queries ? query->dropped : 0);
        scores[i].score = queries ? (float)(dot(query->vectors, document->vectors, width) /
                                            (norm(query->vectors, width) * norm(document->vectors, width)))
                                  : *pooled_finish(self, document, 0);
    }
    return scores;
}

static int best_first(const void *left, const void *right)
{
    const struct ranked *first = left;
    const struct ranked *second = right;
    float scores[2] = {fmaxf(first->score, -INFINITY), fmaxf(second->score, -INFINITY)}; /* NaN goes last */
    return scores[0] > scores[1] ? -1 : scores[0] < scores[1] ? 1 : first->index - second->index;
}

void pooled_rank(struct ranked *items, int32_t count)
{
    qsort(items, (size_t)count, sizeof *items, best_first);
}

struct ranked *pooled_rank_values(const float *values, int32_t count)
{
    struct ranked *items = memory_new((size_t)count, sizeof *items);
    for (int32_t i = 0; i < count; i++)
        items[i] = (struct ranked){.index = i, .score = values[i]};
    pooled_rank(items, count);
    return items;
}

int32_t pooled_top(const struct pooled_inference *self, int32_t count)
{
    return self->top_count > 0 ? MIN(self->top_count, count) : count;
}

void pooled_write_label(const struct pooled_inference *self, int32_t index, struct buffer *out)
{
    const struct task_settings *settings = self->inference.request.model->settings;
    json_write_string(out, index < settings->label_count ? settings->labels[index] : "LABEL_0");
}

void pooled_write_floats(struct buffer *out, const float *values, int32_t count)
{
    buffer_append_byte(out, '[');
    for (int32_t i = 0; i < count; i++)
        json_write_float(api_next_item(out), values[i]);
    buffer_append_byte(out, ']');
}

/* All rows one after another, as little-endian float32. */
static void write_base64(const struct pooled_inference *self, const struct prompt *prompt, struct buffer *out)
{
    struct buffer bytes = {0};
    for (int32_t row = 0; row < prompt->vector_count; row++)
        buffer_append(&bytes, pooled_finish(self, prompt, row), (size_t)self->dimensions * sizeof(float));
    buffer_append_byte(out, '"');
    EVP_EncodeBlock((unsigned char *)buffer_extend(out, (bytes.length + 2) / 3 * 4),
                    (const unsigned char *)bytes.data, (int)bytes.length);
    buffer_append_byte(out, '"');
    buffer_free(&bytes);
}

void pooled_write_vectors(const struct pooled_inference *self, const struct prompt *prompt,
                          struct buffer *out)
{
    if (self->base64) {
        write_base64(self, prompt, out);
    } else if (!task_takes_positions(&self->inference.request.model->task)) {
        pooled_write_floats(out, pooled_finish(self, prompt, 0), self->dimensions);
    } else {
        buffer_append_byte(out, '[');
        for (int32_t row = 0; row < prompt->vector_count; row++)
            pooled_write_floats(api_next_item(out), pooled_finish(self, prompt, row), self->dimensions);
        buffer_append_byte(out, ']');
    }
}

void pooled_open_reply(const struct pooled_inference *self, const char *id_prefix, const char *object,
                       struct buffer *out)
{
    buffer_printf(out, "{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%lld,\"model\":", id_prefix,
                  self->inference.id, object, (long long)time(NULL));
    json_write_string(out, request_model_name(&self->inference.request));
}

void pooled_close_item(size_t dropped, struct buffer *out)
{
    if (dropped > 0)
        buffer_printf(out, ",\"truncated_tokens\":%zu", dropped);
    buffer_append_byte(out, '}');
}

static size_t count_dropped(const struct request *request)
{
    size_t dropped = 0;
    for (size_t i = 0; i < request->prompts.count; i++)
        dropped += request->prompts.items[i].dropped;
    return dropped;
}

void pooled_close_reply(const struct pooled_inference *self, int32_t completion_tokens, struct buffer *out)
{
    buffer_printf(out,
                  ",\"usage\":{\"prompt_tokens\":%" PRId64
                  ",\"completion_tokens\":%d,\"total_tokens\":%" PRId64 ",\"truncated_tokens\":%zu}}",
                  self->inference.prompt_tokens, completion_tokens,
                  self->inference.prompt_tokens + completion_tokens, count_dropped(&self->inference.request));
}

void pooled_add_headers(const struct inference *inference, struct http_exchange *exchange)
{
    http_add_header(exchange, "x-prompt-tokens", "%" PRId64, inference->prompt_tokens);
    http_add_header(exchange, "x-truncated-tokens", "%zu", count_dropped(&inference->request));
}
