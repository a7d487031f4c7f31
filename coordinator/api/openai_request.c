#include "coordinator/api/openai_request.h"

#include <float.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/numbers.h"
#include "coordinator/api/prompt.h"

#define MAX_CHOICES 2048
#define MAX_STOP_STRINGS 256
#define MAX_STOP_BYTES 4096
/* Below this a draw is the greedy one in all but ties, and dividing by it could overflow. */
#define LOWEST_TEMPERATURE 1e-5
#define HIGHEST_TEMPERATURE 1e6

/* Fields that would change the result and are not implemented. Each is accepted with the value that changes
 * nothing: null, the one named here, or else false or anything empty. */
static const struct {
    const char *name;
    const char *neutral;
} unsupported[] = {
    {"frequency_penalty", "0"},
    {"presence_penalty", "0"},
    {"repetition_penalty", "1"},
    {"length_penalty", "1"},
    {"min_p", "0"},
    {"typical_p", "1"},
    {"min_tokens", "0"},
    {"num_beams", "1"},
    {"priority", "0"},
    {"logit_bias", NULL},
    {"echo", NULL},
    {"suffix", NULL},
    {"stop_token_ids", NULL},
    {"bad_words", NULL},
    {"allowed_token_ids", NULL},
    {"use_beam_search", NULL},
    {"prompt_logprobs", NULL},
    {"prompt_embeds", NULL},
    {"truncate_prompt_tokens", NULL},
    {"include_stop_str_in_output", NULL},
    {"continue_final_message", NULL},
    {"chat_template", NULL},
    {"functions", NULL},
    {"guided_json", NULL},
    {"guided_regex", NULL},
    {"guided_choice", NULL},
    {"guided_grammar", NULL},
    {"structured_outputs", NULL},
    {"images", NULL},
    {"audio", NULL},
};

static bool is_empty(const cJSON *value)
{
    return !value || cJSON_IsFalse(value) ||
           ((cJSON_IsArray(value) || cJSON_IsObject(value)) && !value->child) ||
           (cJSON_IsString(value) && !*value->valuestring);
}

static bool is_word(const cJSON *object, const char *key, const char *word)
{
    const char *text = json_get_string(object, key);
    return text && strcmp(text, word) == 0;
}

static bool refuse_unsupported(const cJSON *body, struct error *error)
{
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        const cJSON *value = json_get(body, unsupported[i].name);
        const char *neutral = unsupported[i].neutral;
        if (value && neutral && cJSON_GetNumberValue(value) != strtod(neutral, NULL))
            return FAIL(error, "%s is not supported; leave it out, or send %s", unsupported[i].name, neutral);
        if (!neutral && !is_empty(value))
            return FAIL(error, "%s is not supported; leave it out", unsupported[i].name);
    }
    const cJSON *format = json_get(body, "response_format");
    if (!is_empty(format) && !is_word(format, "type", "text"))
        return FAIL(error, "response_format is not supported, except for type text");
    bool may_call = !is_empty(json_get(body, "tools")) ||
                    (json_get(body, "tool_choice") && !is_word(body, "tool_choice", "auto"));
    if (may_call && !is_word(body, "tool_choice", "none"))
        return FAIL(
            error,
            "tool calls are not supported; leave tools and tool_choice out, or set tool_choice to none");
    return true;
}

static bool read_logprobs(struct openai_request *request, const cJSON *body, struct error *error)
{
    int32_t *count = &request->sampling.logprobs;
    *count = SAMPLING_NO_LOGPROBS;
    if (!request->chat)
        return cJSON_IsFalse(json_get(body, "logprobs")) ||
               json_read_int32(body, "logprobs", 0, SAMPLING_MAX_LOGPROBS, count, error);
    bool wanted = false;
    int32_t top = 0;
    if (!json_read_bool(body, "logprobs", &wanted, error) ||
        !json_read_int32(body, "top_logprobs", 0, SAMPLING_MAX_LOGPROBS, &top, error))
        return false;
    if (wanted)
        *count = top;
    return wanted || top == 0 || FAIL(error, "top_logprobs needs logprobs to be true");
}

static bool read_sampling(struct openai_request *request, const struct generation_config *defaults,
                          const cJSON *body, struct error *error)
{
    double temperature = MIN(defaults->temperature, HIGHEST_TEMPERATURE);
    double top_p = defaults->top_p;
    int32_t top_k = defaults->top_k;
    int64_t seed = (int64_t)api_random();
    if (!json_read_number(body, "temperature", 0, HIGHEST_TEMPERATURE, &temperature, error) ||
        !json_read_number(body, "top_p", 0, 1, &top_p, error) ||
        !json_read_int32(body, "top_k", -1, INT32_MAX, &top_k, error) ||
        !json_read_int64(body, "seed", INT64_MIN, INT64_MAX, &seed, error))
        return false;
    request->sampling = (struct sampling){
        .key = (uint64_t)seed,
        .temperature = temperature < LOWEST_TEMPERATURE || top_p == 0 ? 0 : (float)temperature,
        .top_p = (float)top_p,
        .top_k = MAX(top_k, 0),
    };
    return read_logprobs(request, body, error);
}

