#include "coordinator/text/tokenizer/kimi.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "coordinator/text/tokenizer/internal.h"
#include "coordinator/text/tokenizer/rank_file.h"
#include "coordinator/text/tokenizer/settings.h"

#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
#define PATTERN                                                                                \
    "\\p{Han}+|" LEAD UPPER "*" LOWER "+" CONTRACTION "|" LEAD UPPER "+" LOWER "*" CONTRACTION \
    "|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* What a tokenizer.json would have, apart from the model, the added tokens and the pattern. */
#define SECTIONS                                                                         \
    "{\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":[{\"type\":\"Split\"}," \
    "{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"use_regex\":false}]},"         \
    "\"decoder\":{\"type\":\"ByteLevel\"},\"added_tokens\":[]}"

enum {
    SPECIAL_IDS = 256, /* they follow the ranks */
    LONGEST_CHUNK = 400000,
    LONGEST_RUN = 25000,
};

/* Others give their own code the name TikTokenTokenizer too, so the module counts if the folder names one. */
static bool check_class(const char *path, enum tokenizer_class kind, const cJSON *settings,
                        struct error *error)
{
    const cJSON *map = json_get(settings, "auto_map");
    const char *code = cJSON_GetStringValue(
        cJSON_GetArrayItem(cJSON_IsArray(map) ? map : json_get(map, "AutoTokenizer"), 0));
    if (kind == CLASS_KIMI &&
        (!code || strstr(code, "tokenization_kimi.") || strstr(code, "tokenization_moonshot.")))
        return true;
    const char *name = code ? code : json_get_string(settings, "tokenizer_class");
    return FAIL(
        error,
        "%s does not hold its split pattern, and only that of Kimi's TikTokenTokenizer is known; this "
        "tokenizer's class is %.100s; convert it to a tokenizer.json, or name another folder with "
        "--tokenizer",
        path, name ? name : "not named in tokenizer_config.json");
}

/* Puts each name of added_tokens_decoder at its place among the special ids. */
static bool read_names(cJSON *described, int32_t first_id, const char *names[SPECIAL_IDS],
                       struct error *error)
{
    for (cJSON *entry = cJSON_IsObject(described) ? described->child : NULL; entry; entry = entry->next) {
        char *end;
        long id = strtol(entry->string, &end, 10);
        if (*end || id < first_id || id >= first_id + SPECIAL_IDS)
            return FAIL(error,
                        "added_tokens_decoder has the id %.40s, but " KIMI_VOCABULARY_FILE
                        " has %d tokens, so special ids run from %d to %d; check that both files are whole "
                        "and from one model",
                        entry->string, first_id, first_id, first_id + SPECIAL_IDS - 1);
        const char *name = json_get_string(entry, "content");
        if (!name || !*name || names[id - first_id])
            return FAIL(error, "added_tokens_decoder must give the id %ld one content, which is not empty",
                        id);
        names[id - first_id] = name;
        /* Moonshot's code finds a named token wherever it stands, before it cuts the text. */
        json_set(entry, "normalized", cJSON_CreateFalse());
        json_set(entry, "single_word", cJSON_CreateFalse());
    }
    return true;
}

static bool check_is_listed(const struct token_table *listed, const cJSON *settings, const char *key,
                            struct error *error)
{
    const char *name = tokenizer_settings_token(settings, key);
    return !name || token_table_find(listed, (struct slice){name, strlen(name)}) >= 0 ||
           FAIL(error, "%s is \"%.60s\", which has no id; list it in added_tokens_decoder", key, name);
}

/* Lists a token for each special id, in order. One without a name is an ordinary added token. */
static bool list_special_ids(cJSON *list, cJSON *settings, int32_t first_id, struct error *error)
{
    const char *names[SPECIAL_IDS] = {0};
    struct token_table listed = {0};
    bool ok = read_names(json_get(settings, "added_tokens_decoder"), first_id, names, error);
    for (int32_t i = 0; ok && i < SPECIAL_IDS; i++) {
        char reserved[40];
        snprintf(reserved, sizeof reserved, "<|reserved_token_%d|>", first_id + i);
        const char *name = names[i] ? names[i] : reserved;
        struct slice text = {name, strlen(name)};
        ok =
            token_table_find(&listed, text) < 0 ||
            FAIL(error, "two ids are called \"%.60s\"; give each its own name in added_tokens_decoder", name);
        token_table_add(&listed, text, i);
        cJSON *token = cJSON_CreateObject();
        CHECK(cJSON_AddStringToObject(token, "content", name) && cJSON_AddItemToArray(list, token));
    }
    ok = ok && check_is_listed(&listed, settings, "bos_token", error) &&
         check_is_listed(&listed, settings, "eos_token", error);
    token_table_free(&listed);
    return ok;
}

/* The ByteLevel decoder would take a name's é for the byte E9. */
static void spell_names_as_bytes(struct added_tokens *added)
{
    struct buffer spelling = {0};
    for (size_t i = 0; i < added->tokens.count; i++) {
        struct slice name;
        CHECK(token_table_spelling(&added->contents, added->tokens.items[i].id, &name));
        buffer_truncate(&spelling, 0);
        characters_spell_bytes(name, &spelling);
        token_table_add(&added->spellings, slice_of(&spelling), added->tokens.items[i].id);
    }
    buffer_free(&spelling);
}

static bool read_steps(struct tokenizer *tokenizer, const char *folder, cJSON *settings, struct error *error)
{
    cJSON *root = tokenizer_settings_constant(SECTIONS);
    cJSON *split = json_get(json_get(root, "pre_tokenizer"), "pretokenizers")->child;
    CHECK(cJSON_AddStringToObject(cJSON_AddObjectToObject(split, "pattern"), "Regex", PATTERN));
    /* A special token has its own id even if a rank has the same bytes. */
    const struct token_table no_ranks = {0};
    int32_t first_id = tokenizer_size(tokenizer);
    bool ok =
        list_special_ids(json_get(root, "added_tokens"), settings, first_id, error) &&
        tokenizer_settings_add_tokens(settings, folder, root, error) &&
        added_tokens_read(&tokenizer->added, root, &no_ranks, first_id, &tokenizer->normalizer, error) &&
        pre_tokenizer_read(&tokenizer->pre_tokenizer, root, error) &&
        post_processor_read(&tokenizer->post_processor, root, error) &&
        token_decoder_read(&tokenizer->decoder, root, error);
    if (ok)
        spell_names_as_bytes(&tokenizer->added);
    else
        error_prefix(error, "%s/tokenizer_config.json", folder);
    cJSON_Delete(root);
    return ok;
}

bool kimi_read(struct tokenizer *tokenizer, const char *folder, enum tokenizer_class kind, cJSON *settings,
               struct error *error)
{
    char *path = file_join(folder, KIMI_VOCABULARY_FILE);
    bool ok =
        check_class(path, kind, settings, error) && rank_file_read(path, &tokenizer->model.vocabulary, error);
    free(path);
    if (!ok)
        return false;
    bpe_use_ranks(&tokenizer->model);
    tokenizer->chunk_limits = (struct chunk_limits){.characters = LONGEST_CHUNK, .run = LONGEST_RUN};
    tokenizer_class_add_tokens(kind, settings);
    return read_steps(tokenizer, folder, settings, error);
}
