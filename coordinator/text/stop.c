/* Knuth-Morris-Pratt, once per string. */
#include "coordinator/text/stop.h"

#include <stdlib.h>

#include "common/numbers.h"

static size_t extend_match(const struct stop_string *string, size_t matched, char byte)
{
    while (matched > 0 && string->text[matched] != byte)
        matched = string->fallback[matched - 1];
    return matched + (string->text[matched] == byte);
}

void stop_set_add(struct stop_set *set, const char *text, size_t length)
{
    struct stop_string string = {memory_duplicate(text, length, 1), length,
                                 memory_new(length, sizeof(size_t))};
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
    *scanner = (struct stop_scanner){.set = set, .matched = memory_new(set->strings.count, sizeof(size_t))};
}

bool stop_scanner_feed(struct stop_scanner *scanner, const char *text, size_t length, struct buffer *out)
{
    const struct stop_string *strings = scanner->set->strings.items;
    size_t keep = scanner->held.length;
    size_t found = 0;
    size_t taken = 0;
    for (; taken < length && !found; taken++) {
        keep = 0;
        for (size_t i = 0; i < scanner->set->strings.count; i++) {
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

void stop_scanner_flush(struct stop_scanner *scanner, struct buffer *out)
{
    buffer_append(out, scanner->held.data, scanner->held.length);
    buffer_truncate(&scanner->held, 0);
}

void stop_scanner_free(struct stop_scanner *scanner)
{
    free(scanner->matched);
    buffer_free(&scanner->held);
}
