#include "coordinator/text/tokenizer/older_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/settings.h"

struct older_kind {
    const char *names[6]; /* of its classes, without "Tokenizer", and its model types; in any case */
    bool has_merges;
    const char *tokens;   /* its default special tokens, as JSON */
    const char *sections; /* what is the same for all such tokenizers */
};

#define BYTE_LEVEL_BPE "\"model\":{\"type\":\"BPE\"},\"decoder\":{\"type\":\"ByteLevel\"},"
#define BYTE_LEVEL_SPLIT "\"pre_tokenizer\":{\"type\":\"ByteLevel\",\"add_prefix_space\":false}"
#define END_OF_TEXT "\"<|endoftext|>\""

static const struct older_kind kinds[] = {
    {{"Bert", "DistilBert", "Electra"},
     false,
     "{\"unk_token\":\"[UNK]\",\"cls_token\":\"[CLS]\",\"sep_token\":\"[SEP]\",\"pad_token\":\"[PAD]\","
     "\"mask_token\":\"[MASK]\"}",
     "{\"model\":{\"type\":\"WordPiece\"},\"normalizer\":{\"type\":\"BertNormalizer\"},"
     "\"pre_tokenizer\":{\"type\":\"BertPreTokenizer\"},\"post_processor\":{\"type\":\"BertProcessing\"},"
     "\"decoder\":{\"type\":\"WordPiece\"}}"},
    {{"Roberta"},
     true,
     "{\"unk_token\":\"<unk>\",\"cls_token\":\"<s>\",\"sep_token\":\"</s>\",\"pad_token\":\"<pad>\","
     "\"mask_token\":\"<mask>\"}",
     "{" BYTE_LEVEL_BPE BYTE_LEVEL_SPLIT ",\"post_processor\":{\"type\":\"RobertaProcessing\"}}"},
    {{"GPT2"},
     true,
     "{\"unk_token\":" END_OF_TEXT ",\"bos_token\":" END_OF_TEXT ",\"eos_token\":" END_OF_TEXT "}",
     "{" BYTE_LEVEL_BPE BYTE_LEVEL_SPLIT "}"},
    {{"Qwen2", "qwen3", "qwen3_moe"},
     true,
     "{\"unk_token\":" END_OF_TEXT ",\"pad_token\":" END_OF_TEXT ",\"eos_token\":" END_OF_TEXT "}",
     "{" BYTE_LEVEL_BPE "\"normalizer\":{\"type\":\"NFC\"},"
     "\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":["
     "{\"type\":\"Split\",\"behavior\":\"Isolated\",\"invert\":false,\"pattern\":{\"Regex\":"
     "\"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?\\\\p{L}+|\\\\p{N}|"
     " ?[^\\\\s\\\\p{L}\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+\"}},"
     "{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"use_regex\":false}]}}"},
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

/* Many Qwen2 checkpoints name a wrong class, so there transformers goes by the model's type. */
static const struct older_kind *find_kind(const cJSON *settings)
{
    const char *type = json_get_string(settings, "model_type");
    const char *name = json_get_string(settings, "tokenizer_class");
    if (!name || (type && strcmp(type, "qwen2") == 0))
        name = type;
    const char *suffix = name ? strstr(name, "Tokenizer") : NULL;
    size_t length = suffix ? (size_t)(suffix - name) : name ? strlen(name) : 0;
    for (const struct older_kind *kind = kinds; name && kind < kinds + COUNT_OF(kinds); kind++)
        for (const char *const *known = kind->names; *known; known++)
            if (strlen(*known) == length && strncasecmp(name, *known, length) == 0)
                return kind;
    return NULL;
}

bool older_files_exist(const char *folder, const cJSON *settings)
{
    const struct older_kind *kind = find_kind(settings);
    return kind && file_exists(folder, kind->has_merges ? "vocab.json" : "vocab.txt");
}

static bool add_vocabulary(cJSON *model, const struct older_kind *kind, const char *folder,
                           const cJSON *settings, struct error *error)
{
    if (!kind->has_merges) {
        const char *unknown = tokenizer_settings_token(settings, "unk_token");
        CHECK(!unknown || cJSON_AddStringToObject(model, "unk_token", unknown));
        return add_lines(model, "vocab", true, folder, "vocab.txt", error);
    }
    cJSON *vocabulary = json_parse_file(folder, "vocab.json", error);
    return vocabulary && cJSON_AddItemToObject(model, "vocab", vocabulary) &&
           add_lines(model, "merges", false, folder, "merges.txt", error);
}

static bool add_marker(cJSON *root, const char *key, const char *text, struct error *error)
{
    const cJSON *id = text ? json_get(json_get(json_get(root, "model"), "vocab"), text) : NULL;
    if (!id)
        return FAIL(error, "the vocabulary lacks %.60s, which goes around each text", text ? text : key);
    cJSON *marker = cJSON_AddArrayToObject(json_get(root, "post_processor"), key);
    CHECK(cJSON_AddItemToArray(marker, cJSON_CreateString(text)) &&
          cJSON_AddItemToArray(marker, cJSON_Duplicate(id, false)));
    return true;
}

cJSON *older_files_read(const char *folder, cJSON *settings, struct error *error)
{
    const struct older_kind *kind = find_kind(settings);
    CHECK(kind);
    tokenizer_settings_add_defaults(settings, kind->tokens);
    cJSON *root = tokenizer_settings_constant(kind->sections);
    if (add_vocabulary(json_get(root, "model"), kind, folder, settings, error) &&
        (!json_get(root, "post_processor") ||
         (add_marker(root, "cls", tokenizer_settings_token(settings, "cls_token"), error) &&
          add_marker(root, "sep", tokenizer_settings_token(settings, "sep_token"), error))))
        return root;
    error_prefix(error, "the vocabulary in %s", folder);
    cJSON_Delete(root);
    return NULL;
}

static void copy_setting(cJSON *step, const char *type, const char *key, const cJSON *settings,
                         const char *setting)
{
    const char *own_type = json_get_string(step, "type");
    if (own_type && strcmp(own_type, type) == 0 && json_get(settings, setting))
        json_set(step, key, cJSON_Duplicate(json_get(settings, setting), true));
}

void older_files_apply_settings(cJSON *root, const cJSON *settings)
{
    if (!find_kind(settings))
        return;
    cJSON *normalizer = json_get(root, "normalizer");
    copy_setting(normalizer, "BertNormalizer", "lowercase", settings, "do_lower_case");
    copy_setting(normalizer, "BertNormalizer", "strip_accents", settings, "strip_accents");
    copy_setting(normalizer, "BertNormalizer", "handle_chinese_chars", settings, "tokenize_chinese_chars");
    cJSON *splitter = json_get(root, "pre_tokenizer");
    cJSON *steps = json_get(splitter, "pretokenizers");
    for (cJSON *step = steps ? steps->child : splitter; step; step = steps ? step->next : NULL)
        copy_setting(step, "ByteLevel", "add_prefix_space", settings, "add_prefix_space");
}
