#include "coordinator/text/tokenizer/older_files.h"

#include <stdlib.h>
#include <string.h>

#include "common/file.h"
#include "common/memory.h"

enum marker {
    MARKER_UNKNOWN,
    MARKER_CLASS,
    MARKER_SEPARATOR,
    MARKER_PADDING,
    MARKER_MASK,
    MARKER_COUNT,
};

static const char *const marker_keys[MARKER_COUNT] = {"unk_token", "cls_token", "sep_token", "pad_token",
                                                      "mask_token"};

struct older_kind {
    const char *vocabulary_file;
    const char *names[6]; /* of its classes, without "Tokenizer"; in any case, they are model types too */
    const char *markers[MARKER_COUNT];
    const char *sections; /* what is the same for all such tokenizers */
    bool (*complete)(cJSON *root, const char *folder, const cJSON *settings, struct error *error);
};

/* Gives `model` a member made of the file's lines: an object that numbers them, or else a list. */
static bool add_lines(cJSON *model, const char *key, bool numbered, const char *folder, const char *name,
                      struct error *error)
{
    struct buffer text = {0};
    char *path = file_join(folder, name);
    bool ok = file_read_text(path, &text, error);
    cJSON *lines = numbered ? cJSON_AddObjectToObject(model, key) : cJSON_AddArrayToObject(model, key);
    char *rest = text.data;
    for (double number = 0; ok && rest && *rest; number++) {
        char *line = strsep(&rest, "\n");
        line[strcspn(line, "\r")] = '\0';
        if (numbered)
            CHECK(cJSON_AddNumberToObject(lines, line, number));
        else if (*line && strncmp(line, "#version", strlen("#version")) != 0)
            CHECK(cJSON_AddItemToArray(lines, cJSON_CreateString(line)));
    }
    free(path);
    buffer_free(&text);
    return ok;
}

static void copy_setting(cJSON *section, const char *key, const cJSON *settings, const char *setting)
{
    if (json_get(settings, setting))
        CHECK(cJSON_AddItemToObject(section, key, cJSON_Duplicate(json_get(settings, setting), true)));
}

static bool complete_bert(cJSON *root, const char *folder, const cJSON *settings, struct error *error)
{
    cJSON *normalizer = json_get(root, "normalizer");
    copy_setting(normalizer, "lowercase", settings, "do_lower_case");
    copy_setting(normalizer, "strip_accents", settings, "strip_accents");
    copy_setting(normalizer, "handle_chinese_chars", settings, "tokenize_chinese_chars");
    return add_lines(json_get(root, "model"), "vocab", true, folder, "vocab.txt", error);
}

static bool complete_roberta(cJSON *root, const char *folder, const cJSON *settings, struct error *error)
{
    cJSON *model = json_get(root, "model");
    cJSON *vocabulary = json_parse_file(folder, "vocab.json", error);
    copy_setting(json_get(root, "pre_tokenizer"), "add_prefix_space", settings, "add_prefix_space");
    return vocabulary && cJSON_AddItemToObject(model, "vocab", vocabulary) &&
           add_lines(model, "merges", false, folder, "merges.txt", error);
}

static const struct older_kind kinds[] = {
    {"vocab.txt",
     {"Bert", "DistilBert", "Electra"},
     {"[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"},
     "{\"model\":{\"type\":\"WordPiece\"},\"normalizer\":{\"type\":\"BertNormalizer\"},"
     "\"pre_tokenizer\":{\"type\":\"BertPreTokenizer\"},\"post_processor\":{\"type\":\"BertProcessing\"},"
     "\"decoder\":{\"type\":\"WordPiece\"},\"added_tokens\":[]}",
     complete_bert},
    {"vocab.json",
     {"Roberta"},
     {"<unk>", "<s>", "</s>", "<pad>", "<mask>"},
     "{\"model\":{\"type\":\"BPE\"},\"pre_tokenizer\":{\"type\":\"ByteLevel\",\"add_prefix_space\":false},"
     "\"post_processor\":{\"type\":\"RobertaProcessing\"},\"decoder\":{\"type\":\"ByteLevel\"},"
     "\"added_tokens\":[]}",
     complete_roberta},
};

/* The members of these files in one object, where a later file's count. */
static cJSON *read_settings(const char *folder, struct error *error)
{
    static const char *const files[] = {"config.json", "tokenizer_config.json", "special_tokens_map.json"};
    cJSON *settings = cJSON_CreateObject();
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        cJSON *members;
        if (!json_parse_optional_file(folder, files[i], &members, error)) {
            cJSON_Delete(settings);
            return NULL;
        }
        json_merge(settings, members);
        cJSON_Delete(members);
    }
    return settings;
}

