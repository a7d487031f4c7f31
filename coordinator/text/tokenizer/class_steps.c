#include "coordinator/text/tokenizer/class_steps.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/text/tokenizer/settings.h"

#define WORD_MARK "\"\\u2581\""
#define LLAMA_DECODER(last_step)                                                                         \
    "{\"type\":\"Sequence\",\"decoders\":[{\"type\":\"Replace\",\"pattern\":{\"String\":" WORD_MARK "}," \
    "\"content\":\" \"},{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"}" last_step "]}"
#define STRIP_SPACE ",{\"type\":\"Strip\",\"content\":\" \",\"start\":1,\"stop\":0}"

#define SPACES_PATTERN "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define QWEN_PATTERN(word, in_words)                                                                  \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" word "+|\\p{N}| ?[^\\s" in_words "\\p{N}]+" \
    "[\\r\\n]*|" SPACES_PATTERN
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TEKKEN_PATTERN                                                                              \
    "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER "*|\\p{N}|" \
    " ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES_PATTERN
/* transformers takes a Mistral vocabulary of more tokens than this for Tekken. */
#define TEKKEN_THRESHOLD 100000

static bool is_text(const cJSON *object, const char *key, const char *text)
{
    const char *value = json_get_string(object, key);
    return value && strcmp(value, text) == 0;
}

/* Searches a section, and the steps inside it. */
static cJSON *find_step(cJSON *section, const char *type)
{
    if (is_text(section, "type", type))
        return section;
    cJSON *found = NULL;
    for (cJSON *part = section ? section->child : NULL; part && !found; part = part->next)
        found = find_step(part, type);
    return found;
}

/* The key's value as Python tests it, so null is false. */
static bool is_on(const cJSON *settings, const char *key, bool usual)
{
    const cJSON *value = cJSON_GetObjectItemCaseSensitive(settings, key);
    return value ? cJSON_IsTrue(value) : usual;
}

static void merge_constant(cJSON *object, const char *members)
{
    cJSON *changes = tokenizer_settings_constant(members);
    json_merge(object, changes);
    cJSON_Delete(changes);
}

static cJSON *make_split(const char *pattern)
{
    cJSON *step =
        tokenizer_settings_constant("{\"type\":\"Split\",\"behavior\":\"Isolated\",\"invert\":false}");
    CHECK(cJSON_AddStringToObject(cJSON_AddObjectToObject(step, "pattern"), "Regex", pattern));
    return step;
}

static cJSON *make_metaspace(const char *scheme, bool splits)
{
    cJSON *step = tokenizer_settings_constant("{\"type\":\"Metaspace\",\"replacement\":" WORD_MARK "}");
    json_set(step, "prepend_scheme", cJSON_CreateString(scheme));
    json_set(step, "split", cJSON_CreateBool(splits));
    return step;
}

static cJSON *make_sequence(cJSON *first, cJSON *second)
{
    cJSON *sequence = tokenizer_settings_constant("{\"type\":\"Sequence\"}");
    cJSON *steps = cJSON_AddArrayToObject(sequence, "pretokenizers");
    CHECK(cJSON_AddItemToArray(steps, first) && cJSON_AddItemToArray(steps, second));
    return sequence;
}

static void write_unknown_token(cJSON *root, const cJSON *settings)
{
    const char *text = tokenizer_settings_token(settings, "unk_token");
    if (text)
        json_set(json_get(root, "model"), "unk_token", cJSON_CreateString(text));
}

static void write_bert(cJSON *root, const cJSON *settings)
{
    merge_constant(root,
                   "{\"normalizer\":{\"type\":\"BertNormalizer\"},"
                   "\"pre_tokenizer\":{\"type\":\"BertPreTokenizer\"},\"decoder\":{\"type\":\"WordPiece\"}}");
    cJSON *normalizer = json_get(root, "normalizer");
    json_set(normalizer, "lowercase", cJSON_CreateBool(is_on(settings, "do_lower_case", true)));
    json_set(normalizer, "handle_chinese_chars",
             cJSON_CreateBool(is_on(settings, "tokenize_chinese_chars", true)));
    if (json_get(settings, "strip_accents"))
        json_set(normalizer, "strip_accents", cJSON_CreateBool(is_on(settings, "strip_accents", false)));
    write_unknown_token(root, settings);
}

