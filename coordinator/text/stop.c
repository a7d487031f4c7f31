/* Knuth-Morris-Pratt, once per string. */
#include "coordinator/text/stop.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

static size_t extend_match(const struct stop_string *string, size_t matched, char byte)
{
    while (matched > 0 && string->text[matched] != byte)
        matched = string->fallback[matched - 1];
    return matched + (string->text[matched] == byte);
}

static bool has_closer(const struct stop_set *set, const char *text, size_t length)
{
    const char *closer = reasoning_marks_of(set->reasoning)->closer;
    return memmem(text, length, closer, strlen(closer));
}

void stop_set_start_in(struct stop_set *set, struct reasoning_cursor reasoning)
{
    set->reasoning = reasoning;
    for (size_t i = 0; i < set->strings.count; i++) {
        struct stop_string *string = &set->strings.items[i];
        string->has_closer = has_closer(set, string->text, string->length);
    }
}

void stop_set_add(struct stop_set *set, const char *text, size_t length)
{
    struct stop_string string = {memory_duplicate(text, length, 1), length,
                                 memory_new(length, sizeof(size_t)), has_closer(set, text, length)};
    for (size_t i = 1; i < length; i++)
        string.fallback[i] = extend_match(&string, string.fallback[i - 1], text[i]);
    ARRAY_PUSH(&set->strings, string);
}

void stop_set_free(struct stop_set *set)
{
    for (size_t i = 0; i < set->strings.count; i++) {
        free(set->strings.items[i].text);
        free(set->strings.items[i].fallback);
    }
    free(set->strings.items);
    *set = (struct stop_set){0};
}

void stop_scanner_init(struct stop_scanner *scanner, const struct stop_set *set)
{
    *scanner = (struct stop_scanner){.set = set, .reasoning = set->reasoning};
    if (set->strings.count > 0)
        scanner->matched = memory_new(set->strings.count, sizeof(size_t));
}

static bool scan(struct stop_scanner *scanner, const char *text, size_t length, bool is_answer,
                 struct buffer *out)
{
    const struct stop_string *strings = scanner->set->strings.items;
    size_t keep = scanner->held.length;
    size_t found = 0;
    size_t taken = 0;
    for (; taken < length && !found; taken++) {
        keep = 0;
        for (size_t i = 0; i < scanner->set->strings.count; i++) {
            if (!is_answer && !strings[i].has_closer)
                continue;
            size_t matched = scanner->matched[i] =
                extend_match(&strings[i], scanner->matched[i], text[taken]);
            keep = MAX(keep, matched);
            if (matched == strings[i].length && matched > found) {
                found = matched;
                scanner->found = &strings[i];
            }
        }
    }
    buffer_append(&scanner->held, text, taken);
    size_t safe = scanner->held.length - (scanner->set->keep ? 0 : found ? found : keep);
    buffer_append(out, scanner->held.data, safe);
    buffer_consume(&scanner->held, found ? scanner->held.length : safe);
    return found > 0;
}

static bool scan_undecided(struct stop_scanner *scanner, bool is_answer, struct buffer *out)
{
    bool found = scanner->undecided.length > 0 &&
                 scan(scanner, scanner->undecided.data, scanner->undecided.length, is_answer, out);
    buffer_truncate(&scanner->undecided, 0);
    return found;
}

bool stop_scanner_feed(struct stop_scanner *scanner, const char *text, size_t length, struct buffer *out)
{
    if (!scanner->matched) {
        buffer_append(out, text, length);
        return false;
    }
    size_t at = 0;
    for (; at < length && scanner->reasoning.state != REASONING_NONE; at++) {
        bool is_answer = reasoning_advance(&scanner->reasoning, text[at]);
        buffer_append_byte(&scanner->undecided, text[at]);
        if (scanner->reasoning.state != REASONING_OPTIONAL && scan_undecided(scanner, is_answer, out))
            return true;
    }
    return at < length && scan(scanner, text + at, length - at, true, out);
}

void stop_scanner_pass(struct stop_scanner *scanner, const char *text, size_t length, struct buffer *out)
{
    for (size_t i = 0; i < length; i++)
        reasoning_advance(&scanner->reasoning, text[i]);
    buffer_append(out, text, length);
}

bool stop_scanner_flush(struct stop_scanner *scanner, struct buffer *out)
{
    bool found = scan_undecided(scanner, true, out);
    buffer_append(out, scanner->held.data, scanner->held.length);
    buffer_truncate(&scanner->held, 0);
    return found;
}

void stop_scanner_free(struct stop_scanner *scanner)
{
    free(scanner->matched);
    buffer_free(&scanner->held);
    buffer_free(&scanner->undecided);
}
