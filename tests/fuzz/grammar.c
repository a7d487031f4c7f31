/* The input is an object with a `schema`, `regex`, `choice`, `grammar` or `tools`. A random walk through its
 * grammar meets no dead end, and a finished text is valid: JSON, if a schema was asked for. */
#include "coordinator/text/grammar/grammar.h"

#include "coordinator/text/tools/argument_types.h"
#include "tests/fuzz/formats.h"
#include "tests/fuzz/fuzz.h"

#define MOST_STEPS 48
#define MASK_WORDS 16

static struct tokenizer *tokenizer;
static struct grammar_compiler *compiler;

static bool allows(const uint32_t *mask, int32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}

/* Half the time a token that closes something, so that texts end. */
static int32_t draw(const uint32_t *mask, uint64_t bits)
{
    int32_t size = tokenizer_size(tokenizer);
    int32_t closers[] = {tokenizer_end_token(tokenizer), '"', '}', ']'};
    for (size_t i = 0; bits % 2 && i < COUNT_OF(closers); i++)
        if (allows(mask, closers[i]))
            return closers[i];
    int32_t first = (int32_t)((bits >> 1) % (uint64_t)size);
    int32_t skipped = 0;
    while (!allows(mask, (first + skipped) % size))
        CHECK(++skipped < size);
    return (first + skipped) % size;
}

static void walk(struct grammar *grammar, bool gives_json, uint64_t key)
{
    struct grammar_matcher *matcher = grammar_matcher_create(grammar);
    int32_t end = tokenizer_end_token(tokenizer);
    struct buffer text = {0};
    uint32_t mask[MASK_WORDS];
    struct error error;
    for (int step = 0; step < MOST_STEPS && grammar_matcher_fill_mask(matcher, mask, &error); step++) {
        CHECK(allows(mask, end) == grammar_matcher_may_end(matcher));
        int32_t token = draw(mask, random_at(key, step));
        if (token == end) {
            CHECK(!gives_json || fuzz_is_json(&text));
            break;
        }
        int32_t other = (int32_t)(random_at(key + 1, step) % 256);
        CHECK(allows(mask, other) || !grammar_matcher_accept(matcher, other));
        CHECK(grammar_matcher_accept(matcher, token));
        tokenizer_token_bytes(tokenizer, token, &text);
    }
    buffer_free(&text);
    grammar_matcher_free(matcher);
}

/* The API has checked this much before it compiles. */
static bool names_tools(const cJSON *tools)
{
    const cJSON *tool;
    cJSON_ArrayForEach(tool, tools)
    {
        if (!json_get_string(tool, "name"))
            return false;
    }
    return cJSON_IsArray(tools) && tools->child;
}

static bool read_request(const cJSON *root, size_t variant, struct grammar_request *request)
{
    *request = (struct grammar_request){.answer = ANSWER_JSON_SCHEMA, .source = json_get(root, "schema")};
    if (json_get_string(root, "regex"))
        *request = (struct grammar_request){.answer = ANSWER_REGEX, .source = json_get(root, "regex")};
    if (json_get(root, "choice"))
        *request = (struct grammar_request){.answer = ANSWER_CHOICE, .source = json_get(root, "choice")};
    if (json_get(root, "grammar"))
        *request = (struct grammar_request){.answer = ANSWER_GRAMMAR, .source = json_get(root, "grammar")};
    if (names_tools(json_get(root, "tools"))) {
        request->tools = json_get(root, "tools");
        request->answer = request->source ? request->answer : variant % 2 ? ANSWER_NONE : ANSWER_TEXT;
        const struct known_reasoning *reasoning = fuzz_reasoning(variant / 7);
        request->syntax = (struct reply_syntax){.reasoning = {variant % 3, 0, &reasoning->marks},
                                                .text = &reasoning->text,
                                                .calls = fuzz_calls(variant / 2)};
        for (cJSON *tool = request->tools->child; tool; tool = tool->next)
            argument_types_add(tool, json_get(tool, "parameters"));
    }
    return request->source || request->tools;
}

void fuzz_one(const char *data, size_t size)
{
    struct error error;
    if (!tokenizer) {
        CHECK((tokenizer = tokenizer_load(fuzz_model(), &error)));
        CHECK(tokenizer_size(tokenizer) <= 32 * MASK_WORDS);
        compiler = grammar_compiler_create(tokenizer, tokenizer_size(tokenizer),
                                           &(int32_t){tokenizer_end_token(tokenizer)}, 1);
    }
    cJSON *root = json_parse(data, size, &error);
    struct grammar_request request;
    if (read_request(root, size, &request)) {
        struct grammar *grammar = grammar_compile(compiler, &request, &error);
        if (grammar)
            walk(grammar, request.answer == ANSWER_JSON_SCHEMA && !request.tools, size);
        grammar_release(grammar);
    }
    cJSON_Delete(root);
}
