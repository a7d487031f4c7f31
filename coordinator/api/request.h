/* The one request that every dialect is translated to. A dialect reads its fields into it, adds prompts, and
 * completes it; after that it cannot hurt a shard. Worker threads. */
#pragma once

#include "coordinator/api/output_format.h"
#include "coordinator/api/prompt_images.h"
#include "coordinator/text/tools/thinking_budget.h"

enum {
    REQUEST_UNSET = INT32_MIN, /* and NaN in a float */
    REQUEST_HIGHEST_TEMPERATURE = 1000000,
};

struct prompt {
    struct token_list tokens;
    struct prompt_images images;
    struct buffer text;    /* what `echo` repeats */
    struct buffer history; /* JSON that a dialect repeats before that */
    struct sample *scores; /* [tokens - 1] for all tokens but the first, once the engine has given them */

    /* Of a forward-only task. */
    size_t dropped; /* tokens that were cut off */
    struct pooling_request pooling;
    struct token_list positions; /* `pooling` points to these */
    float *vectors;              /* [vector_count, the task's outputs], once the engine has given them */
    int32_t vector_count;
};

struct request {
    const struct served_model *model;
    struct model_choice chosen;
    ARRAY(struct prompt) prompts;
    struct generation_request generation; /* what all choices share */
    uint64_t seed;
    int32_t choices;    /* returned for each prompt */
    int32_t candidates; /* generated for each prompt; those with the best mean logprob are returned */

    int32_t max_tokens;
    int32_t max_length;         /* with the prompt; counts only without max_tokens */
    const char *limit_name;     /* what the dialect calls max_tokens */
    bool lowers_max_tokens;     /* to what fits, where others refuse */
    bool may_only_read;         /* max_tokens may be 0 */
    int32_t kept_prompt_tokens; /* the last ones; -1 for as many as fit */

    struct reply_start start; /* of a chat */
    int32_t thinking_tokens;  /* the most that the reasoning may have; -1 for no limit */

    int32_t logprobs; /* how many top tokens to list, or SAMPLING_NO_LOGPROBS */
    int32_t prompt_logprobs;
    bool echo;
    bool stream;
    bool use_beam_search; /* with a beam for each choice */

    /* `generation` points to these. */
    struct stop_set stops;
    struct token_list stop_tokens;
    struct token_list allowed_tokens;
    ARRAY(struct token_bias) biases;
    struct output_format format;
    struct thinking_budget thinking;
};

void request_init(struct request *request, const struct served_model *model);
void request_free(struct request *request);
/* What the reply calls the model. */
const char *request_model_name(const struct request *request);

/* `text` is a JSON string, and `options` may hold `add_special_tokens`. */
bool request_add_text(struct request *request, const cJSON *text, const cJSON *options, struct error *error);
bool request_add_ids(struct request *request, const cJSON *list, struct error *error);
/* See prompt_from_messages. `echo` repeats the last message if it has `reply_role`. */
bool request_add_chat(struct request *request, cJSON *body, const char *reply_role, struct error *error);

/* Takes what is still unset from `defaults`, and checks the whole. The request must not move after this. */
bool request_complete(struct request *request, const struct generation_config *defaults, struct error *error);

/* What to ask of the engine for one candidate; with beams, for all of a prompt's. */
struct generation_request request_generation(const struct request *request, const struct prompt *prompt,
                                             int32_t candidate);
