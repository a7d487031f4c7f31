/* Drives grammars for tests/e2e/test_grammar.py: run_grammar TOKENIZER_FOLDER
 *
 * Each line of input is a JSON object with one of `schema`, `regex`, `choice`, `grammar` and `tools`, and is
 * answered by a line with an `error`, or else with:
 *
 *   accepted  for each of `texts`, whether the grammar takes its tokens and may then end
 *   samples   `samples` random texts, or null for one that had not ended after `steps` tokens
 *
 * With `audit`, every mask is compared with what the matcher accepts, token by token. Tools are called
 * in the format of chosen_format.h, and with `required` they must be. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "coordinator/text/grammar/grammar.h"
#include "tests/unit/chosen_format.h"

/* As in a model whose vocabulary is padded. */
#define SPARE_TOKENS 5

struct run {
    const char *folder;
    struct tokenizer *tokenizer;
    struct grammar_compiler *compiler;
    int32_t size;
    int32_t end_token;
    uint32_t *mask;
    uint32_t *previous_mask;
    bool *closes; /* [size] whether the token has a character that ends a JSON value */
    bool audit;
    uint64_t draws;
    struct error error;
};

static bool allows(const struct run *run, int32_t token)
{
    return run->mask[token / 32] >> token % 32 & 1;
}

static bool fill_mask(struct run *run, struct grammar_matcher *matcher)
{
    size_t bytes = DIVIDE_UP((size_t)run->size, 32) * sizeof *run->mask;
    bool kept = grammar_matcher_keeps_mask(matcher);
    memcpy(run->previous_mask, run->mask, bytes);
    if (!grammar_matcher_fill_mask(matcher, run->mask, &run->error))
        return false;
    CHECK(!kept || memcmp(run->previous_mask, run->mask, bytes) == 0);
    CHECK(allows(run, run->end_token) == grammar_matcher_may_end(matcher));
    int32_t allowed = 0;
    for (int32_t word = 0; word < DIVIDE_UP(run->size, 32); word++)
        allowed += __builtin_popcount(run->mask[word]);
    CHECK(allowed > 0);
    CHECK(grammar_matcher_must_end(matcher) == (allowed == 1 && allows(run, run->end_token)));
    for (int32_t token = 0; run->audit && token < run->size; token++) {
        struct grammar_matcher *copy = grammar_matcher_copy(matcher);
        CHECK(grammar_matcher_accept(copy, token) == allows(run, token));
        grammar_matcher_free(copy);
    }
    return true;
}

static bool check_text(struct run *run, struct grammar *grammar, const char *packed, struct buffer *out)
{
    struct buffer text = {0};
    struct token_list tokens = {0};
    json_unpack_text(&text, packed);
    CHECK(tokenizer_encode(run->tokenizer, buffer_text(&text), text.length, false, &tokens, &run->error));
    struct grammar_matcher *matcher = grammar_matcher_create(grammar);
    bool ok = true;
    bool accepted = true;
    for (size_t i = 0; accepted && i < tokens.count && (ok = fill_mask(run, matcher)); i++) {
        accepted = grammar_matcher_accept(matcher, tokens.items[i]);
        CHECK(accepted == allows(run, tokens.items[i]));
    }
    buffer_append_string(out, accepted && grammar_matcher_may_end(matcher) ? "true" : "false");
    grammar_matcher_free(matcher);
    free(tokens.items);
    buffer_free(&text);
    return ok;
}

/* Any allowed token; but now and then one that closes something, so that texts end. */
static int32_t draw(struct run *run)
{
    uint64_t bits = random_at(1, run->draws++);
    bool closing = bits % 4 == 0;
    if (closing && allows(run, run->end_token))
        return run->end_token;
    int32_t chosen = -1;
    uint64_t best = 0;
    for (int32_t word = 0; word < DIVIDE_UP(run->size, 32); word++)
        for (uint32_t rest = run->mask[word]; rest; rest &= rest - 1) {
            int32_t token = 32 * word + __builtin_ctz(rest);
            uint64_t score = random_at(bits, (uint64_t)token) >> 1 | (uint64_t)(closing && run->closes[token])
                                                                         << 63;
            chosen = score >= best ? token : chosen;
            best = MAX(best, score);
        }
    return chosen;
}

