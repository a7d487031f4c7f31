/* Regular expressions run on Oniguruma, as they do in Hugging Face's `tokenizers`, so a pattern means the
 * same in both. Each search has a budget of time and memory that grows with the text. */
#include "coordinator/text/tokenizer/text_pattern.h"

#include <limits.h>
#include <oniguruma.h>
#include <pthread.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "coordinator/text/tokenizer/component.h"

/* Backtracking allowed in one search; enough to go over the whole text several times. */
#define BASE_RETRIES 10000000U
#define RETRIES_PER_BYTE 32U
/* Entries, of 32 bytes, on the stack of places to backtrack to. A repeat adds one for each character that it
 * takes, so a search may have one for each byte of its text, plus this many. */
#define BASE_STACK_ENTRIES (8 * MIB)
/* The parser recurses on the thread's stack, and counts two levels for each nested group. */
#define PARSE_DEPTH 256

/* Oniguruma's own syntax, less its callouts such as (*ERROR). */
static OnigSyntaxType syntax;

static void start_oniguruma(void)
{
    OnigEncoding encodings[] = {ONIG_ENCODING_UTF8};
    CHECK(onig_initialize(encodings, COUNT_OF(encodings)) == ONIG_NORMAL);
    onig_set_parse_depth_limit(PARSE_DEPTH);
    onig_copy_syntax(&syntax, ONIG_SYNTAX_ONIGURUMA);
    syntax.op2 &= ~(ONIG_SYN_OP2_QMARK_BRACE_CALLOUT_CONTENTS | ONIG_SYN_OP2_ASTERISK_CALLOUT_NAME);
}

/* Names that Debian 12's Oniguruma, 6.9.8, reads differently from the later one in `tokenizers`, each with a
 * spelling that has the later meaning in both. */
static const struct respelling {
    const char *name;
    const char *spelling;
    bool only_in_brackets;
} respellings[] = {
    {"\\p{Word}", "\\w", false},
    {"\\P{Word}", "\\W", false},
    {"\\p{^Word}", "\\W", false},
    {"[:punct:]", "[\\p{P}\\p{S}]", true},
    {"[:^punct:]", "[^\\p{P}\\p{S}]", true},
};

static const struct respelling *find_respelling(struct slice rest, bool in_brackets)
{
    for (const struct respelling *row = respellings; row < respellings + COUNT_OF(respellings); row++)
        if ((in_brackets || !row->only_in_brackets) &&
            slice_starts_with(rest, (struct slice){row->name, strlen(row->name)}))
            return row;
    return NULL;
}

/* Copies a pattern with those respellings. Refuses \K, which can move a match's start into the match before
 * it, and \g, which calls a group. Compiling such calls takes time that no budget covers. */
static bool prepare(struct slice source, struct buffer *out, struct error *error)
{
    size_t brackets = 0;
    for (size_t at = 0; at < source.length;) {
        struct slice rest = slice_part(source, at, source.length);
        const struct respelling *respelling = find_respelling(rest, brackets > 0);
        if (respelling) {
            buffer_append_string(out, respelling->spelling);
            at += strlen(respelling->name);
            continue;
        }
        bool is_escape = rest.data[0] == '\\' && rest.length > 1;
        if (is_escape && (rest.data[1] == 'K' || rest.data[1] == 'g'))
            return FAIL(error, "the escape \\%c at byte %zu is not supported", rest.data[1], at);
        brackets += rest.data[0] == '[';
        brackets -= rest.data[0] == ']' && brackets > 0;
        buffer_append(out, rest.data, 1 + is_escape);
        at += 1 + is_escape;
    }
    return true;
}

static bool compile(struct text_pattern *pattern, struct slice source, struct error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_oniguruma);
    const OnigUChar *bytes = (const OnigUChar *)source.data;
    OnigErrorInfo details;
    int result = onig_new(&pattern->regex, bytes, bytes + source.length, ONIG_OPTION_NONE, ONIG_ENCODING_UTF8,
                          &syntax, &details);
    if (result == ONIG_NORMAL)
        return true;
    OnigUChar reason[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(reason, result, &details);
    return FAIL(error, "%s", (const char *)reason);
}

bool text_pattern_compile(struct text_pattern *pattern, const char *source, struct error *error)
{
    struct buffer scratch = {0};
    struct buffer prepared = {0};
    bool ok = prepare(component_unpack(source, &scratch), &prepared, error) &&
              compile(pattern, slice_of(&prepared), error);
    if (!ok)
        error_prefix(error, "cannot use the pattern \"%.300s\"", source);
    buffer_free(&scratch);
    buffer_free(&prepared);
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
    onig_free(pattern->regex);
}

void text_matcher_free(struct text_matcher *matcher)
{
    if (!matcher->match)
        return;
    onig_region_free(matcher->match, true);
    onig_free_match_param(matcher->budgets);
}

/* Returns where the first match at or after `from` starts, ONIG_MISMATCH, or a lower code for an error. */
static int run_regex(const struct text_search *search, size_t from)
{
    struct text_matcher *matcher = search->matcher;
    if (!matcher->match) {
        matcher->match = onig_region_new();
        matcher->budgets = onig_new_match_param();
        CHECK(matcher->match && matcher->budgets);
    }
    size_t length = search->text.length;
    size_t retries = BASE_RETRIES + RETRIES_PER_BYTE * length;
    onig_set_retry_limit_in_match_of_match_param(matcher->budgets, retries);
    onig_set_retry_limit_in_search_of_match_param(matcher->budgets, retries);
    onig_set_match_stack_limit_size_of_match_param(matcher->budgets, (unsigned)(BASE_STACK_ENTRIES + length));
    const OnigUChar *text = (const OnigUChar *)search->text.data;
    return onig_search_with_param(search->pattern->regex, text, text + length, text + from, text + length,
                                  matcher->match, ONIG_OPTION_NONE, matcher->budgets);
}

static bool give_up(struct text_search *search, size_t from, const char *reason, struct error *error)
{
    search->failed = true;
    return FAIL(error, "the tokenizer's pattern gave up on a run of %zu bytes (%s); shorten the text",
                search->text.length - from, reason);
}

static bool next_regex(struct text_search *search, struct error *error)
{
    if (search->text.length > INT_MAX)
        return give_up(search, 0, "its positions are 32 bits wide", error);
    for (size_t from = search->end;; slice_next(search->text, &from)) {
        int result = run_regex(search, from);
        if (result == ONIG_MISMATCH)
            return false;
        if (result < 0) {
            OnigUChar reason[ONIG_MAX_ERROR_MESSAGE_LEN];
            onig_error_code_to_str(reason, result);
            return give_up(search, from, (const char *)reason, error);
        }
        /* An empty match straight after another match does not count. */
        size_t end = (size_t)search->matcher->match->end[0];
        if (!search->has_matched || end > search->end) {
            search->start = (size_t)result;
            search->end = end;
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
