#include "coordinator/text/tools/syntax.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#define QUESTION "{\"role\": \"user\", \"content\": \"?\"}"
#define SAMPLE_CALL "\"name\": \"sample_tool\""

const struct call_marks *call_marks_of(enum call_format format)
{
    static const struct call_marks marks[] = {
        [CALLS_NONE] = {"", "", NULL, "", "", ""},
        [CALLS_HERMES] = {"<tool_call>", "\n", NULL, "\n", "</tool_call>", "arguments"},
        [CALLS_LLAMA3] = {"<|python_tag|>", "", ";", "", "", "parameters"},
        [CALLS_MISTRAL] = {"[TOOL_CALLS]", "[", ",", "", "]", "arguments"},
    };
    return &marks[format];
}

/* Leaves `out` empty if the template refuses the conversation. */
static void render(const struct chat_template *template, const char *variables, struct buffer *out)
{
    struct error ignored;
    cJSON *parsed = json_parse(variables, strlen(variables), &ignored);
    CHECK(parsed);
    buffer_truncate(out, 0);
    chat_template_render(template, parsed, out, &ignored);
    cJSON_Delete(parsed);
}

static enum call_format detect_calls(const struct chat_template *template, struct buffer *text)
{
    render(template,
           "{\"messages\": [" QUESTION
           ", {\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"id\": "
           "\"abcdefghi\", \"type\": \"function\", \"function\": {" SAMPLE_CALL
           ", \"arguments\": {\"a\": 1}}}]}], "
           "\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"other\", \"description\": \"\", "
           "\"parameters\": {\"type\": \"object\", \"properties\": {}, \"required\": []}}}]}",
           text);
    const char *call = strstr(buffer_text(text), "{" SAMPLE_CALL);
    if (!call)
        return CALLS_NONE;
    static const enum call_format with_openers[] = {CALLS_HERMES, CALLS_MISTRAL};
    for (size_t i = 0; i < COUNT_OF(with_openers); i++) {
        enum call_format format = with_openers[i];
        const char *opener = call_marks_of(format)->opener;
        for (const char *at = text->data; (at = strstr(at, opener));) {
            at += strlen(opener);
            if (at + strspn(at, " \n[") == call)
                return format;
        }
    }
    static const char llama_call[] = "{" SAMPLE_CALL ", \"parameters\"";
    return strncmp(call, llama_call, strlen(llama_call)) == 0 ? CALLS_LLAMA3 : CALLS_NONE;
}

/* -1 unless the text is one token. */
static int32_t token_of(const struct tokenizer *tokenizer, const char *text)
{
    struct token_list tokens = {0};
    struct error ignored;
    int32_t token = -1;
    tokenizer_encode(tokenizer, text, strlen(text), false, &tokens, &ignored);
    for (size_t i = 0; i < tokens.count; i++) { /* some tokenizers put a space first */
        struct buffer bytes = {0};
        tokenizer_token_bytes(tokenizer, tokens.items[i], &bytes);
        token = strcmp(buffer_text(&bytes), text) == 0 ? tokens.items[i] : token;
        buffer_free(&bytes);
    }
    free(tokens.items);
    return token;
}

static bool detect_reasoning(const struct chat_template *template, struct buffer *text)
{
    render(template,
           "{\"messages\": [" QUESTION
           ", {\"role\": \"assistant\", \"content\": \"!\", \"reasoning\": \"hm\"}]}",
           text);
    if (strstr(buffer_text(text), REASONING_OPENER))
        return true;
    render(template, "{\"messages\": [" QUESTION "], \"add_generation_prompt\": true}", text);
    return strstr(buffer_text(text), REASONING_OPENER);
}

struct reply_syntax reply_syntax_detect(const struct chat_template *template,
                                        const struct tokenizer *tokenizer)
{
    struct reply_syntax syntax = {0};
    if (!template || !tokenizer)
        return syntax;
    struct buffer text = {0};
    syntax.calls = detect_calls(template, &text);
    if (token_of(tokenizer, REASONING_CLOSER) >= 0 || detect_reasoning(template, &text))
        syntax.reasoning = REASONING_OPTIONAL;
    buffer_free(&text);
    return syntax;
}

static bool is_special(const struct tokenizer *tokenizer, const char *mark)
{
    int32_t token = token_of(tokenizer, mark);
    return token >= 0 && tokenizer_is_special(tokenizer, token);
}

bool reply_syntax_needs_special_tokens(const struct reply_syntax *syntax, const struct tokenizer *tokenizer)
{
    /* Llama's calls are recognized without their opener. */
    return (syntax->reasoning != REASONING_NONE && is_special(tokenizer, REASONING_CLOSER)) ||
           (syntax->calls != CALLS_NONE && syntax->calls != CALLS_LLAMA3 &&
            is_special(tokenizer, call_marks_of(syntax->calls)->opener));
}
