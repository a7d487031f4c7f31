#include "coordinator/text/tokenizer/settings.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/text/tokenizer/token_table.h"

#define DESCRIBED "added_tokens_decoder"

/* The keys of the standard special tokens. Tokens that the vocabulary lacks get their ids in this order. */
static const char *const standard_keys[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                            "pad_token", "cls_token", "mask_token"};

/* special_tokens_map.json overrules a tokenizer_config.json from before there was an added_tokens_decoder. */
cJSON *tokenizer_settings_read(const char *folder, struct error *error)
{
    static const char *const class_keys[] = {"model_type", "tokenizer_class", "transformers_version"};
    cJSON *model = NULL;
    cJSON *own = NULL;
    cJSON *map = NULL;
    cJSON *settings = NULL;
    if (json_parse_optional_file(folder, "config.json", &model, error) &&
        json_parse_optional_file(folder, "tokenizer_config.json", &own, error) &&
        json_parse_optional_file(folder, "special_tokens_map.json", &map, error)) {
        settings = cJSON_CreateObject();
        json_merge(settings, own);
        for (size_t i = 0; i < COUNT_OF(class_keys); i++)
            if (json_get_string(model, class_keys[i]) && !json_get(own, class_keys[i]))
                json_set(settings, class_keys[i], cJSON_Duplicate(json_get(model, class_keys[i]), false));
        if (!json_get(own, DESCRIBED))
            json_merge(settings, map);
        else if (!json_get(own, "eos_token") && json_get(map, "eos_token"))
            json_set(settings, "eos_token", cJSON_Duplicate(json_get(map, "eos_token"), true));
    }
    cJSON_Delete(model);
    cJSON_Delete(own);
    cJSON_Delete(map);
    return settings;
}

cJSON *tokenizer_settings_constant(const char *text)
{
    struct error unused;
    cJSON *json = json_parse(text, strlen(text), &unused);
    CHECK(json);
    return json;
}

void tokenizer_settings_add_defaults(cJSON *settings, const char *tokens)
{
    cJSON *defaults = tokenizer_settings_constant(tokens);
    for (const cJSON *token = defaults->child; token; token = token->next)
        if (!cJSON_GetObjectItemCaseSensitive(settings, token->string))
            json_set(settings, token->string, cJSON_Duplicate(token, false));
    cJSON_Delete(defaults);
}

static const char *text_of(const cJSON *token)
{
    return cJSON_IsObject(token) ? json_get_string(token, "content") : cJSON_GetStringValue(token);
}

const char *tokenizer_settings_token(const cJSON *settings, const char *key)
{
    return text_of(json_get(settings, key));
}

typedef ARRAY(const cJSON *) json_list;

static bool is_own_token_key(const char *key)
{
    size_t length = strlen(key);
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++)
        if (strcmp(key, standard_keys[i]) == 0)
            return false;
    return length >= strlen("_token") && strcmp(key + length - strlen("_token"), "_token") == 0;
}

static void push_token(json_list *list, const cJSON *token)
{
    if (text_of(token))
        ARRAY_PUSH(list, token);
}

/* Lists the special tokens: the standard ones, then this model's named ones, such as image_token, and then
 * the unnamed ones. */
static json_list special_tokens(const cJSON *settings)
{
    json_list list = {0};
    for (size_t i = 0; i < COUNT_OF(standard_keys); i++)
        push_token(&list, json_get(settings, standard_keys[i]));
    for (const cJSON *member = settings->child; member; member = member->next)
        if (is_own_token_key(member->string))
            push_token(&list, member);
    const cJSON *extra = json_get(settings, "extra_special_tokens");
    if (!extra || !extra->child)
        extra = json_get(settings, "additional_special_tokens");
    for (const cJSON *token = extra ? extra->child : NULL; token; token = token->next)
        push_token(&list, token);
    return list;
}

/* An entry of added_tokens_decoder is "ID": {...}, and one of added_tokens.json is "TEXT": ID. */
static double id_of(const cJSON *entry)
{
    return cJSON_IsNumber(entry) ? entry->valuedouble : strtod(entry->string, NULL);
}

static int by_id(const void *left, const void *right)
{
    double first = id_of(*(const cJSON *const *)left);
    double second = id_of(*(const cJSON *const *)right);
    return (first > second) - (first < second);
}

/* Sorts the entries by id. New tokens get their ids in the order of the list, but the files may list them
 * alphabetically. */
static json_list sorted_entries(const cJSON *object)
{
    json_list list = {0};
    for (const cJSON *entry = cJSON_IsObject(object) ? object->child : NULL; entry; entry = entry->next)
        ARRAY_PUSH(&list, entry);
    if (list.count > 0)
        qsort((void *)list.items, list.count, sizeof(const cJSON *), by_id);
    return list;
}

