#include "coordinator/text/tokenizer/classes.h"

#include <string.h>

#include "coordinator/text/tokenizer/settings.h"

#define END_OF_TEXT "\"<|endoftext|>\""
#define QWEN_TOKENS \
    "{\"unk_token\":" END_OF_TEXT ",\"pad_token\":" END_OF_TEXT ",\"eos_token\":" END_OF_TEXT "}"
#define LLAMA_TOKENS "\"unk_token\":\"<unk>\",\"bos_token\":\"<s>\",\"eos_token\":\"</s>\""
#define ROBERTA_TOKENS \
    "{" LLAMA_TOKENS   \
    ",\"cls_token\":\"<s>\",\"sep_token\":\"</s>\",\"pad_token\":\"<pad>\",\"mask_token\":\"<mask>\"}"

/* Each list ends with NULL. */
static const struct class_row {
    const char *names[4];         /* without "Tokenizer" or "TokenizerFast" */
    const char *usual_types[6];   /* model types that get this class if the folder names none */
    const char *forced_types[14]; /* and those that get it whatever the folder names */
    const char *tokens;           /* JSON */
} classes[CLASS_COUNT] = {
    [CLASS_PLAIN] = {.forced_types = {"glm4_moe", "granite", "granitemoe", "mimo_v2_flash", "minimax_m2",
                                      "ministral", "ministral3", "mistral", "mistral3", "mixtral", "olmo3",
                                      "phi3", "smolvlm"}},
    [CLASS_BERT] = {.names = {"Bert", "DistilBert", "Electra"},
                    .usual_types = {"bert", "distilbert", "electra"},
                    .tokens = "{\"unk_token\":\"[UNK]\",\"cls_token\":\"[CLS]\",\"sep_token\":\"[SEP]\","
                              "\"pad_token\":\"[PAD]\",\"mask_token\":\"[MASK]\"}"},
    [CLASS_ROBERTA] = {.names = {"Roberta"}, .usual_types = {"roberta"}, .tokens = ROBERTA_TOKENS},
    [CLASS_XLM_ROBERTA] = {.names = {"XLMRoberta"}, .usual_types = {"xlm-roberta"}, .tokens = ROBERTA_TOKENS},
    [CLASS_GPT2] = {.names = {"GPT2"},
                    .usual_types = {"gpt2"},
                    .tokens = "{\"unk_token\":" END_OF_TEXT ",\"bos_token\":" END_OF_TEXT
                              ",\"eos_token\":" END_OF_TEXT "}"},
    [CLASS_QWEN2] = {.names = {"Qwen2"},
                     .usual_types = {"qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"},
                     .forced_types = {"qwen2"},
                     .tokens = QWEN_TOKENS},
    [CLASS_QWEN3_5] = {.names = {"Qwen3_5"},
                       .usual_types = {"qwen3_5_text"},
                       .forced_types = {"qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"},
                       .tokens = QWEN_TOKENS},
    [CLASS_GEMMA] = {.names = {"Gemma"}, .usual_types = {"gemma2", "gemma3", "gemma3_text"}},
    [CLASS_LLAMA] = {.names = {"Llama"}, .tokens = "{" LLAMA_TOKENS "}"},
    [CLASS_CODE_LLAMA] = {.names = {"CodeLlama"}, .tokens = "{" LLAMA_TOKENS "}"},
    [CLASS_KIMI] = {.names = {"TikToken"},
                    .usual_types = {"kimi_k2", "kimi_k25"},
                    .tokens = "{\"bos_token\":\"[BOS]\",\"eos_token\":\"[EOS]\"}"},
};

static bool lists(const char *const *list, const char *text, size_t length)
{
    for (; *list; list++)
        if (strlen(*list) == length && memcmp(*list, text, length) == 0)
            return true;
    return false;
}

static enum tokenizer_class find_by_name(const char *name)
{
    const char *suffix = strstr(name, "Tokenizer");
    for (enum tokenizer_class kind = 0; suffix && kind < CLASS_COUNT; kind++)
        if (lists(classes[kind].names, name, (size_t)(suffix - name)))
            return kind;
    return CLASS_PLAIN;
}

static bool names_own_code(const cJSON *settings)
{
    const cJSON *map = json_get(settings, "auto_map");
    return cJSON_IsArray(map) || json_get(map, "AutoTokenizer");
}

enum tokenizer_class tokenizer_class_choose(const cJSON *settings, bool has_json)
{
    const char *type = json_get_string(settings, "model_type");
    const char *name = json_get_string(settings, "tokenizer_class");
    for (enum tokenizer_class kind = 0; type && kind < CLASS_COUNT; kind++) {
        /* The plain class has nothing to read without a tokenizer.json. */
        if (lists(classes[kind].forced_types, type, strlen(type)) && (has_json || kind != CLASS_PLAIN) &&
            !(name && names_own_code(settings)))
            return kind;
        if (!name && lists(classes[kind].usual_types, type, strlen(type)))
            return kind;
    }
    return name ? find_by_name(name) : CLASS_PLAIN;
}

void tokenizer_class_add_tokens(enum tokenizer_class kind, cJSON *settings)
{
    if (classes[kind].tokens)
        tokenizer_settings_add_defaults(settings, classes[kind].tokens);
}
