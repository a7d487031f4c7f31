#include "coordinator/text/grammar/spelling.h"

#include <stdlib.h>

#include "base/numbers.h"

#define MAX_PLACES 6

/* A group of a code point's bits that is written as one unit: a byte of UTF-8, or a hex digit of a \u escape.
 * This file calls either a digit. */
struct place {
    int bits;
    int base; /* Added to the bits. A sum below 16 is written as a hex digit, and any other as that byte. */
    const char *before;
};

/* A way to write the code points of `range`, less `offset`, as digits. */
static const struct encoding {
    struct code_range range;
    uint32_t offset;
    bool is_escape;
    struct place places[MAX_PLACES + 1];
} encodings[] = {
    {{0x80, 0x7FF}, 0, false, {{5, 0xC0, ""}, {6, 0x80, ""}}},
    {{0x800, 0xFFFF}, 0, false, {{4, 0xE0, ""}, {6, 0x80, ""}, {6, 0x80, ""}}},
    {{0x10000, LAST_CODE_POINT}, 0, false, {{3, 0xF0, ""}, {6, 0x80, ""}, {6, 0x80, ""}, {6, 0x80, ""}}},
    {{0, 0x1F}, 0, true, {{1, 0, "\\u00"}, {4, 0, ""}}},
    {{0x80, 0xFFFF}, 0, true, {{4, 0, "\\u"}, {4, 0, ""}, {4, 0, ""}, {4, 0, ""}}},
    {{0x10000, LAST_CODE_POINT},
     0x10000,
     true,
     {{2, 8, "\\ud"}, {4, 0, ""}, {4, 0, ""}, {2, 12, "\\ud"}, {4, 0, ""}, {4, 0, ""}}},
};

struct encoder {
    struct rule *rule;
    const struct encoding *encoding;
    struct charset set;
    /* For each place, the node that reads any digits from there on; 0 until that node is needed. */
    uint32_t any_from[MAX_PLACES];
};

static void add_digit(struct rule *rule, uint32_t source, int value, uint32_t target)
{
    int byte = value < 10 ? '0' + value : value < 16 ? 'a' + value - 10 : value;
    rule_add_bytes(rule, source, (uint8_t)byte, (uint8_t)byte, target, false);
    if (value >= 10 && value < 16)
        rule_add_bytes(rule, source, (uint8_t)(byte ^ 0x20), (uint8_t)(byte ^ 0x20), target, false);
}

/* Adds edges for the fixed text before a digit. In a surrogate's "\ud", the d is a hex digit, so it may be in
 * either case. */
static uint32_t read_before(struct rule *rule, uint32_t source, const struct place *place)
{
    for (const char *byte = place->before; *byte; byte++) {
        uint32_t target = rule_add_node(rule);
        add_digit(rule, source, *byte == 'd' ? 0xD : *byte, target);
        source = target;
    }
    return source;
}

static uint32_t any_digits_from(struct encoder *encoder, int index)
{
    const struct place *place = &encoder->encoding->places[index];
    if (place->bits == 0)
        return RULE_END;
    if (!encoder->any_from[index]) {
        uint32_t target = any_digits_from(encoder, index + 1);
        encoder->any_from[index] = rule_add_node(encoder->rule);
        uint32_t source = read_before(encoder->rule, encoder->any_from[index], place);
        for (int digit = 0; digit < 1 << place->bits; digit++)
            add_digit(encoder->rule, source, place->base + digit, target);
    }
    return encoder->any_from[index];
}

/* Adds the digits from `index` on, for the block of code points that starts at `first`. No range before
 * `range` reaches that block. */
static void encode(struct encoder *encoder, uint32_t source, int index, uint32_t first,
                   const struct code_range *range)
{
    const struct place *place = &encoder->encoding->places[index];
    const struct code_range *end = encoder->set.items + encoder->set.count;
    uint32_t size = 1;
    for (const struct place *later = place + 1; later->bits; later++)
        size <<= later->bits;
    source = read_before(encoder->rule, source, place);
    for (int digit = 0; digit < 1 << place->bits; digit++, first += size) {
        while (range < end && range->last < first)
            range++;
        if (range == end || range->first >= first + size)
            continue;
        bool whole = range->first <= first && range->last >= first + size - 1;
        uint32_t target = whole ? any_digits_from(encoder, index + 1) : rule_add_node(encoder->rule);
        add_digit(encoder->rule, source, place->base + digit, target);
        if (!whole)
            encode(encoder, target, index + 1, first, range);
    }
}

static void add_encoding(struct rule *rule, const struct encoding *encoding, const struct charset *set)
{
    static const struct code_range around_surrogates[] = {{0, 0xD7FF}, {0xE000, LAST_CODE_POINT}};
    struct encoder encoder = {.rule = rule, .encoding = encoding};
    for (size_t side = 0; side < COUNT_OF(around_surrogates); side++)
        for (size_t i = 0; i < set->count; i++) {
            uint32_t first = MAX(set->items[i].first, encoding->range.first);
            uint32_t last = MIN(set->items[i].last, encoding->range.last);
            first = MAX(first, around_surrogates[side].first);
            last = MIN(last, around_surrogates[side].last);
            if (first <= last)
                charset_add(&encoder.set, first, last);
        }
    if (encoder.set.count > 0)
        encode(&encoder, RULE_START, 0, encoding->offset, encoder.set.items);
    free(encoder.set.items);
}

