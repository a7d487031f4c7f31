#include "coordinator/text/tokenizer/llama_class.h"

#include <string.h>

#include "base/memory.h"
#include "coordinator/text/tokenizer/settings.h"

#define WORD_MARK "\"\\u2581\""
#define DECODER(last_step)                                                                               \
    "{\"type\":\"Sequence\",\"decoders\":[{\"type\":\"Replace\",\"pattern\":{\"String\":" WORD_MARK "}," \
    "\"content\":\" \"},{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"}" last_step "]}"
#define STRIP_SPACE ",{\"type\":\"Strip\",\"content\":\" \",\"start\":1,\"stop\":0}"

/* Models of these types often name the class wrongly, so transformers does not go by the name there. */
static const char *const types_that_ignore_it[] = {"mistral", "mixtral",    "phi3",   "qwen2",
                                                   "granite", "granitemoe", "smolvlm"};

static bool is_text(const cJSON *object, const char *key, const char *text)
{
    const char *value = json_get_string(object, key);
    return value && strcmp(value, text) == 0;
}

static bool has_byte_level(const cJSON *section)
{
    for (const cJSON *part = section ? section->child : NULL; part; part = part->next)
        if (has_byte_level(part))
            return true;
    return is_text(section, "type", "ByteLevel");
}

static bool is_chosen(const cJSON *root, const cJSON *settings)
{
    if (!is_text(settings, "tokenizer_class", "LlamaTokenizer") &&
        !is_text(settings, "tokenizer_class", "LlamaTokenizerFast"))
        return false;
    for (size_t i = 0; i < COUNT_OF(types_that_ignore_it); i++)
        if (is_text(settings, "model_type", types_that_ignore_it[i]))
            return false;
    /* A byte-level file keeps its own steps too. */
    return json_get(json_get(root, "model"), "merges") && !has_byte_level(root);
}

void llama_class_apply(cJSON *root, cJSON *settings)
{
    if (!is_chosen(root, settings))
        return;
    tokenizer_settings_add_defaults(settings,
                                    "{\"unk_token\":\"<unk>\",\"bos_token\":\"<s>\",\"eos_token\":\"</s>\"}");
    bool adds_space = !cJSON_IsFalse(json_get(settings, "add_prefix_space"));
    bool after_each_token = cJSON_IsTrue(json_get(settings, "legacy"));
    cJSON *splitter =
        tokenizer_settings_constant("{\"type\":\"Metaspace\",\"split\":false,\"replacement\":" WORD_MARK "}");
    json_set(splitter, "prepend_scheme",
             cJSON_CreateString(!adds_space        ? "never"
                                : after_each_token ? "always"
                                                   : "first"));
    json_set(root, "pre_tokenizer", splitter);
    json_set(root, "normalizer", cJSON_CreateNull());
    json_set(root, "decoder", tokenizer_settings_constant(adds_space ? DECODER(STRIP_SPACE) : DECODER("")));

    cJSON *options = tokenizer_settings_constant(
        "{\"byte_fallback\":true,\"unk_token\":null,\"dropout\":null,\"ignore_merges\":false,"
        "\"continuing_subword_prefix\":null,\"end_of_word_suffix\":null}");
    json_merge(json_get(root, "model"), options);
    cJSON_Delete(options);
}
