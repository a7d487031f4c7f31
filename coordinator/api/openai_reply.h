/* Writes OpenAI's replies. A choice gathers tokens and writes them out when asked: after every token for a
 * stream, or once at the end. So both forms come from the same code, and a stream joins up to the plain
 * reply. */
#pragma once

#include "coordinator/api/openai_request.h"

struct openai_reply {
    const struct served_model *model;
    const struct openai_request *request;
    struct buffer opening; /* the members that every chunk repeats */
    struct buffer scratch;
};

/* All zeros, but for the index, is a choice with no tokens. */
struct openai_choice {
    int32_t index;
    enum finish_reason finish;
    bool was_written;
    size_t characters; /* of text so far */

    /* Since it was last written. All but `text` are the insides of JSON lists. */
    struct buffer text;
    struct buffer token_ids;
    struct buffer entries; /* of `content` in chat, of `top_logprobs` in completions */
    struct buffer tokens;  /* these three in completions only */
    struct buffer token_logprobs;
    struct buffer text_offsets;
};

struct openai_usage {
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t completion_tokens;
};

void openai_reply_init(struct openai_reply *reply, const struct served_model *model,
                       const struct openai_request *request);
void openai_reply_free(struct openai_reply *reply);

void openai_choice_add(struct openai_reply *reply, struct openai_choice *choice,
                       const struct generation_event *event);
void openai_choice_free(struct openai_choice *choice);

/* Appends a whole reply or one chunk, and empties the choices. `usage` may be NULL. */
void openai_reply_write(struct openai_reply *reply, struct openai_choice *choices, size_t count,
                        const struct openai_usage *usage, struct buffer *out);
