#include "coordinator/api/request.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/numbers.h"
#include "coordinator/api/chat_prompt.h"

/* Below this temperature sampling is greedy except for ties, and dividing by it could overflow. */
#define LOWEST_TEMPERATURE 1e-5F
#define MAX_REPEATED_BYTES (512 * MIB)
#define BYTES_PER_LOGPROB 32

void request_init(struct request *request, const struct served_model *model)
{
    *request = (struct request){
        .model = model,
        .generation = {.sampling = {.temperature = NAN,
                                    .top_p = NAN,
                                    .top_k = REQUEST_UNSET,
                                    .min_p = NAN,
                                    .repetition_penalty = NAN},
                       .min_tokens = REQUEST_UNSET,
                       .beams.length_penalty = 1,
                       .skip_special_tokens = true,
                       .continues_text = true},
        .seed = api_random() >> 11, /* a client that is told the seed may keep it in a double */
        .choices = 1,
        .max_tokens = REQUEST_UNSET,
        .max_length = INT32_MAX,
        .limit_name = "max_tokens",
        .kept_prompt_tokens = INT32_MAX,
        .thinking_tokens = -1,
        .shows_reasoning = true,
        .logprobs = SAMPLING_NO_LOGPROBS,
        .prompt_logprobs = SAMPLING_NO_LOGPROBS,
    };
}

void request_free(struct request *request)
{
    for (size_t i = 0; i < request->prompts.count; i++) {
        free(request->prompts.items[i].tokens.items);
        prompt_images_free(&request->prompts.items[i].images);
        buffer_free(&request->prompts.items[i].text);
        buffer_free(&request->prompts.items[i].history);
        free(request->prompts.items[i].scores);
        free(request->prompts.items[i].positions.items);
        free(request->prompts.items[i].vectors);
    }
    free(request->prompts.items);
    adapter_release(request->chosen.adapter);
    stop_set_free(&request->stops);
    free(request->stop_tokens.items);
    free(request->allowed_tokens.items);
    free(request->listed.items);
    free(request->prediction.items);
    free(request->biases.items);
    bad_words_free(&request->bad_words);
    output_format_free(&request->format);
}

const char *request_model_name(const struct request *request)
{
    bool is_model = !request->chosen.adapter && !request->model->base_name;
    return is_model ? request->model->names[0] : request->chosen.name;
}

static struct prompt *add_prompt(struct request *request, struct error *error)
{
    size_t each = (size_t)MAX(request->choices, request->candidates);
    int32_t most = request->model->options.limits.choices;
    if ((request->prompts.count + 1) * each > (size_t)most) {
        error_format(
            error,
            "the prompts times n make more than %d choices; send several requests, or raise --max-choices",
            most);
        return NULL;
    }
    ARRAY_PUSH(&request->prompts, (struct prompt){0});
    return &request->prompts.items[request->prompts.count - 1];
}

bool request_add_text(struct request *request, const cJSON *text, const cJSON *options, struct error *error)
{
    struct prompt *prompt = add_prompt(request, error);
    if (prompt && request->echo)
        json_unpack_text(&prompt->text, text->valuestring);
    return prompt && prompt_from_text(request->model, options, text, &prompt->tokens, error);
}

bool request_add_ids(struct request *request, const cJSON *list, struct error *error)
{
    struct prompt *prompt = add_prompt(request, error);
    if (!prompt || !prompt_from_ids(request->model, list, "prompt", &prompt->tokens, error))
        return false;
    if (request->echo)
        prompt_to_text(request->model, &prompt->tokens, &prompt->text);
    return true;
}

bool request_add_chat(struct request *request, struct conversation *conversation, struct error *error)
{
    struct prompt *prompt = add_prompt(request, error);
    request->generation.continues_text = conversation->continues;
    /* If the template has no switch for reasoning, the model is stopped as soon as it begins to reason. */
    if (conversation_thinking(conversation) == THINKING_OFF)
        request->thinking_tokens = 0;
    return prompt &&
           chat_prompt_build(conversation, &prompt->tokens, &prompt->images, &request->start, error);
}

void request_echo_last(struct request *request, const struct conversation *conversation, const char *role)
{
    const cJSON *last = conversation->messages->child->prev;
    if (request->echo && strcmp(json_get_string(last, "role"), role) == 0)
        json_unpack_text(&request->prompts.items[request->prompts.count - 1].text,
                         json_get_string(last, "content"));
}