static void write_xlm_roberta(cJSON *root, cJSON *settings)
{
    tokenizer_class_add_tokens(CLASS_XLM_ROBERTA, settings);
    const char *scheme = is_on(settings, "add_prefix_space", true) ? "always" : "never";
    const cJSON *charsmap = find_step(json_get(root, "normalizer"), "Precompiled");
    json_set(root, "normalizer", charsmap ? cJSON_Duplicate(charsmap, true) : cJSON_CreateNull());
    json_set(root, "pre_tokenizer",
             make_sequence(tokenizer_settings_constant("{\"type\":\"WhitespaceSplit\"}"),
                           make_metaspace(scheme, true)));
    json_set(root, "decoder", make_metaspace(scheme, true));
    merge_constant(json_get(root, "model"), "{\"unk_id\":3,\"byte_fallback\":false}");
}

/* `pattern` is Qwen's, or NULL for the one that ByteLevel has built in. SmolLM2 and others name GPT-2's class
 * but were trained with more steps than it has. So the file's steps stay, unless add_prefix_space is on or
 * the file has a pattern where Qwen's belongs. */
static void write_byte_level(cJSON *root, const cJSON *settings, const char *pattern)
{
    bool adds_space = is_on(settings, "add_prefix_space", false);
    cJSON *saved = json_get(root, "pre_tokenizer");
    cJSON *step = find_step(saved, "ByteLevel");
    if (saved && !step)
        return;
    if (!saved || adds_space || (pattern && find_step(saved, "Split"))) {
        step = tokenizer_settings_constant("{\"type\":\"ByteLevel\"}");
        json_set(step, "use_regex", cJSON_CreateBool(!pattern));
        json_set(root, "pre_tokenizer", pattern ? make_sequence(make_split(pattern), step) : step);
        if (pattern)
            merge_constant(root, "{\"normalizer\":{\"type\":\"NFC\"}}");
    }
    json_set(step, "add_prefix_space", cJSON_CreateBool(adds_space));
}

static void write_llama(enum tokenizer_class kind, cJSON *root, cJSON *settings)
{
    bool for_code = kind == CLASS_CODE_LLAMA;
    tokenizer_class_add_tokens(kind, settings);
    bool adds_space = !cJSON_IsFalse(json_get(settings, "add_prefix_space"));
    bool after_each_token = !for_code && is_on(settings, "legacy", false);
    json_set(root, "pre_tokenizer",
             make_metaspace(!adds_space        ? "never"
                            : after_each_token ? "always"
                                               : "first",
                            false));
    json_set(root, "normalizer", cJSON_CreateNull());
    json_set(
        root, "decoder",
        tokenizer_settings_constant(adds_space || for_code ? LLAMA_DECODER(STRIP_SPACE) : LLAMA_DECODER("")));
    merge_constant(json_get(root, "model"),
                   "{\"byte_fallback\":true,\"fuse_unk\":true,\"unk_token\":null,\"dropout\":null,"
                   "\"ignore_merges\":false,\"continuing_subword_prefix\":null,\"end_of_word_suffix\":null}");
    if (for_code) {
        write_unknown_token(root, settings);
        /* That class always starts a text with its bos_token, and adds nothing else. */
        json_set(root, "post_processor", cJSON_CreateNull());
        merge_constant(settings, "{\"add_bos_token\":true,\"add_eos_token\":false}");
    }
}

static bool fits(enum tokenizer_class kind, cJSON *root)
{
    const cJSON *vocabulary = json_get(json_get(root, "model"), "vocab");
    bool has_merges = json_get(json_get(root, "model"), "merges");
    switch (kind) {
    case CLASS_BERT:
        return cJSON_IsObject(vocabulary) && !has_merges;
    case CLASS_XLM_ROBERTA:
        return cJSON_IsArray(vocabulary);
    case CLASS_GEMMA:
    case CLASS_LLAMA:
    case CLASS_CODE_LLAMA:
        return has_merges && !find_step(root, "ByteLevel");
    default:
        return has_merges;
    }
}

