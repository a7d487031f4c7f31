/* OpenAI's Responses API. responses.c reads a request, with responses_input.c for its items and
 * responses_tools.c for its tools. responses_reply.c writes the reply. */
#pragma once

#include "coordinator/api/call.h"
#include "coordinator/api/conversation.h"
#include "coordinator/api/item_stream.h"

#define RESPONSE_ID_PREFIX "resp_"
/* Stands between a namespace's name and its member's, in the name that the model sees. */
#define NAMESPACE_JOINT "__"

enum {
    /* An item's id is a prefix, these digits of its response's id, and its index in the output. */
    RESPONSE_ID_DIGITS = 32
};

struct responses_inference {
    struct inference inference;
    char digits[RESPONSE_ID_DIGITS + 1];
    size_t owner;
    int64_t created_at;
    bool stores;
    /* The tools that are no plain functions, by the name that the model sees. Each has its own `name`, and a
     * `namespace`, `is_custom` or both. */
    cJSON *renamed;
    struct buffer settings; /* the members in which a response repeats its request */
    struct buffer history;  /* if it stores: a JSON list of the input's items, without the closing bracket */

    struct item_stream stream;
    struct buffer output; /* the JSON of the items that have ended, with commas between */
    size_t output_count;
    size_t sequence_number;
};

/* Adds the request's `input` to the conversation, after the items of `previous_response_id`. */
bool responses_read_input(struct responses_inference *self, struct conversation *conversation,
                          const cJSON *body, struct error *error);

/* `tools` may be NULL. */
bool responses_read_tools(struct responses_inference *self, struct conversation *conversation,
                          const cJSON *tools, struct error *error);
/* Call after all tools have been read. */
bool responses_read_tool_choice(struct conversation *conversation, const cJSON *body, struct error *error);
/* The name that the model sees. `namespace` may be NULL. The caller frees it. */
char *responses_tool_name(const char *namespace, const char *name);

void responses_write(struct inference *inference, struct buffer *out);
void responses_write_event(struct inference *inference, struct choice *choice, struct buffer *out);
void responses_write_keep_alive(struct inference *inference, struct buffer *out);
void responses_write_failure(struct inference *inference, const struct api_error *failure,
                             struct buffer *out);