bool request_require_one_choice(const struct request *request, struct error *error)
{
    return (request->choices == 1 && request->candidates <= 1) ||
           FAIL(error, "this route gives one reply; leave n and best_of out");
}

static void fill_in(float *value, double fallback)
{
    if (isnan(*value))
        *value = (float)fallback;
}

static void complete_sampling(struct sampling *sampling, const struct generation_config *defaults)
{
    fill_in(&sampling->temperature, MIN(defaults->temperature, REQUEST_HIGHEST_TEMPERATURE));
    fill_in(&sampling->top_p, defaults->top_p);
    fill_in(&sampling->min_p, defaults->min_p);
    fill_in(&sampling->repetition_penalty, defaults->repetition_penalty);
    sampling->top_k = MAX(sampling->top_k == REQUEST_UNSET ? defaults->top_k : sampling->top_k, 0);
    if (sampling->temperature < LOWEST_TEMPERATURE || sampling->top_p == 0)
        sampling->temperature = 0;
}

/* Beam search does not sample, so the model's sampling defaults do not apply to it. */
static bool complete_beams(struct request *request, struct error *error)
{
    struct generation_request *generation = &request->generation;
    struct sampling *sampling = &generation->sampling;
    if (request->use_beam_search && generation->beams.width <= 1)
        generation->beams.width = MAX(request->candidates, request->choices);
    if (generation->beams.width <= 1) {
        generation->beams.width = 0;
        sampling->temperature = request->use_beam_search ? 0 : sampling->temperature;
        return true;
    }
    const struct generation_rules *rules = &request->model->generation->rules;
    if (generation_rules_bar(rules) || rules->bias_count > 0)
        return FAIL(
            error,
            "beam search cannot follow this model's suppress_tokens, begin_suppress_tokens, bad_words_ids or "
            "sequence_bias; leave it out, or start the server with --generation-config vllm");
    if (request->stream)
        return FAIL(error, "beam search cannot be streamed; set stream to false");
    if (request->choices > generation->beams.width)
        return FAIL(error, "%d choices are asked of %d beams; raise num_beams", request->choices,
                    generation->beams.width);
    if (request->candidates > request->choices && request->candidates != generation->beams.width)
        return FAIL(error, "best_of and num_beams differ; leave best_of out");
    if ((sampling->temperature > 0 && sampling->temperature != 1) || sampling->top_k > 0 ||
        sampling->top_p < 1)
        return FAIL(error, "beam search draws no samples; leave temperature, top_k and top_p out");
    generation->beams.returned = request->candidates = request->choices;
    sampling->temperature = 0;
    complete_sampling(sampling, &(struct generation_config){.top_p = 1});
    return true;
}

static bool complete_choices(struct request *request, struct error *error)
{
    request->candidates = request->candidates ? request->candidates : request->choices;
    if (request->candidates < request->choices)
        return FAIL(error, "best_of is %d; it must be at least the number of choices, %d",
                    request->candidates, request->choices);
    if (request->candidates > request->choices && request->stream)
        return FAIL(error, "best_of cannot be streamed, unless it equals n");
    return true;
}

int32_t request_context(const struct request *request)
{
    return MAX(request->model->max_context - adapter_virtual_tokens(request->chosen.adapter), 0);
}

static void truncate_prompt(const struct request *request, struct prompt *prompt)
{
    int32_t kept = request->kept_prompt_tokens;
    if (kept < 0)
        kept = MAX(request_context(request) - MAX(request->max_tokens, 1), 1);
    struct token_list *tokens = &prompt->tokens;
    if (tokens->count <= (size_t)kept)
        return;
    memmove(tokens->items, tokens->items + tokens->count - kept, kept * sizeof *tokens->items);
    tokens->count = (size_t)kept;
}

/* The most tokens that may follow a prompt which fits the context. */
static int32_t token_limit(const struct request *request, size_t length)
{
    int32_t room = request_context(request) - (int32_t)length;
    if (request->max_tokens != REQUEST_UNSET)
        return MIN(room, request->max_tokens);
    int32_t usual = request->model->generation->max_new_tokens;
    if (usual > 0 && request->max_length == INT32_MAX)
        return MIN(room, MAX(usual, request->generation.min_tokens));
    return MIN(room, request->max_length - (int32_t)length);
}