static bool read_stops(struct openai_request *request, const cJSON *body, struct error *error)
{
    const cJSON *value = json_get(body, "stop");
    bool list = cJSON_IsArray(value);
    struct buffer text = {0};
    bool ok = true;
    for (const cJSON *item = list ? value->child : value; ok && item; item = list ? item->next : NULL) {
        ok = cJSON_IsString(item) || FAIL(error, "stop must be a string or a list of strings");
        buffer_truncate(&text, 0);
        if (ok)
            json_unpack_text(&text, item->valuestring);
        if (text.length > MAX_STOP_BYTES || request->stops.strings.count == MAX_STOP_STRINGS)
            ok = FAIL(error, "stop takes at most %d strings of at most %d bytes", MAX_STOP_STRINGS,
                      MAX_STOP_BYTES);
        if (ok && text.length > 0)
            stop_set_add(&request->stops, text.data, text.length);
    }
    buffer_free(&text);
    return ok;
}

static uint64_t salt_key;

static void choose_salt_key(void)
{
    salt_key = api_random();
}

/* The hash has a secret key, so that nobody can make a salt that shares another's pages. */
static bool read_cache_salt(struct openai_request *request, const cJSON *body, struct error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *salt = "";
    if (!json_read_string(body, "cache_salt", &salt, error))
        return false;
    pthread_once(&once, choose_salt_key);
    for (; *salt; salt++)
        request->cache_salt = random_at(request->cache_salt ^ salt_key, (unsigned char)*salt);
    return true;
}

static bool read_output_options(struct openai_request *request, const cJSON *body, struct error *error)
{
    const cJSON *stream_options = json_get(body, "stream_options");
    if (stream_options && !cJSON_IsObject(stream_options))
        return FAIL(error, "stream_options must be an object");
    int32_t best_of = 0;
    return json_read_int32(body, "max_tokens", 1, INT32_MAX, &request->max_tokens, error) &&
           json_read_int32(body, "max_completion_tokens", 1, INT32_MAX, &request->max_tokens, error) &&
           json_read_int32(body, "n", 1, MAX_CHOICES, &request->choices_per_prompt, error) &&
           json_read_int32(body, "best_of", 1, MAX_CHOICES, &best_of, error) &&
           (best_of == 0 || best_of == request->choices_per_prompt ||
            FAIL(error, "best_of is not supported, except equal to n")) &&
           json_read_bool(body, "ignore_eos", &request->ignore_end_tokens, error) &&
           json_read_bool(body, "skip_special_tokens", &request->skip_special_tokens, error) &&
           json_read_bool(body, "stream", &request->stream, error) &&
           json_read_bool(stream_options, "include_usage", &request->include_usage, error) &&
           json_read_bool(body, "return_token_ids", &request->return_token_ids, error) &&
           json_read_bool(body, "return_tokens_as_token_ids", &request->tokens_as_ids, error);
}

static struct token_list *add_prompt(struct openai_request *request)
{
    ARRAY_PUSH(&request->prompts, (struct token_list){0});
    return &request->prompts.items[request->prompts.count - 1];
}

/* A string, a list of ids, or a list of either. */
static bool read_prompts(struct openai_request *request, const struct served_model *model, const cJSON *body,
                         struct error *error)
{
    const cJSON *value = json_get(body, "prompt");
    if (!value || !(cJSON_IsString(value) || cJSON_IsArray(value)))
        return FAIL(error, "prompt must be a string, a list of token ids, or a list of either");
    bool several = cJSON_IsString(value->child) || cJSON_IsArray(value->child);
    for (const cJSON *item = several ? value->child : value; item; item = several ? item->next : NULL) {
        if ((request->prompts.count + 1) * request->choices_per_prompt > MAX_CHOICES)
            return FAIL(error, "the prompts times n make more than %d choices; send several requests",
                        MAX_CHOICES);
        if (is_empty(item))
            return FAIL(error, "prompt is empty; it needs at least one token");
        if (!(cJSON_IsString(item) ? prompt_from_text(model, body, item, add_prompt(request), error)
                                   : prompt_from_ids(model, item, "prompt", add_prompt(request), error)))
            return false;
    }
    return true;
}

static bool check_length(const struct openai_request *request, size_t length, int32_t max_context,
                         struct error *error)
{
    if (length == 0)
        return FAIL(error, "the prompt is empty once tokenized; it needs at least one token");
    if (length >= (size_t)max_context)
        return FAIL(error,
                    "the prompt has %zu tokens; this model's maximum context length is %d tokens, output "
                    "included; shorten it, or raise --max-model-len",
                    length, max_context);
    if (length + request->max_tokens > (size_t)max_context)
        return FAIL(error,
                    "the prompt has %zu tokens and max_tokens is %d; this model's maximum context length is "
                    "%d tokens; lower max_tokens to %zu, or leave it out",
                    length, request->max_tokens, max_context, max_context - length);
    return true;
}

bool openai_request_parse(struct openai_request *request, const struct served_model *model, bool chat,
                          cJSON *body, struct error *error)
{
    *request = (struct openai_request){.chat = chat, .choices_per_prompt = 1, .skip_special_tokens = true};
    bool ok = refuse_unsupported(body, error) && read_sampling(request, model->generation, body, error) &&
              read_stops(request, body, error) && read_cache_salt(request, body, error) &&
              read_output_options(request, body, error) &&
              (request->stops.strings.count == 0 || prompt_require_tokenizer(model, error)) &&
              (chat ? prompt_from_messages(model, body, add_prompt(request), error)
                    : read_prompts(request, model, body, error));
    for (size_t i = 0; ok && i < request->prompts.count; i++)
        ok = check_length(request, request->prompts.items[i].count, model->max_context, error);
    request->tokens_as_ids |= !model->tokenizer;
    return ok;
}

void openai_request_free(struct openai_request *request)
{
    for (size_t i = 0; i < request->prompts.count; i++)
        free(request->prompts.items[i].items);
    free(request->prompts.items);
    stop_set_free(&request->stops);
}
