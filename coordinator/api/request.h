/* The internal request that every dialect is translated to. A dialect reads its fields into it, adds prompts,
 * and completes it; after that it is valid, and cannot crash a shard. Runs on worker threads. */
#pragma once

#include "coordinator/api/output_format.h"
#include "coordinator/api/prompt_images.h"
#include "coordinator/text/bad_words.h"
#include "coordinator/text/tools/thinking_budget.h"

enum {
    REQUEST_UNSET = INT32_MIN, /* an integer field that was not given; a float field is then NaN */
    REQUEST_HIGHEST_TEMPERATURE = 1000000,
};

struct prompt {
    struct token_list tokens;
    struct prompt_images images;
    struct buffer text;    /* what `echo` repeats */
    struct buffer history; /* JSON that a dialect's reply repeats before `text` */
    /* [tokens - 1] prompt logprobs of all tokens but the first, once the engine has given them. An aborted
     * request may lack them. */
    struct sample *scores;

    /* The rest is for a forward-only task. */
    size_t dropped; /* the number of tokens truncated */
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
    int32_t max_length;         /* the limit on prompt plus output; used only without max_tokens */
    const char *limit_name;     /* what the dialect calls max_tokens */
    bool lowers_max_tokens;     /* reduce a max_tokens that does not fit, instead of refusing it */
    bool may_only_read;         /* max_tokens may be 0 */
    int32_t kept_prompt_tokens; /* truncate the prompt to its last so many tokens; -1 for as many as fit */

    struct reply_start start; /* the state in which a chat's prompt leaves the reply */
    int32_t thinking_tokens;  /* the most tokens of reasoning; -1 for no limit */
    bool shows_reasoning;

    int32_t logprobs; /* how many top tokens to list, or SAMPLING_NO_LOGPROBS */
    int32_t prompt_logprobs;
    bool lists_versions; /* the reply says which weights made which tokens */
    bool echo;
    bool stream;
    bool use_beam_search; /* with a beam for each choice */

    /* `generation` points to these. */
    struct stop_set stops;
    struct token_list stop_tokens;
    struct token_list allowed_tokens;
    struct token_list listed; /* logprob_token_ids */
    struct token_list prediction;
    ARRAY(struct token_bias) biases;
    struct bad_words bad_words;
    struct output_format format;
    struct thinking_budget thinking;
};

void request_init(struct request *request, const struct served_model *model);
void request_free(struct request *request);
/* The model name to put in the reply. */
const char *request_model_name(const struct request *request);

/* `text` is a JSON string, and `options` may hold `add_special_tokens`. */
bool request_add_text(struct request *request, const cJSON *text, const cJSON *options, struct error *error);
bool request_add_ids(struct request *request, const cJSON *list, struct error *error);
/* See chat_prompt_build. */
bool request_add_chat(struct request *request, struct conversation *conversation, struct error *error);
/* Makes `echo` repeat the conversation's last message, if that has this role. Call after `request_add_chat`.
 */
void request_echo_last(struct request *request, const struct conversation *conversation, const char *role);

/* For dialects whose replies have no list of choices. */
bool request_require_one_choice(const struct request *request, struct error *error);
/* The part of the context that is left for the prompt and the output. */
int32_t request_context(const struct request *request);

/* Fills what is still unset from `defaults`, and validates the request. The request must not move in memory
 * after this. */
bool request_complete(struct request *request, const struct generation_config *defaults, struct error *error);

/* The engine request for one candidate or, in a beam search, for all of a prompt's candidates. */
struct generation_request request_generation(const struct request *request, const struct prompt *prompt,
                                             int32_t candidate);