static bool check_length(const struct request *request, size_t length, struct error *error)
{
    int32_t max_context = request_context(request);
    if (length == 0)
        return FAIL(error, "the prompt is empty once tokenized; it needs at least one token");
    if (length >= (size_t)max_context)
        return FAIL(error,
                    "the prompt has %zu tokens; " PROMPT_CONTEXT_IS " %d tokens, output "
                    "included; shorten it, or raise --max-model-len",
                    length, max_context);
    int32_t limit = token_limit(request, length);
    if (request->max_tokens > limit && !request->lowers_max_tokens)
        return FAIL(error,
                    "the prompt has %zu tokens and %s is %d; " PROMPT_CONTEXT_IS " %d "
                    "tokens; lower %s to %d, or leave it out",
                    length, request->limit_name, request->max_tokens, max_context, request->limit_name,
                    limit);
    if (request->max_tokens == REQUEST_UNSET && limit < 1)
        return FAIL(error, "the prompt has %zu tokens, and max_length is %d; raise it, or send %s", length,
                    request->max_length, request->limit_name);
    return true;
}

/* The model's biases add to the request's. Its stop strings are for a request that has none. */
static void follow_model_rules(struct request *request)
{
    const struct served_model *model = request->model;
    const struct generation_rules *rules = &model->generation->rules;
    for (int32_t i = 0; i < rules->bias_count; i++)
        if (rules->biases[i].token < model->vocabulary_size)
            ARRAY_PUSH(&request->biases, rules->biases[i]);
    if (request->stops.strings.count > 0 || !model->tokenizer)
        return;
    for (const char *packed = rules->stop_strings; *packed; packed += strlen(packed) + 1) {
        struct buffer text = {0};
        json_unpack_text(&text, packed);
        stop_set_add(&request->stops, text.data, text.length);
        buffer_free(&text);
    }
}

/* best_of ranks by logprobs, which the server's mode may have replaced by logits. */
static bool complete_logprobs(struct request *request, struct error *error)
{
    bool is_asked =
        request->logprobs != SAMPLING_NO_LOGPROBS || request->prompt_logprobs != SAMPLING_NO_LOGPROBS;
    int32_t mode = request->generation.sampling.logprob_mode =
        is_asked ? request->model->options.logprob_mode : 0;
    if (mode & LOGPROBS_AS_LOGITS && request->candidates > request->choices)
        return FAIL(error, "best_of cannot be combined with logprobs, since this server's --logprobs-mode "
                           "gives logits; leave one of them out");
    if (request->listed.count == 0)
        return true;
    if (request->logprobs == SAMPLING_NO_LOGPROBS)
        return FAIL(error, "logprob_token_ids needs logprobs to be set");
    if (request->max_tokens == 0)
        return FAIL(error, "logprob_token_ids is for generated tokens, and max_tokens is 0");
    request->generation.listed = request->listed.items;
    request->logprobs = (int32_t)request->listed.count;
    return true;
}

static void complete_generation(struct request *request)
{
    struct generation_request *generation = &request->generation;
    generation->sampling.logprobs =
        request->candidates > request->choices ? MAX(request->logprobs, 0) : request->logprobs;
    stop_set_start_in(&request->stops, request->format.syntax.reasoning);
    generation->stops = &request->stops;
    generation->keep_stop_token = request->stops.keep;
    generation->stop_tokens = request->stop_tokens.items;
    generation->stop_token_count = (int32_t)request->stop_tokens.count;
    generation->allowed_tokens = request->allowed_tokens.items;
    generation->allowed_token_count = (int32_t)request->allowed_tokens.count;
    generation->biases = request->biases.items;
    generation->bias_count = (int32_t)request->biases.count;
    generation->prompt_logprobs = MAX(request->prompt_logprobs, 0);
    generation->grammar = request->format.grammar;
    generation->continues_text |= request->format.grammar != NULL;
    generation->skip_special_tokens &= !request->format.needs_special_tokens;
}

