#include "coordinator/api/fields.h"

#include <errno.h>
#include <math.h>
#include <openssl/hmac.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/api/inference.h"
#include "coordinator/api/prompt.h"

#define MAX_BIAS 100
#define MAX_LENGTH_PENALTY 32

bool field_is_empty(const cJSON *value)
{
    return !value || cJSON_IsNull(value) || cJSON_IsFalse(value) ||
           ((cJSON_IsArray(value) || cJSON_IsObject(value)) && !value->child) ||
           (cJSON_IsString(value) && !*value->valuestring);
}

bool field_is_word(const cJSON *value, const char *word)
{
    return value && cJSON_IsString(value) && strcmp(value->valuestring, word) == 0;
}

bool field_check_object(const cJSON *object, const char *name, struct error *error)
{
    return !json_get(object, name) || cJSON_IsObject(json_get(object, name)) ||
           FAIL(error, "%s must be an object", name);
}

bool field_read_thinking_budget(struct request *request, const cJSON *value, struct error *error)
{
    int64_t tokens;
    if (!json_to_integer(value, &tokens) || tokens < -1)
        return FAIL(error, "thinking_token_budget must be a whole number, 0 or more, or -1 for no limit");
    request->thinking_tokens = (int32_t)MIN(tokens, INT32_MAX);
    return tokens < 0 || reply_format_reasons(&request->model->format) ||
           FAIL(error,
                "thinking_token_budget needs a model that reasons; leave it out, or start the server with "
                "--reasoning-parser");
}

static bool read_bad_words(struct request *request, const cJSON *value, struct error *error)
{
    const struct served_model *model = request->model;
    bool ok = cJSON_IsArray(value) || FAIL(error, "bad_words must be a list of strings");
    for (const cJSON *item = value->child; ok && item; item = item->next) {
        struct buffer word = {0};
        if (cJSON_IsString(item))
            json_unpack_text(&word, item->valuestring);
        ok = (cJSON_IsString(item) || FAIL(error, "bad_words must be a list of strings")) &&
             prompt_require_tokenizer(model, error) &&
             bad_words_add(&request->bad_words, model->tokenizer, model->vocabulary_size, buffer_text(&word),
                           word.length, error);
        buffer_free(&word);
    }
    return ok;
}

/* OpenAI's seeds are signed, and those of TGI and KServe are not. */
bool field_read_seed(struct request *request, const cJSON *value, struct error *error)
{
    int64_t seed;
    if (json_to_integer(value, &seed)) {
        request->seed = (uint64_t)seed;
        return true;
    }
    bool positive = json_is_integer(value) && value->valuestring && value->valuedouble > 0;
    errno = 0;
    request->seed = positive ? strtoull(value->valuestring, NULL, 10) : 0;
    return (positive && errno == 0) || FAIL(error, "%s must be an integer that fits 64 bits", value->string);
}

bool field_read_stops(struct request *request, const cJSON *value, struct error *error)
{
    const struct api_limits *limits = &request->model->options.limits;
    bool list = cJSON_IsArray(value);
    struct buffer text = {0};
    bool ok = true;
    for (const cJSON *item = list ? value->child : value; ok && item; item = list ? item->next : NULL) {
        ok = cJSON_IsString(item) || FAIL(error, "%s must be a string or a list of strings", value->string);
        buffer_truncate(&text, 0);
        if (ok)
            json_unpack_text(&text, item->valuestring);
        if (text.length > (size_t)limits->stop_bytes)
            ok = FAIL(error,
                      "%s has a string of %zu bytes; the limit is %d; shorten it, or raise --max-stop-bytes",
                      value->string, text.length, limits->stop_bytes);
        else if (text.length > 0 && request->stops.strings.count == (size_t)limits->stop_strings)
            ok = FAIL(error, "%s has more than %d strings; send fewer, or raise --max-stop-strings",
                      value->string, limits->stop_strings);
        if (ok && text.length > 0)
            stop_set_add(&request->stops, text.data, text.length);
    }
    buffer_free(&text);
    return ok;
}

bool field_read_stop_tokens(struct request *request, const cJSON *value, struct error *error)
{
    cJSON single = {.type = cJSON_Array,
                    .child = &(cJSON){.type = value->type, .valuedouble = value->valuedouble}};
    return prompt_from_ids(request->model, cJSON_IsNumber(value) ? &single : value, value->string,
                           &request->stop_tokens, error);
}

static bool read_allowed_tokens(struct request *request, const cJSON *value, struct error *error)
{
    return prompt_from_ids(request->model, value, value->string, &request->allowed_tokens, error) &&
           ((request->allowed_tokens.count > 0 &&
             request->allowed_tokens.count <= (size_t)request->model->vocabulary_size) ||
            FAIL(error, "%s takes from 1 to %d ids", value->string, request->model->vocabulary_size));
}