static const struct older_kind *find_kind(const char *folder, const cJSON *settings)
{
    const char *name = json_get_string(settings, "tokenizer_class");
    name = name ? name : json_get_string(settings, "model_type");
    const char *suffix = name ? strstr(name, "Tokenizer") : NULL;
    size_t length = suffix ? (size_t)(suffix - name) : name ? strlen(name) : 0;
    for (const struct older_kind *kind = kinds; name && kind < kinds + COUNT_OF(kinds); kind++)
        for (const char *const *known = kind->names; *known; known++)
            if (strlen(*known) == length && strncasecmp(name, *known, length) == 0 &&
                file_exists(folder, kind->vocabulary_file))
                return kind;
    return NULL;
}

bool older_files_exist(const char *folder)
{
    struct error ignored;
    cJSON *settings = read_settings(folder, &ignored);
    bool found = find_kind(folder, settings);
    cJSON_Delete(settings);
    return found;
}

/* `token` is its text, or an object with that in `content` beside its flags. Returns the text. */
static const char *add_special_token(cJSON *root, const cJSON *token, const char *fallback)
{
    cJSON *added = cJSON_IsObject(token) ? cJSON_Duplicate(token, true) : cJSON_CreateObject();
    if (!json_get_string(added, "content"))
        CHECK(
            cJSON_AddStringToObject(added, "content", cJSON_IsString(token) ? token->valuestring : fallback));
    CHECK(cJSON_AddTrueToObject(added, "special") &&
          cJSON_AddItemToArray(json_get(root, "added_tokens"), added));
    return json_get_string(added, "content");
}

static bool add_marker(cJSON *root, const char *key, const char *text, struct error *error)
{
    const cJSON *id = json_get(json_get(json_get(root, "model"), "vocab"), text);
    if (!id)
        return FAIL(error, "the vocabulary lacks %.60s, which goes around each text", text);
    cJSON *marker = cJSON_AddArrayToObject(json_get(root, "post_processor"), key);
    CHECK(cJSON_AddItemToArray(marker, cJSON_CreateString(text)) &&
          cJSON_AddItemToArray(marker, cJSON_Duplicate(id, false)));
    return true;
}

static int by_id(const void *left, const void *right)
{
    double first = (*(const cJSON *const *)left)->valuedouble;
    double second = (*(const cJSON *const *)right)->valuedouble;
    return (first > second) - (first < second);
}

/* New ids count up in the order of the list, and added_tokens.json is in the order of the alphabet. */
static bool add_listed_tokens(cJSON *root, const char *folder, struct error *error)
{
    cJSON *listed;
    if (!json_parse_optional_file(folder, "added_tokens.json", &listed, error))
        return false;
    ARRAY(const cJSON *) sorted = {0};
    for (const cJSON *token = cJSON_IsObject(listed) ? listed->child : NULL; token; token = token->next)
        ARRAY_PUSH(&sorted, token);
    if (sorted.count > 0)
        qsort((void *)sorted.items, sorted.count, sizeof(const cJSON *), by_id);
    for (size_t i = 0; i < sorted.count; i++) {
        cJSON *added = cJSON_CreateObject();
        CHECK(cJSON_AddStringToObject(added, "content", sorted.items[i]->string) &&
              cJSON_AddItemToArray(json_get(root, "added_tokens"), added));
    }
    free((void *)sorted.items);
    cJSON_Delete(listed);
    return true;
}

static bool add_tokens(cJSON *root, const struct older_kind *kind, const char *folder, const cJSON *settings,
                       struct error *error)
{
    if (!add_listed_tokens(root, folder, error))
        return false;
    const char *markers[MARKER_COUNT];
    for (size_t i = 0; i < MARKER_COUNT; i++)
        markers[i] = add_special_token(root, json_get(settings, marker_keys[i]), kind->markers[i]);
    const cJSON *more = json_get(settings, "additional_special_tokens");
    for (const cJSON *token = cJSON_IsArray(more) ? more->child : NULL; token; token = token->next)
        add_special_token(root, token, "");
    const cJSON *described = json_get(settings, "added_tokens_decoder");
    for (const cJSON *token = cJSON_IsObject(described) ? described->child : NULL; token; token = token->next)
        CHECK(cJSON_AddItemToArray(json_get(root, "added_tokens"), cJSON_Duplicate(token, true)));
    CHECK(cJSON_AddStringToObject(json_get(root, "model"), "unk_token", markers[MARKER_UNKNOWN]));
    return add_marker(root, "cls", markers[MARKER_CLASS], error) &&
           add_marker(root, "sep", markers[MARKER_SEPARATOR], error);
}

cJSON *older_files_read(const char *folder, struct error *error)
{
    cJSON *settings = read_settings(folder, error);
    const struct older_kind *kind = find_kind(folder, settings);
    cJSON *root = kind ? json_parse(kind->sections, strlen(kind->sections), error) : NULL;
    if (settings && !kind)
        error_format(error, "%s has the files of neither BERT's tokenizer nor RoBERTa's", folder);
    if (root &&
        !(kind->complete(root, folder, settings, error) && add_tokens(root, kind, folder, settings, error))) {
        error_prefix(error, "the vocabulary in %s", folder);
        cJSON_Delete(root);
        root = NULL;
    }
    cJSON_Delete(settings);
    return root;
}