static bool complete_thinking(struct request *request, struct error *error)
{
    const struct served_model *model = request->model;
    struct reasoning_cursor start = request->format.syntax.reasoning;
    if (request->thinking_tokens < 0 || (start.state != REASONING_OPTIONAL && !reasoning_is_inside(start)))
        return true;
    if (request->generation.beams.width > 0 || request->allowed_tokens.count > 0)
        return FAIL(error,
                    "thinking_token_budget and a reasoning_effort of none cannot be combined with beam "
                    "search or allowed_token_ids on this model; leave one of them out");
    request->generation.thinking = &request->thinking;
    return thinking_budget_init(&request->thinking, request->thinking_tokens, start, model->tokenizer,
                                model->vocabulary_size, error);
}

static bool complete_bad_words(struct request *request, struct error *error)
{
    if (request->bad_words.forms.count == 0)
        return true;
    request->generation.bad_words = &request->bad_words;
    return (request->generation.beams.width == 0 && request->allowed_tokens.count == 0) ||
           FAIL(error,
                "bad_words cannot be combined with beam search or allowed_token_ids; leave one of them out");
}

/* Every choice's reply repeats its prompt and the prompt's logprobs, at no cost to the shards, so a small
 * request could ask for a huge reply. */
static bool check_repetition(const struct request *request, struct error *error)
{
    size_t bytes = 0;
    for (size_t i = 0; i < request->prompts.count; i++) {
        const struct prompt *prompt = &request->prompts.items[i];
        bytes += prompt->text.length + prompt->history.length +
                 prompt->tokens.count * (size_t)(request->prompt_logprobs + 1) * BYTES_PER_LOGPROB;
    }
    return bytes * (size_t)request->candidates <= MAX_REPEATED_BYTES ||
           FAIL(error,
                "each choice's copy of its prompt and logprobs would add up to over %s; lower n, or send "
                "several requests",
                size_text(MAX_REPEATED_BYTES).text);
}

bool request_complete(struct request *request, const struct generation_config *defaults, struct error *error)
{
    if (request->max_tokens == 0 && !request->may_only_read)
        return FAIL(error, "max_tokens is 0; that is only for echo or prompt_logprobs, on OpenAI's routes");
    if ((request->stops.strings.count > 0 && !prompt_require_tokenizer(request->model, error)) ||
        !complete_beams(request, error) || !complete_choices(request, error) ||
        !complete_logprobs(request, error) || !complete_thinking(request, error) ||
        !complete_bad_words(request, error))
        return false;
    complete_sampling(&request->generation.sampling, defaults);
    follow_model_rules(request);
    complete_generation(request);
    for (size_t i = 0; i < request->prompts.count; i++) {
        struct prompt *prompt = &request->prompts.items[i];
        truncate_prompt(request, prompt);
        if (!check_length(request, prompt->tokens.count, error)) {
            if (adapter_virtual_tokens(request->chosen.adapter) > 0)
                error_prefix(error, "after the adapter's %d virtual tokens",
                             request->chosen.adapter->virtual_tokens);
            return false;
        }
        struct generation_request first = request_generation(request, prompt, 0);
        if (!generation_request_check(&first, request->model->generation, error) ||
            !prompt_images_cut(&prompt->images, &prompt->tokens, error))
            return false;
    }
    return check_repetition(request, error);
}

struct generation_request request_generation(const struct request *request, const struct prompt *prompt,
                                             int32_t candidate)
{
    struct generation_request generation = request->generation;
    generation.adapter = request->chosen.adapter;
    generation.pooling = prompt->pooling;
    generation.prompt = prompt->tokens.items;
    generation.spans = prompt_images_spans(&prompt->images);
    generation.prompt_length = (int32_t)prompt->tokens.count;
    generation.max_tokens = token_limit(request, prompt->tokens.count);
    if (generation.min_tokens == REQUEST_UNSET) {
        const struct generation_rules *rules = &request->model->generation->rules;
        int32_t usual = generation_rules_min_tokens(rules, generation.prompt_length);
        generation.min_tokens = MAX(MIN(usual, generation.max_tokens), 0);
    }
    generation.sampling.key = random_at(random_at(request->seed, 0), (uint64_t)candidate);
    /* In a stream, whichever choice comes first must bring the prompt's logprobs. */
    generation.scores_prompt =
        request->prompt_logprobs != SAMPLING_NO_LOGPROBS && (candidate == 0 || request->stream);
    return generation;
}