bool field_read_logprobs(const struct request *request, const cJSON *object, const char *name, int32_t *count,
                         struct error *error)
{
    int32_t most = api_most_logprobs(&request->model->options.limits);
    if (json_read_int32(object, name, 0, most, count, error))
        return true;
    double asked = cJSON_GetNumberValue(json_get(object, name));
    if (asked > most && asked <= SAMPLING_MAX_LOGPROBS)
        error_format(error, "%s; raise --max-logprobs for more", error->message);
    return false;
}

/* An id that is given twice is listed once, since a completion's reply has them as keys. */
bool field_read_listed(struct request *request, const cJSON *value, struct error *error)
{
    struct token_list *listed = &request->listed;
    if (!prompt_from_ids(request->model, value, value->string, listed, error))
        return false;
    if (listed->count > SAMPLING_MAX_LISTED)
        return FAIL(error, "%s has %zu ids; the limit is %d", value->string, listed->count,
                    SAMPLING_MAX_LISTED);
    struct token_list distinct = {.items = listed->items};
    for (size_t i = 0; i < listed->count; i++)
        if (!token_list_has(&distinct, listed->items[i]))
            distinct.items[distinct.count++] = listed->items[i];
    listed->count = distinct.count;
    return true;
}

static bool read_length_penalty(struct request *request, const cJSON *value, struct error *error)
{
    request->generation.beams.length_penalty = cJSON_GetNumberValue(value);
    return fabs(request->generation.beams.length_penalty) <= MAX_LENGTH_PENALTY ||
           FAIL(error, "length_penalty must be a number from -%d to %d", MAX_LENGTH_PENALTY,
                MAX_LENGTH_PENALTY);
}

static bool read_biases(struct request *request, const cJSON *value, struct error *error)
{
    if (!cJSON_IsObject(value))
        return FAIL(error, "logit_bias must be an object from token ids to numbers");
    for (const cJSON *item = value->child; item; item = item->next) {
        char *end;
        long token = strtol(item->string, &end, 10);
        if (*end || end == item->string || token < 0 || token >= request->model->vocabulary_size)
            return FAIL(error, "logit_bias has the key %.40s; the vocabulary has token ids from 0 to %d",
                        item->string, request->model->vocabulary_size - 1);
        if (!cJSON_IsNumber(item) || !(item->valuedouble >= -MAX_BIAS && item->valuedouble <= MAX_BIAS))
            return FAIL(error, "logit_bias of token %ld must be a number from -%d to %d", token, MAX_BIAS,
                        MAX_BIAS);
        ARRAY_PUSH(&request->biases, (struct token_bias){(int32_t)token, (float)item->valuedouble});
    }
    return true;
}

/* The reply's id ends in this value. Replies print ids unescaped, so its characters are restricted. */
bool field_read_request_id(struct request *request, const cJSON *value, struct error *error)
{
    struct inference *inference = (struct inference *)request;
    const char *id = cJSON_GetStringValue(value);
    size_t length = 0;
    while (id && id[length] >= ' ' && id[length] <= '~' && id[length] != '"' && id[length] != '\\')
        length++;
    if (!id || id[length] || length > HTTP_MAX_ID_BYTES)
        return FAIL(error,
                    "request_id must be a string of up to %d ASCII characters, without quotes or backslashes",
                    HTTP_MAX_ID_BYTES);
    if (length > 0 && !inference->body_id) {
        memcpy(inference->id, id, length + 1);
        inference->body_id = memory_duplicate_string(id);
    }
    return true;
}

static uint64_t salt_key;

static void choose_salt_key(void)
{
    salt_key = api_random();
}

/* The hash has a secret key, so that nobody can craft a salt that shares another's cached pages. */
bool field_read_cache_salt(struct request *request, const cJSON *value, struct error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!cJSON_IsString(value))
        return FAIL(error, "cache_salt must be a string");
    pthread_once(&once, choose_salt_key);
    uint64_t *salt = &request->generation.cache_salt;
    for (const char *byte = value->valuestring; *byte; byte++)
        *salt = random_at(*salt ^ salt_key, (unsigned char)*byte);
    /* Not a plain SHA-256, so that no salt has the key of a prefix. */
    if (*value->valuestring)
        HMAC(EVP_sha256(), "salt", 4, (const uint8_t *)value->valuestring, strlen(value->valuestring),
             request->generation.salt_digest.bytes, NULL);
    return true;
}

#define GENERATION(member) IN_REQUEST(generation.member)

