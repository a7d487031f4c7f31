#include "coordinator/text/tokenizer/older_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/settings.h"

#define BYTE_LEVEL_BPE "{\"model\":{\"type\":\"BPE\"},\"decoder\":{\"type\":\"ByteLevel\"}}"

/* For each class that can read such files: the sections that class_steps.h does not write. */
static const char *const sections[CLASS_COUNT] = {
    [CLASS_BERT] = "{\"model\":{\"type\":\"WordPiece\"}}",
    [CLASS_ROBERTA] = BYTE_LEVEL_BPE,
    [CLASS_GPT2] = BYTE_LEVEL_BPE,
    [CLASS_QWEN2] = BYTE_LEVEL_BPE,
    [CLASS_QWEN3_5] = BYTE_LEVEL_BPE,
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

bool older_files_exist(const char *folder, enum tokenizer_class kind)
{
    return sections[kind] && file_exists(folder, kind == CLASS_BERT ? "vocab.txt" : "vocab.json");
}

static bool add_vocabulary(cJSON *model, enum tokenizer_class kind, const char *folder, struct error *error)
{
    if (kind == CLASS_BERT)
        return add_lines(model, "vocab", true, folder, "vocab.txt", error);
    cJSON *vocabulary = json_parse_file(folder, "vocab.json", error);
    return vocabulary && cJSON_AddItemToObject(model, "vocab", vocabulary) &&
           add_lines(model, "merges", false, folder, "merges.txt", error);
}

cJSON *older_files_read(const char *folder, enum tokenizer_class kind, cJSON *settings, struct error *error)
{
    tokenizer_class_add_tokens(kind, settings);
    cJSON *root = tokenizer_settings_constant(sections[kind]);
    if (add_vocabulary(json_get(root, "model"), kind, folder, error))
        return root;
    error_prefix(error, "the vocabulary in %s", folder);
    cJSON_Delete(root);
    return NULL;
}
