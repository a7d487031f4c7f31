/* An inference is one request on its way through the engine. It collects the output of each choice,
 * independent of any wire format. */
#pragma once

#include "base/numbers.h"
#include "coordinator/api/request.h"

struct output_token {
    struct token_logprob chosen;
    bool hidden;                 /* not part of the text */
    struct range top;            /* its alternatives, as a range of the choice's `top` */
    size_t text_start, text_end; /* the text released with this token, which may lag behind the tokens */
};

/* The tokens from `first` on, up to the next span's, were made by the weights of this label. */
struct version_span {
    char *version;
    size_t first;
};

struct choice {
    struct inference *inference;
    struct prompt *prompt;
    int32_t index; /* in the reply, counting through all prompts */
    /* NULL once it has ended. In a beam search only a prompt's first choice has one. */
    struct generation *generation;

    struct buffer text;
    size_t newest_text; /* where the text of its latest event begins */
    ARRAY(struct output_token) tokens;
    ARRAY(struct token_logprob) top;
    ARRAY(struct version_span) versions; /* with `request.lists_versions` */
    double logprob_sum;
    struct reasoning_cursor reasoning; /* after the text so far */
    size_t reasoning_tokens;
    enum finish_reason finish;
    const struct stop_string *stop_string; /* the stop string that ended the choice, or NULL */
    struct course course;
};

struct inference_listener {
    /* Called after each token, and once for a choice that has none. It must not free the inference. */
    void (*on_progress)(void *context, struct choice *choice);
    /* Called when every choice has finished, or `failure` is set. */
    void (*on_end)(void *context, struct inference *inference);
    void *context;
    /* NULL, or a function that prefetches the memory that `on_progress` will use for the choice's next token.
     */
    void (*prefetch)(const void *context, const struct choice *choice);
};

/* A dialect's own struct starts with this one. */
struct inference {
    struct request request;          /* first, so that field tables reach the dialect's members */
    char id[HTTP_MAX_ID_BYTES + 24]; /* the exchange's id, with a number appended if the body was split */
    char *body_id;                   /* the request id given in the body, or NULL */
    double queued_at;
    struct api_error failure; /* its status is 0 unless the inference has failed */

    struct choice *choices; /* [prompts, candidates]; at the end, each prompt's best come first */
    size_t choice_count;
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t completion_tokens;
    int64_t reasoning_tokens; /* those of the completion's tokens that are reasoning, with its marks */
    int64_t pooled_values;
    size_t dialect_bytes; /* what the dialect's own struct will hold, beside the reply's text */

    struct http_exchange *exchange; /* the exchange whose memory budget is charged for the output, or NULL */
    size_t prepaid_bytes;           /* already charged, for output that has not come yet */

    struct inference_listener listener;
    size_t running;
};

struct inference_list {
    struct inference **items;
    size_t count;
    size_t capacity;
};

/* The memory that a completed request is sure to need, from its start until its reply has been written. With
 * `lists_prompt_ids`, each choice's reply repeats its prompt's ids. Call it once, on any thread. */
size_t inference_foresee_bytes(struct inference *inference, bool lists_prompt_ids);
/* Call after `request_complete`, on the event loop. */
void inference_start(struct inference *inference, struct engine *engine, struct inference_listener listener);
/* Cancels what still runs, and no event follows. Call it on the event loop, unless the inference never
 * started. */
void inference_free(struct inference *inference);

/* Choice `ordinal` of a prompt. Ordinals from `request.choices` on are candidates that are not returned. */
struct choice *inference_choice(const struct inference *inference, size_t prompt, int32_t ordinal);

/* Appends a JSON string: what `echo` repeats, and then the choice's text. */
void choice_write_text(const struct choice *choice, struct buffer *out);
/* The JSON of OpenAI's and vLLM's `finish_reason`, apart from tool calls. */
const char *choice_finish_json(const struct choice *choice);
/* Appends a comma and vLLM's `weight_versions`, if the request asks for them and the choice has ended. */
void choice_write_versions(const struct choice *choice, struct buffer *out);