static const struct field shared_fields[] = {
    INTEGER("max_tokens", IN_REQUEST(max_tokens), 0, INT32_MAX),
    INTEGER("n", IN_REQUEST(choices), 1, API_HIGHEST_CHOICES),
    INTEGER("best_of", IN_REQUEST(candidates), 1, API_HIGHEST_CHOICES),
    INTEGER("truncate_prompt_tokens", IN_REQUEST(kept_prompt_tokens), -1, INT32_MAX),
    NUMBER("temperature", GENERATION(sampling.temperature), 0, REQUEST_HIGHEST_TEMPERATURE),
    NUMBER("top_p", GENERATION(sampling.top_p), 0, 1),
    INTEGER("top_k", GENERATION(sampling.top_k), -1, INT32_MAX),
    CUSTOM("seed", field_read_seed),
    CUSTOM("stop", field_read_stops),
    SWITCH("include_stop_str_in_output", IN_REQUEST(stops.keep)),
    SWITCH("ignore_eos", GENERATION(ignore_end_tokens)),
    SWITCH("skip_special_tokens", GENERATION(skip_special_tokens)),
    CUSTOM("cache_salt", field_read_cache_salt),
    NUMBER("min_p", GENERATION(sampling.min_p), 0, 1),
    NUMBER("repetition_penalty", GENERATION(sampling.repetition_penalty), 0.001, 1000),
    NUMBER("presence_penalty", GENERATION(sampling.presence_penalty), -2, 2),
    NUMBER("frequency_penalty", GENERATION(sampling.frequency_penalty), -2, 2),
    CUSTOM("logit_bias", read_biases),
    CUSTOM("allowed_token_ids", read_allowed_tokens),
    CUSTOM("stop_token_ids", field_read_stop_tokens),
    INTEGER("min_tokens", GENERATION(min_tokens), 0, INT32_MAX),
    INTEGER("priority", GENERATION(priority), INT32_MIN, INT32_MAX),
    SWITCH("use_beam_search", IN_REQUEST(use_beam_search)),
    INTEGER("num_beams", GENERATION(beams.width), 1, API_HIGHEST_CHOICES),
    CUSTOM("length_penalty", read_length_penalty),
    SWITCH("early_stopping", GENERATION(beams.early_stopping)),
    REFUSED("typical_p", "1"),
    REFUSED("no_repeat_ngram_size", "0"),
    CUSTOM("bad_words", read_bad_words),
    REFUSED("truncation_side", "\"left\""),
    {0},
};

static bool check_neutral(const struct field *field, const cJSON *value, struct error *error)
{
    if (!field->neutral)
        return field_is_empty(value) || FAIL(error, "%s is not supported; leave it out", field->name);
    cJSON *neutral = json_parse(field->neutral, strlen(field->neutral), error);
    bool same = cJSON_Compare(value, neutral, true);
    cJSON_Delete(neutral);
    return same || FAIL(error, "%s is not supported; leave it out, or send %s", field->name, field->neutral);
}

static bool read_field(struct request *request, const struct field *field, const cJSON *object,
                       struct error *error)
{
    const cJSON *value = json_get(object, field->name);
    void *place = (char *)request + field->place;
    double number = 0;
    switch (value ? field->type : FIELD_KNOWN) {
    case FIELD_SWITCH:
        return json_read_bool(object, field->name, place, error);
    case FIELD_INTEGER:
        return json_read_int32(object, field->name, (int32_t)field->lowest, (int32_t)field->highest, place,
                               error);
    case FIELD_NUMBER:
        if (!json_read_number(object, field->name, field->lowest, field->highest, &number, error))
            return false;
        *(float *)place = (float)number;
        return true;
    case FIELD_LOGPROBS:
        return field_read_logprobs(request, object, field->name, place, error);
    case FIELD_CUSTOM:
        return field->read(request, value, error);
    case FIELD_REFUSED:
        return check_neutral(field, value, error);
    default:
        return true;
    }
}

bool fields_read_table(struct request *request, const struct field *table, const cJSON *object,
                       struct error *error)
{
    if (object && !cJSON_IsObject(object))
        return FAIL(error, "%s must be an object", object->string ? object->string : "a request");
    if (!api_check_field_count(object, error))
        return false;
    for (const struct field *field = table; field->name; field++)
        if (!read_field(request, field, object, error))
            return false;
    return true;
}

bool fields_read(struct request *request, const struct field *own, const cJSON *object, struct error *error)
{
    return fields_read_table(request, shared_fields, object, error) &&
           fields_read_table(request, own, object, error);
}

static bool has_row(const struct field *table, const char *name)
{
    while (table->name && strcmp(table->name, name) != 0)
        table++;
    return table->name;
}

bool fields_read_all(struct request *request, const struct field *own, const cJSON *object,
                     struct error *error)
{
    if (!fields_read(request, own, object, error))
        return false;
    for (const cJSON *member = object ? object->child : NULL; member; member = member->next)
        if (!field_is_empty(member) && !has_row(shared_fields, member->string) &&
            !has_row(own, member->string))
            return FAIL(error, "%.100s is not supported; leave it out", member->string);
    return true;
}