static void add_short_escapes(struct rule *rule, const struct charset *set)
{
    static const uint8_t escapes[][2] = {{'"', '"'},  {'\\', '\\'}, {'\b', 'b'}, {'\f', 'f'},
                                         {'\n', 'n'}, {'\r', 'r'},  {'\t', 't'}};
    uint32_t escaped = rule_read(rule, RULE_START, "\\");
    for (size_t i = 0; i < COUNT_OF(escapes); i++)
        if (charset_has(set, escapes[i][0]))
            rule_add_bytes(rule, escaped, escapes[i][1], escapes[i][1], RULE_END, false);
}

/* Finds or makes the rule that reads one character of `set`, whose characters all take several bytes to
 * write. */
static bool character_rule(struct builder *builder, const struct charset *set, enum spelling spelling,
                           uint32_t *number)
{
    struct id_list key = {0};
    ARRAY_PUSH(&key, spelling);
    for (size_t i = 0; i < set->count; i++)
        id_list_append(&key, (uint32_t[]){set->items[i].first, set->items[i].last}, 2);
    uint32_t known = interner_add_list(&builder->character_sets, &key);
    free(key.items);
    if (known == builder->character_rules.count) {
        struct rule *rule = network_add_rule(builder->network);
        ARRAY_PUSH(&builder->character_rules, rule->number);
        for (size_t i = 0; i < COUNT_OF(encodings); i++)
            if (spelling == SPELL_IN_JSON_STRING || !encodings[i].is_escape)
                add_encoding(rule, &encodings[i], set);
        if (spelling == SPELL_IN_JSON_STRING)
            add_short_escapes(rule, set);
        builder->budget->left -= 400 + 16 * (int64_t)rule->edges.count;
    }
    *number = builder->character_rules.items[known];
    return budget_spend(builder->budget, 0);
}

bool spell_character(struct builder *builder, struct rule *rule, uint32_t source, const struct charset *set,
                     enum spelling spelling, bool counts, uint32_t target)
{
    struct charset longer = {0};
    size_t work = 16;
    for (size_t i = 0; i < set->count; i++, work += 4) {
        uint32_t code = set->items[i].first;
        for (; code <= set->items[i].last && code < 0x80; code++, work++)
            if (spelling == SPELL_IN_JSON_STRING && (code < 0x20 || code == '"' || code == '\\'))
                charset_add(&longer, code, code);
            else
                rule_add_bytes(rule, source, (uint8_t)code, (uint8_t)code, target, counts);
        if (code <= set->items[i].last)
            charset_add(&longer, code, set->items[i].last);
    }
    uint32_t callee;
    bool ok = budget_spend(builder->budget, work);
    if (ok && longer.count > 0 && (ok = character_rule(builder, &longer, spelling, &callee)))
        rule_add_call(rule, source, callee, target, counts);
    free(longer.items);
    return ok;
}

static int compare_edges(const void *left, const void *right)
{
    const struct dfa_edge *first = left;
    const struct dfa_edge *second = right;
    if (first->target != second->target)
        return first->target < second->target ? -1 : 1;
    return (int)first->range.first - (int)second->range.first;
}

bool spell_texts(struct builder *builder, struct rule *rule, uint32_t source, const struct dfa *dfa,
                 enum spelling spelling, bool counts, uint32_t target)
{
    uint32_t base = rule->node_count;
    rule->node_count += (uint32_t)dfa->states.count;
    rule_add_empty(rule, source, base);
    struct dfa_edge *edges = memory_duplicate(dfa->edges.items, dfa->edges.count, sizeof *edges);
    struct charset set = {0};
    bool ok = true;
    for (uint32_t number = 0; ok && number < dfa->states.count; number++) {
        const struct dfa_state *state = &dfa->states.items[number];
        struct dfa_edge *own = edges + state->first_edge;
        qsort(own, state->edge_count, sizeof *own, compare_edges);
        for (uint32_t i = 0; ok && i < state->edge_count; i++) {
            ARRAY_PUSH(&set, own[i].range);
            if (i + 1 < state->edge_count && own[i + 1].target == own[i].target)
                continue;
            ok = spell_character(builder, rule, base + number, &set, spelling, counts, base + own[i].target);
            set.count = 0;
        }
        if (state->accepts)
            rule_add_empty(rule, base + number, target);
    }
    free(set.items);
    free(edges);
    return ok;
}

void builder_free(struct builder *builder)
{
    interner_free(&builder->character_sets);
    free(builder->character_rules.items);
    free(builder->argument_nodes.items);
}
