#include "coordinator/text/grammar/pattern_rules.h"

#include <ctype.h>

#include "coordinator/text/grammar/regex.h"
#include "coordinator/text/grammar/vocabulary.h"

#define MAX_ID_BYTES 40
#define MAX_INDEX_DIGITS 4

/* Reads from 1 to `most` bytes. `ranges` has the first and the last byte of each allowed range. */
static uint32_t read_word(struct rule *rule, uint32_t source, const char *ranges, int most)
{
    uint32_t end = rule_add_node(rule);
    while (most-- > 0) {
        uint32_t next = rule_add_node(rule);
        for (const char *range = ranges; *range; range += 2)
            rule_add_bytes(rule, source, (uint8_t)range[0], (uint8_t)range[1], next, false);
        rule_add_empty(rule, next, end);
        source = next;
    }
    return end;
}

static uint32_t read_type(struct rule *rule, uint32_t source)
{
    static const char *const names[] = {"null", "boolean", "integer", "number", "array", "object"};
    uint32_t end = rule_add_node(rule);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        rule_add_empty(rule, rule_read(rule, source, names[i]), end);
    return end;
}

uint32_t pattern_rules_read_part(struct builder *builder, struct rule *rule, uint32_t source,
                                 const char *pattern, size_t length, const char *name, const char *key)
{
    size_t edges = rule->edges.count;
    for (size_t at = 0; at < length;) {
        size_t special = vocabulary_special_at(builder->vocabulary, pattern + at, length - at);
        char byte = pattern[at];
        if (special > 0) {
            struct buffer token = {0};
            buffer_printf(&token, "%s%.*s%s", SPECIAL_MARK, (int)special, pattern + at, SPECIAL_MARK);
            source = rule_read(rule, source, token.data);
            buffer_free(&token);
        } else if (byte == *HOLE_NAME || byte == *HOLE_KEY) {
            source = rule_read(rule, source, byte == *HOLE_NAME ? name : key);
        } else if (byte == *HOLE_ID) {
            source = read_word(rule, source, "09AZ__az--", MAX_ID_BYTES);
        } else if (byte == *HOLE_INDEX) {
            source = read_word(rule, source, "09", MAX_INDEX_DIGITS);
        } else {
            source =
                byte == *HOLE_TYPE ? read_type(rule, source) : rule_read(rule, source, (char[]){byte, 0});
        }
        at += special > 0 ? special : 1;
    }
    builder->budget->left -= 16 * (int64_t)(rule->edges.count - edges);
    return source;
}

uint32_t pattern_rules_read(struct builder *builder, struct rule *rule, uint32_t source, const char *pattern)
{
    return pattern_rules_read_part(builder, rule, source, pattern, strlen(pattern), "", "");
}

bool pattern_rules_bar(struct dfa *texts, const char *mark, struct budget *budget)
{
    if (!*mark)
        return true;
    struct buffer regex = {0};
    for (const char *byte = mark; *byte; byte++) {
        if ((unsigned char)*byte < 0x80 && !isalnum((unsigned char)*byte))
            buffer_printf(&regex, "\\x%02x", (unsigned)*byte);
        else
            buffer_append_byte(&regex, *byte);
    }
    struct dfa marked = {0};
    bool ok = regex_compile(&marked, regex.data, REGEX_ANYWHERE, REGEX_WIDE, budget) &&
              dfa_subtract(texts, &marked, budget);
    dfa_free(&marked);
    buffer_free(&regex);
    return ok;
}