struct additions {
    cJSON *list;                /* the added_tokens of tokenizer.json */
    struct token_table listed;  /* the texts in it; these two are sets, whose ids mean nothing */
    struct token_table special; /* the texts of the special tokens */
};

static struct slice slice_of_text(const char *text)
{
    return (struct slice){text, strlen(text)};
}

static bool has(const struct token_table *table, const char *text)
{
    return token_table_find(table, slice_of_text(text)) >= 0;
}

/* `token` is its text, or an object with that in `content` beside its flags. */
static void append(struct additions *additions, const cJSON *token, const char *text)
{
    cJSON *added = cJSON_IsObject(token) ? cJSON_Duplicate(token, true) : cJSON_CreateObject();
    json_set(added, "content", cJSON_CreateString(text));
    if (has(&additions->special, text))
        json_set(added, "special", cJSON_CreateTrue());
    CHECK(cJSON_AddItemToArray(additions->list, added));
    token_table_add(&additions->listed, slice_of_text(text), 0);
}

/* Whether transformers then renames the token, or adds one with another id, depends on the tokenizer's
 * class. */
static bool check_not_renamed(const cJSON *list, const cJSON *entry, struct error *error)
{
    for (const cJSON *token = list->child; token; token = token->next) {
        const cJSON *id = json_get(token, "id");
        if (cJSON_IsNumber(id) && id->valuedouble == id_of(entry) && text_of(token))
            return FAIL(error,
                        "token %s is \"%.60s\" here and \"%.60s\" in the " DESCRIBED
                        " of tokenizer_config.json; give it one text in both",
                        entry->string, text_of(token), text_of(entry));
    }
    return true;
}

static bool add_described(struct additions *additions, const cJSON *described, struct error *error)
{
    json_list entries = sorted_entries(described);
    bool ok = true;
    for (size_t i = 0; ok && i < entries.count; i++) {
        const cJSON *entry = entries.items[i];
        const char *text = text_of(entry);
        ok = text ? has(&additions->listed, text) || check_not_renamed(additions->list, entry, error)
                  : FAIL(error, "token %s in the " DESCRIBED " of tokenizer_config.json has no content",
                         entry->string);
        if (ok)
            append(additions, entry, text);
    }
    free((void *)entries.items);
    return ok;
}

static bool add_older_list(struct additions *additions, const char *folder, struct error *error)
{
    cJSON *listed;
    if (!json_parse_optional_file(folder, "added_tokens.json", &listed, error))
        return false;
    json_list entries = sorted_entries(listed);
    for (size_t i = 0; i < entries.count; i++)
        if (!has(&additions->listed, entries.items[i]->string))
            append(additions, NULL, entries.items[i]->string);
    free((void *)entries.items);
    cJSON_Delete(listed);
    return true;
}

bool tokenizer_settings_add_tokens(const cJSON *settings, const char *folder, cJSON *root,
                                   struct error *error)
{
    if (cJSON_IsTrue(json_get(settings, "split_special_tokens")))
        return FAIL(error, "split_special_tokens in tokenizer_config.json is not supported");
    if (json_get(settings, "fast_tokenizer_files"))
        return FAIL(error,
                    "fast_tokenizer_files in tokenizer_config.json is not supported; save the file that it "
                    "names as tokenizer.json, and remove the key");
    if (cJSON_IsObject(root) && !json_get(root, "added_tokens"))
        json_set(root, "added_tokens", cJSON_CreateArray());
    struct additions additions = {.list = json_get(root, "added_tokens")};
    if (!cJSON_IsArray(additions.list))
        return true; /* the reader of that section says what is wrong */
    for (const cJSON *token = additions.list->child; token; token = token->next)
        if (text_of(token))
            token_table_add(&additions.listed, slice_of_text(text_of(token)), 0);
    json_list special = special_tokens(settings);
    for (size_t i = 0; i < special.count; i++)
        token_table_add(&additions.special, slice_of_text(text_of(special.items[i])), 0);

    const cJSON *described = json_get(settings, DESCRIBED);
    bool ok =
        described ? add_described(&additions, described, error) : add_older_list(&additions, folder, error);
    for (size_t i = 0; ok && i < special.count; i++)
        if (!has(&additions.listed, text_of(special.items[i])))
            append(&additions, special.items[i], text_of(special.items[i]));
    free((void *)special.items);
    token_table_free(&additions.listed);
    token_table_free(&additions.special);
    return ok;
}
