#include "model/generation_rules.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"

/* Each key with the number at which it does nothing; NAN if there is none. */
static const struct {
    const char *key;
    double neutral;
} unsupported[] = {
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"forced_bos_token_id", NAN},
    {"forced_eos_token_id", NAN},
    {"exponential_decay_length_penalty", NAN},
    {"typical_p", 1},
    {"top_h", NAN},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"guidance_scale", 1},
    {"penalty_alpha", 0},
    {"dola_layers", NAN},
    {"force_words_ids", NAN},
    {"constraints", NAN},
    {"token_healing", NAN},
    {"watermarking_config", NAN},
};

struct id_array {
    int32_t *items;
    size_t count;
    size_t capacity;
};

bool generation_rules_is_unsupported(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (strcmp(key, unsupported[i].key) == 0)
            return true;
    return false;
}

static bool check_unsupported(const cJSON *root, struct error *error)
{
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        const cJSON *value = json_get(root, unsupported[i].key);
        bool is_off = !value || cJSON_IsFalse(value) || (cJSON_IsArray(value) && !value->child) ||
                      (cJSON_IsNumber(value) && value->valuedouble == unsupported[i].neutral);
        if (!is_off)
            return FAIL(error, "%s is not supported", unsupported[i].key);
    }
    return true;
}

static bool read_id(const cJSON *item, const char *key, int32_t *token, struct error *error)
{
    int64_t id;
    if (!json_to_integer(item, &id) || id < 0 || id >= INT32_MAX)
        return FAIL(error, "%s has something else where a token id belongs", key);
    *token = (int32_t)id;
    return true;
}

/* A word is a list of token ids. */
static bool read_word(const cJSON *word, const char *key, int32_t *token, struct error *error)
{
    if (!cJSON_IsArray(word) || !word->child)
        return FAIL(error, "%s must give each word as a list of token ids", key);
    if (word->child->next)
        return FAIL(error, "%s with a word of several tokens is not supported", key);
    return read_id(word->child, key, token, error);
}

static bool check_list(const cJSON *list, struct error *error)
{
    return cJSON_IsArray(list) || FAIL(error, "%s must be a list", list->string);
}

static int compare_ids(const void *left, const void *right)
{
    return *(const int32_t *)left - *(const int32_t *)right;
}

static bool gather_runs(struct id_array *ids, const char *key, struct token_runs *runs, struct error *error)
{
    if (ids->count > 1)
        qsort(ids->items, ids->count, sizeof *ids->items, compare_ids);
    runs->count = 0;
    for (size_t i = 0; i < ids->count; i++) {
        if (i == 0 || ids->items[i] > ids->items[i - 1] + 1) {
            if (runs->count == RULES_MAX_RUNS)
                return FAIL(error, "%s has more than %d runs of consecutive ids", key, RULES_MAX_RUNS);
            runs->items[runs->count++].first = ids->items[i];
        }
        struct range *run = &runs->items[runs->count - 1];
        run->count = ids->items[i] - run->first + 1;
    }
    return true;
}

static bool read_runs(const cJSON *list,
                      bool (*read_item)(const cJSON *, const char *, int32_t *, struct error *),
                      struct token_runs *runs, struct error *error)
{
    if (!list)
        return true;
    struct id_array ids = {0};
    bool ok = check_list(list, error);
    for (const cJSON *item = list->child; ok && item; item = item->next) {
        ARRAY_PUSH(&ids, 0);
        ok = read_item(item, list->string, &ids.items[ids.count - 1], error);
    }
    ok = ok && gather_runs(&ids, list->string, runs, error);
    free(ids.items);
    return ok;
}

/* Of two biases for one token, the later counts. */
static bool add_bias(struct generation_rules *rules, const cJSON *pair, struct error *error)
{
    const cJSON *bias = cJSON_IsArray(pair) ? cJSON_GetArrayItem(pair, 1) : NULL;
    if (!bias || !cJSON_IsNumber(bias) || isnan(bias->valuedouble))
        return FAIL(error, "sequence_bias must be a list of pairs such as [[7], -2.5]");
    int32_t token;
    if (!read_word(pair->child, "sequence_bias", &token, error))
        return false;
    int32_t place = 0;
    while (place < rules->bias_count && rules->biases[place].token != token)
        place++;
    if (place == RULES_MAX_BIASES)
        return FAIL(error, "sequence_bias has more than %d tokens", RULES_MAX_BIASES);
    /* The shards take logits that are not finite for damage. */
    double most = sqrtf(FLT_MAX);
    rules->biases[place] = (struct token_bias){token, (float)MAX(MIN(bias->valuedouble, most), -most)};
    rules->bias_count = MAX(rules->bias_count, place + 1);
    return true;
}

static bool read_biases(const cJSON *list, struct generation_rules *rules, struct error *error)
{
    if (!list)
        return true;
    rules->bias_count = 0;
    bool ok = check_list(list, error);
    for (const cJSON *pair = list->child; ok && pair; pair = pair->next)
        ok = add_bias(rules, pair, error);
    return ok;
}

static bool read_stop_strings(const cJSON *value, struct generation_rules *rules, struct error *error)
{
    if (!value)
        return true;
    memset(rules->stop_strings, 0, sizeof rules->stop_strings);
    size_t used = 0;
    bool list = cJSON_IsArray(value);
    for (const cJSON *item = list ? value->child : value; item; item = list ? item->next : NULL) {
        if (!cJSON_IsString(item) || !*item->valuestring)
            return FAIL(error, "stop_strings must be a string or a list of strings, none of them empty");
        size_t size = strlen(item->valuestring) + 1;
        if (used + size >= RULES_STOP_BYTES)
            return FAIL(error, "stop_strings take %d bytes or more", RULES_STOP_BYTES);
        memcpy(rules->stop_strings + used, item->valuestring, size);
        used += size;
    }
    return true;
}

bool generation_rules_read(struct generation_rules *rules, const cJSON *root, struct error *error)
{
    return check_unsupported(root, error) &&
           read_runs(json_get(root, "suppress_tokens"), read_id, &rules->suppressed, error) &&
           read_runs(json_get(root, "begin_suppress_tokens"), read_id, &rules->suppressed_at_first, error) &&
           read_runs(json_get(root, "bad_words_ids"), read_word, &rules->bad_words, error) &&
           read_biases(json_get(root, "sequence_bias"), rules, error) &&
           json_read_int32(root, "min_new_tokens", 0, INT32_MAX, &rules->min_new_tokens, error) &&
           json_read_int32(root, "min_length", 0, INT32_MAX, &rules->min_length, error) &&
           read_stop_strings(json_get(root, "stop_strings"), rules, error);
}

bool generation_rules_always_bar(const struct generation_rules *rules)
{
    return rules->suppressed.count > 0 || rules->bad_words.count > 0;
}

bool generation_rules_bar(const struct generation_rules *rules)
{
    return generation_rules_always_bar(rules) || rules->suppressed_at_first.count > 0;
}

int32_t generation_rules_min_tokens(const struct generation_rules *rules, int32_t prompt_length)
{
    return rules->min_new_tokens > 0 ? rules->min_new_tokens : MAX(rules->min_length - prompt_length, 0);
}
