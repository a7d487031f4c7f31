/* OpenAI's chat and completions, with what vLLM and ms-swift add to them. openai.c reads them, and
 * openai_reply.c writes them. */
#pragma once

#include "coordinator/api/call.h"

struct openai_inference {
    struct inference inference;
    bool chat;
    char *role;              /* of a chat's reply */
    int32_t prompt_logprobs; /* as the request gave it; `echo` may ask the engine for more */
    bool include_usage;
    bool continuous_usage;
    bool return_details;
    bool return_token_ids;
    bool tokens_as_ids;        /* spell the tokens in logprobs as ids */
    struct buffer prompt_text; /* with return_prompt_text */

    struct buffer opening; /* the members that every chunk repeats */
    struct buffer scratch;
    struct sent *sent; /* [choices] how much of each has been written */
};

/* Each call continues a choice where the last one stopped: after every token in a stream, otherwise once.
 * Both forms thus come from the same code, and a stream's chunks add up to the plain reply. */
void openai_write(struct inference *inference, struct buffer *out);
void openai_write_event(struct inference *inference, struct choice *choice, struct buffer *out);
void openai_prefetch_event(const struct inference *inference, const struct choice *choice);
void openai_release(struct inference *inference);

/* For the other dialect whose struct is a `struct openai_inference`. */
bool openai_read_stream_options(struct request *request, const cJSON *value, struct error *error);
void openai_write_stop_reason(const struct choice *choice, struct buffer *out);
/* Closes the list of choices, and the reply. */
void openai_close_with_usage(const struct inference *inference, struct buffer *out);

/* For /infer/: gives each of `infer_requests` the members of `request_config`. */
cJSON *openai_split_infer_requests(cJSON *body, struct error *error);
