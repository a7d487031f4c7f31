#include "coordinator/api/infill.h"

#include "coordinator/api/prompt.h"

/* The prompt is: first, one text, second, the other text, last. */
static const struct infill_marks {
    const char *first;
    const char *second;
    const char *last;
    bool suffix_comes_first;
} families[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", false},    /* Qwen, CodeGemma, Granite 4 */
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>", false},          /* StarCoder, Granite 3 */
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", false},    /* DeepSeek */
    {"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", false}, /* GLM */
    {"[SUFFIX]", "[PREFIX]", "", true},                               /* Codestral */
};

/* Chat models end their turns with other tokens than these. */
static const char *const ends[] = {"<|endoftext|>", "<|fim_pad|>", "<fim_pad>",
                                   "<|file_sep|>",  "<file_sep>",  "<|file_separator|>"};

static const struct infill_marks *marks_of(const struct tokenizer *tokenizer)
{
    for (const struct infill_marks *marks = families; marks < families + COUNT_OF(families); marks++)
        if (tokenizer_find(tokenizer, marks->first) >= 0 && tokenizer_find(tokenizer, marks->second) >= 0 &&
            (!*marks->last || tokenizer_find(tokenizer, marks->last) >= 0))
            return marks;
    return NULL;
}

bool infill_add_prompt(struct request *request, const cJSON *prefix, const cJSON *suffix,
                       const cJSON *options, struct error *error)
{
    const struct served_model *model = request->model;
    if (!prompt_require_tokenizer(model, error))
        return false;
    const struct infill_marks *marks = marks_of(model->tokenizer);
    if (!marks)
        return FAIL(error, "suffix needs a model with infill tokens, such as <|fim_prefix|>; leave it out");
    if (!cJSON_IsString(prefix) || !cJSON_IsString(suffix) || request->echo)
        return FAIL(error, "suffix must be a string, and needs a prompt of text and no echo");
    for (size_t i = 0; request->prompts.count == 0 && i < COUNT_OF(ends); i++) {
        int32_t token = tokenizer_find(model->tokenizer, ends[i]);
        if (token >= 0 && token < model->vocabulary_size && !request->generation.ignore_end_tokens)
            ARRAY_PUSH(&request->stop_tokens, token);
    }
    struct buffer text = {0};
    buffer_printf(&text, "%s%s%s%s%s", marks->first,
                  (marks->suffix_comes_first ? suffix : prefix)->valuestring, marks->second,
                  (marks->suffix_comes_first ? prefix : suffix)->valuestring, marks->last);
    bool ok =
        request_add_text(request, &(cJSON){.type = cJSON_String, .valuestring = text.data}, options, error);
    buffer_free(&text);
    /* Each prompt repeats the suffix, so a list of them is not read on past the first that is too long. */
    return ok && (request->prompts.items[request->prompts.count - 1].tokens.count <
                      (size_t)request_context(request) ||
                  FAIL(error, "the prompt and the suffix are too long; " PROMPT_CONTEXT_IS " %d tokens",
                       request_context(request)));
}