void class_steps_write(enum tokenizer_class kind, cJSON *root, cJSON *settings)
{
    switch (fits(kind, root) ? kind : CLASS_PLAIN) {
    case CLASS_BERT:
        write_bert(root, settings);
        break;
    case CLASS_XLM_ROBERTA:
        write_xlm_roberta(root, settings);
        break;
    case CLASS_ROBERTA:
    case CLASS_GPT2:
        write_byte_level(root, settings, NULL);
        break;
    case CLASS_QWEN2:
        write_byte_level(root, settings, QWEN_PATTERN("\\p{L}", "\\p{L}"));
        break;
    case CLASS_QWEN3_5:
        write_byte_level(root, settings, QWEN_PATTERN("[\\p{L}\\p{M}]", "\\p{L}\\p{M}"));
        break;
    case CLASS_GEMMA:
        write_unknown_token(root, settings);
        break;
    case CLASS_LLAMA:
    case CLASS_CODE_LLAMA:
        write_llama(kind, root, settings);
        break;
    default:
        break;
    }
}

/* The keys that name the tokens before and after an encoder's text, and the kind of post-processor. */
static const struct markers {
    const char *first;
    const char *last;
    const char *step;
} markers[CLASS_COUNT] = {
    [CLASS_BERT] = {"cls_token", "sep_token", "{\"type\":\"BertProcessing\"}"},
    [CLASS_ROBERTA] = {"cls_token", "sep_token", "{\"type\":\"RobertaProcessing\"}"},
    [CLASS_XLM_ROBERTA] = {"bos_token", "eos_token", "{\"type\":\"RobertaProcessing\"}"},
};

static bool add_marker(cJSON *step, const char *member, const struct tokenizer *tokenizer,
                       const cJSON *settings, const char *key, struct error *error)
{
    const char *text = tokenizer_settings_token(settings, key);
    int32_t id = text ? tokenizer_find(tokenizer, text) : -1;
    if (id < 0)
        return FAIL(error, "%s goes around each text, so tokenizer_config.json must name a token for it",
                    key);
    cJSON *marker = cJSON_AddArrayToObject(step, member);
    CHECK(cJSON_AddItemToArray(marker, cJSON_CreateString(text)) &&
          cJSON_AddItemToArray(marker, cJSON_CreateNumber(id)));
    return true;
}

static bool write_markers(enum tokenizer_class kind, const struct tokenizer *tokenizer, cJSON *root,
                          const cJSON *settings, struct error *error)
{
    const struct markers *keys = &markers[kind];
    if (!keys->step || !fits(kind, root) ||
        !(json_get(settings, keys->first) || json_get(settings, keys->last)))
        return true;
    cJSON *tokens = cJSON_Duplicate(settings, true);
    tokenizer_class_add_tokens(kind, tokens);
    cJSON *step = tokenizer_settings_constant(keys->step);
    json_set(root, "post_processor", step);
    bool ok = add_marker(step, "cls", tokenizer, tokens, keys->first, error) &&
              add_marker(step, "sep", tokenizer, tokens, keys->last, error);
    cJSON_Delete(tokens);
    return ok;
}

/* Tekken's pattern was saved wrongly before transformers 5, and this key asks for the right one. */
static bool fix_mistral_regex(const struct tokenizer *tokenizer, cJSON *root, const cJSON *settings,
                              struct error *error)
{
    const char *version = json_get_string(settings, "transformers_version");
    bool is_mistral =
        is_text(settings, "model_type", "mistral") || is_text(settings, "model_type", "mistral3");
    if (!is_on(settings, "fix_mistral_regex", false) || !is_mistral ||
        (version && strtol(version, NULL, 10) >= 5) || tokenizer_size(tokenizer) <= TEKKEN_THRESHOLD ||
        !json_get(root, "pre_tokenizer"))
        return true;
    cJSON *steps = json_get(json_get(root, "pre_tokenizer"), "pretokenizers");
    if (!cJSON_IsArray(steps) || !steps->child)
        return FAIL(error,
                    "fix_mistral_regex in tokenizer_config.json needs a pre_tokenizer that is a Sequence");
    CHECK(cJSON_ReplaceItemInArray(steps, 0, make_split(TEKKEN_PATTERN)));
    return true;
}

bool class_steps_finish(enum tokenizer_class kind, const struct tokenizer *tokenizer, cJSON *root,
                        const cJSON *settings, struct error *error)
{
    return write_markers(kind, tokenizer, root, settings, error) &&
           fix_mistral_regex(tokenizer, root, settings, error);
}
