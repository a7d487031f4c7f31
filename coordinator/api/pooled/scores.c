/* vLLM's /score, and /rerank as vLLM, Cohere and Jina have it: one score for each pair. */
#include <stdlib.h>

#include "coordinator/api/pooled/pooled.h"
#include "coordinator/api/routes.h"

static bool read_score(struct inference *inference, const struct api_input *input, struct error *error)
{
    static const char *const spellings[][2] = {
        {"text_1", "text_2"}, {"queries", "documents"}, {"queries", "items"}, {"data_1", "data_2"}};
    struct pooled_inference *self = (struct pooled_inference *)inference;
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        const cJSON *queries = json_get(input->body, spellings[i][0]);
        const cJSON *documents = json_get(input->body, spellings[i][1]);
        if (queries && documents)
            return pooled_read_fields(self, NULL, input->body, error) &&
                   pooled_add_pairs(self, queries, documents, error) && pooled_complete(self, error);
    }
    return FAIL(error,
                "send text_1 and text_2, or queries and documents: each a string or a list of strings");
}

static void write_scores(struct inference *inference, struct buffer *out)
{
    const struct pooled_inference *self = (const struct pooled_inference *)inference;
    struct ranked *scores = pooled_score_pairs(self);
    pooled_open_reply(self, "score", "list", out);
    buffer_append_string(out, ",\"data\":[");
    for (int32_t i = 0; i < self->pair_count; i++) {
        buffer_printf(api_next_item(out), "{\"index\":%d,\"object\":\"score\",\"score\":", i);
        json_write_float(out, scores[i].score);
        pooled_close_item(scores[i].dropped, out);
    }
    buffer_append_byte(out, ']');
    pooled_close_reply(self, 0, out);
    free(scores);
}

static const struct field rerank_fields[] = {
    INTEGER("top_n", POOLED(top_count), 0, INT32_MAX),
    SWITCH("return_documents", IN_REQUEST(echo)),
    REFUSED("rank_fields", "[\"text\"]"),
    REFUSED("max_chunks_per_doc", "1"),
    {0},
};

/* A document may also be an object with its text in `text`. */
static void unwrap_documents(cJSON *documents)
{
    for (cJSON *item = documents->child, *next; item; item = next) {
        next = item->next;
        if (json_get_string(item, "text"))
            CHECK(cJSON_ReplaceItemViaPointer(documents, item,
                                              cJSON_CreateString(json_get_string(item, "text"))));
    }
}

static bool read_rerank(struct inference *inference, const struct api_input *input, struct error *error)
{
    struct pooled_inference *self = (struct pooled_inference *)inference;
    const cJSON *query = json_get(input->body, "query");
    cJSON *documents = json_get(input->body, "documents");
    if (!cJSON_IsString(query) || !cJSON_IsArray(documents))
        return FAIL(error, "send a string in query, and a list of strings in documents");
    unwrap_documents(documents);
    inference->request.echo = true;
    return pooled_read_fields(self, rerank_fields, input->body, error) &&
           pooled_add_pairs(self, query, documents, error) && pooled_complete(self, error);
}

static void write_ranking(struct inference *inference, struct buffer *out)
{
    const struct pooled_inference *self = (const struct pooled_inference *)inference;
    struct ranked *scores = pooled_score_pairs(self);
    pooled_rank(scores, self->pair_count);
    pooled_open_reply(self, "rerank", "list", out);
    buffer_append_string(out, ",\"results\":[");
    for (const struct ranked *item = scores; item < scores + pooled_top(self, self->pair_count); item++) {
        buffer_printf(api_next_item(out), "{\"index\":%d,\"relevance_score\":", item->index);
        json_write_float(out, item->score);
        if (inference->request.echo) {
            buffer_append_string(out, ",\"document\":{\"text\":");
            json_write_bytes(out, item->text->data, item->text->length);
            buffer_append_byte(out, '}');
        }
        pooled_close_item(item->dropped, out);
    }
    buffer_append_byte(out, ']');
    pooled_close_reply(self, 0, out);
    free(scores);
}

const struct api_route score_route = {.write_error = openai_write_error,
                                      .dialect = POOLED_DIALECT(ABILITY_SCORE, read_score, write_scores)};
const struct api_route rerank_route = {.write_error = openai_write_error,
                                       .dialect = POOLED_DIALECT(ABILITY_SCORE, read_rerank, write_ranking)};
