/* One request on its way through the engine. It gathers what each choice says, in no dialect's form. */
#pragma once

#include "base/numbers.h"
#include "coordinator/api/request.h"

struct output_token {
    struct token_logprob chosen;
    bool hidden;                 /* not part of the text */
    struct range top;            /* in the choice's `top` */
    size_t text_start, text_end; /* the text that came with it, which may lag behind the tokens */
};

struct choice {
    struct inference *inference;
    struct prompt *prompt;
    int32_t index;                 /* among all that are returned, prompt by prompt */
    struct generation *generation; /* NULL once it has ended. A prompt's first choice has that of its beams */

    struct buffer text;
    ARRAY(struct output_token) tokens;
    ARRAY(struct token_logprob) top;
    double logprob_sum;
    enum finish_reason finish;
    const struct stop_string *stop_string; /* the one that ended it, or NULL */
    struct course course;
};

struct inference_listener {
    /* After each token, and once for a choice that has none. It must not free the task. */
    void (*on_progress)(void *context, struct choice *choice);
    /* Every choice has finished, or `failure` is set. */
    void (*on_end)(void *context, struct inference *inference);
    void *context;
};

/* A dialect's own struct starts with this one. */
struct inference {
    struct request request;          /* first, so that field tables reach the dialect's members */
    char id[HTTP_MAX_ID_BYTES + 24]; /* the exchange's, with a number for a task of a list */
    char *body_id;                   /* what the body calls the request, or NULL */
    double queued_at;
    struct api_error failure; /* its status is 0 while all is well */

    struct choice *choices; /* [prompts, candidates], at the end with each prompt's best first */
    size_t choice_count;
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t completion_tokens;
    int64_t pooled_values;

    struct http_exchange *exchange; /* NULL, or the one whose budget pays for what it gathers */
    size_t prepaid_bytes;           /* for output that has not come yet */

    struct inference_listener listener;
    size_t running;
};

struct inference_list {
    struct inference **items;
    size_t count;
    size_t capacity;
};

/* The memory that a complete request is sure to need, from its start until its reply has been written. With
 * `lists_prompt_ids`, each choice's reply repeats its prompt's ids. Call it once, on any thread. */
size_t inference_foresee_bytes(struct inference *inference, bool lists_prompt_ids);
/* The request is complete. Loop thread, as is the next. */
void inference_start(struct inference *inference, struct engine *engine, struct inference_listener listener);
/* Cancels what still runs. No event follows. A task that never started may be freed on any thread. */
void inference_free(struct inference *inference);

/* Choice `ordinal` of a prompt. Those from `request.choices` on are the candidates that lost. */
struct choice *inference_choice(const struct inference *inference, size_t prompt, int32_t ordinal);

/* Appends a JSON string: what `echo` repeats, and then the choice's text. */
void choice_write_text(const struct choice *choice, struct buffer *out);
