/* Regular expressions run on PCRE2, compiled to machine code where the system allows that. */
#include "coordinator/text/tokenizer/text_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/numbers.h"
#include "coordinator/text/tokenizer/component.h"
#include "coordinator/text/tokenizer/oniguruma.h"

/* Address space, of which only the part in use is ever touched. A repeated group needs some for each turn. */
#define LARGEST_STACK (256 * MIB)
/* Backtracking allowed in one search; enough to go over the whole text several times. */
#define BASE_STEPS 10000000U
#define STEPS_PER_BYTE 32U

static bool compile_translated(struct text_pattern *pattern, struct slice source, struct error *error)
{
    int code;
    PCRE2_SIZE offset;
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    CHECK(context);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    pattern->regex = pcre2_compile((PCRE2_SPTR)source.data, source.length,
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &code, &offset, context);
    pcre2_compile_context_free(context);
    if (!pattern->regex) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(code, reason, sizeof reason);
        return FAIL(error, "%s", (const char *)reason);
    }
    pcre2_jit_compile(pattern->regex, PCRE2_JIT_COMPLETE); /* if this fails, PCRE2 interprets */
    return true;
}

bool text_pattern_compile(struct text_pattern *pattern, const char *source, struct error *error)
{
    struct buffer scratch = {0};
    struct buffer translated = {0};
    bool ok = oniguruma_translate(component_unpack(source, &scratch), &translated, error) &&
              compile_translated(pattern, slice_of(&translated), error);
    if (!ok)
        error_prefix(error, "cannot use the pattern \"%.300s\"", source);
    buffer_free(&scratch);
    buffer_free(&translated);
    return ok;
}

bool text_pattern_read(struct text_pattern *pattern, const cJSON *json, struct error *error)
{
    const char *literal = json_get_string(json_get(json, "pattern"), "String");
    const char *regex = json_get_string(json_get(json, "pattern"), "Regex");
    if (!literal && !regex)
        return FAIL(error, "pattern must be {\"String\": \"...\"} or {\"Regex\": \"...\"}");
    if (!literal || !*literal)
        return text_pattern_compile(pattern, literal ? literal : regex, error);
    json_unpack_text(&pattern->literal, literal);
    return true;
}

void text_pattern_free(struct text_pattern *pattern)
{
    buffer_free(&pattern->literal);
    pcre2_code_free(pattern->regex);
}

void text_matcher_free(struct text_matcher *matcher)
{
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
}

static int run_regex(const struct text_search *search, size_t from)
{
    struct text_matcher *matcher = search->matcher;
    if (!matcher->match) {
        matcher->match = pcre2_match_data_create(1, NULL);
        matcher->context = pcre2_match_context_create(NULL);
        CHECK(matcher->match && matcher->context);
    }
    size_t steps = BASE_STEPS + STEPS_PER_BYTE * search->text.length;
    pcre2_set_match_limit(matcher->context, (uint32_t)MIN(steps, UINT32_MAX));
    int result = pcre2_match(search->pattern->regex, (PCRE2_SPTR)search->text.data, search->text.length, from,
                             PCRE2_NO_UTF_CHECK, matcher->match, matcher->context);
    if (result != PCRE2_ERROR_JIT_STACKLIMIT || matcher->stack)
        return result;
    matcher->stack = pcre2_jit_stack_create(MIB, LARGEST_STACK, NULL);
    pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    return matcher->stack ? run_regex(search, from) : result;
}

static bool next_regex(struct text_search *search, struct error *error)
{
    for (size_t from = search->end;; slice_next(search->text, &from)) {
        int result = run_regex(search, from);
        if (result == PCRE2_ERROR_NOMATCH)
            return false;
        if (result < 0) {
            PCRE2_UCHAR reason[256];
            pcre2_get_error_message(result, reason, sizeof reason);
            search->failed = true;
            return FAIL(error, "the tokenizer's pattern gave up on a run of %zu bytes (%s); shorten the text",
                        search->text.length - from, (const char *)reason);
        }
        /* An empty match straight after another match does not count. */
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(search->matcher->match);
        if (!search->has_matched || bounds[1] > search->end) {
            search->start = bounds[0];
            search->end = bounds[1];
            search->has_matched = true;
            return true;
        }
        if (from == search->text.length)
            return false;
    }
}

bool text_search_next(struct text_search *search, struct error *error)
{
    const struct text_pattern *pattern = search->pattern;
    struct slice text = search->text;
    if (pattern->regex)
        return text.length > 0 && next_regex(search, error);
    if (pattern->is_member) {
        while (search->end < text.length) {
            search->start = search->end;
            if (pattern->is_member(slice_next(text, &search->end)))
                return true;
        }
        return false;
    }
    const char *found = memmem(text.data + search->end, text.length - search->end, pattern->literal.data,
                               pattern->literal.length);
    if (!found)
        return false;
    search->start = (size_t)(found - text.data);
    search->end = search->start + pattern->literal.length;
    return true;
}