static bool sample(struct run *run, struct grammar *grammar, int32_t steps, struct buffer *out)
{
    struct grammar_matcher *matcher = grammar_matcher_create(grammar);
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, run->tokenizer, false, true);
    struct buffer text = {0};
    bool ok = true;
    int32_t token = -1;
    while (steps-- > 0 && (ok = fill_mask(run, matcher)) && (token = draw(run)) != run->end_token) {
        CHECK(grammar_matcher_accept(matcher, token));
        detokenizer_push(&detokenizer, token, &text);
    }
    detokenizer_finish(&detokenizer, &text);
    if (token == run->end_token)
        json_write_bytes(out, text.data, text.length);
    else
        buffer_append_string(out, "null");
    buffer_free(&text);
    detokenizer_free(&detokenizer);
    grammar_matcher_free(matcher);
    return ok;
}

static bool answer(struct run *run, const cJSON *question, struct buffer *out)
{
    struct grammar_request request = {.answer = ANSWER_JSON_SCHEMA, .source = json_get(question, "schema")};
    if (json_get(question, "regex"))
        request = (struct grammar_request){.answer = ANSWER_REGEX, .source = json_get(question, "regex")};
    if (json_get(question, "choice"))
        request = (struct grammar_request){.answer = ANSWER_CHOICE, .source = json_get(question, "choice")};
    if (json_get(question, "grammar"))
        request = (struct grammar_request){.answer = ANSWER_GRAMMAR, .source = json_get(question, "grammar")};
    struct reply_format format;
    if (!choose_format(question, run->folder, run->tokenizer, &format, &run->error))
        return false;
    request.syntax.text = &format.text;
    if (reply_format_reasons(&format))
        request.syntax.reasoning = (struct reasoning_cursor){REASONING_OPTIONAL, 0, &format.reasoning};
    if (json_get(question, "tools")) {
        request.answer = json_get(question, "required") ? ANSWER_NONE : ANSWER_TEXT;
        request.tools = json_get(question, "tools");
        request.syntax.calls = &format.calls;
    }
    int32_t samples = 0;
    int32_t steps = 1000;
    run->audit = cJSON_IsTrue(json_get(question, "audit"));
    CHECK(json_read_int32(question, "samples", 0, INT32_MAX, &samples, &run->error) &&
          json_read_int32(question, "steps", 0, INT32_MAX, &steps, &run->error));
    struct grammar *grammar = grammar_compile(run->compiler, &request, &run->error);
    bool ok = grammar;

    buffer_append_string(out, "{\"accepted\":[");
    for (const cJSON *text = cJSON_GetArrayItem(json_get(question, "texts"), 0); ok && text;
         text = text->next) {
        ok = check_text(run, grammar, text->valuestring, out);
        buffer_append_string(out, text->next ? "," : "");
    }
    buffer_append_string(out, "],\"samples\":[");
    while (ok && samples-- > 0) {
        ok = sample(run, grammar, steps, out);
        buffer_append_string(out, samples > 0 ? "," : "");
    }
    buffer_append_string(out, "]}");
    grammar_release(grammar);
    return ok;
}

static void start(struct run *run)
{
    CHECK((run->tokenizer = tokenizer_load(run->folder, &run->error)));
    run->size = tokenizer_size(run->tokenizer) + SPARE_TOKENS;
    run->end_token = tokenizer_end_token(run->tokenizer);
    run->compiler = grammar_compiler_create(run->tokenizer, run->size, &run->end_token, 1);
    run->mask = memory_new(DIVIDE_UP((size_t)run->size, 32), sizeof *run->mask);
    run->previous_mask = memory_new(DIVIDE_UP((size_t)run->size, 32), sizeof *run->mask);
    run->closes = memory_new((size_t)run->size, sizeof *run->closes);
    for (int32_t token = 0; token < run->size; token++) {
        struct buffer bytes = {0};
        tokenizer_token_bytes(run->tokenizer, token, &bytes);
        run->closes[token] = strpbrk(buffer_text(&bytes), "\"]}@") ||
                             (tokenizer_is_special(run->tokenizer, token) && token != run->end_token);
        buffer_free(&bytes);
    }
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    struct run run = {.folder = arguments[1]};
    start(&run);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        struct buffer out = {0};
        cJSON *question = json_parse(line, (size_t)length, &run.error);
        if (!question || !answer(&run, question, &out)) {
            buffer_truncate(&out, 0);
            buffer_append_string(&out, "{\"error\":");
            json_write_string(&out, run.error.message);
            buffer_append_byte(&out, '}');
        }
        puts(out.data);
        fflush(stdout);
        buffer_free(&out);
        cJSON_Delete(question);
    }
    free(line);
    free(run.mask);
    free(run.previous_mask);
    free(run.closes);
    grammar_compiler_free(run.compiler);
    tokenizer_free(run.tokenizer);
    return 0;
}
