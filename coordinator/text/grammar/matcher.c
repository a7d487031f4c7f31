/* Computes token masks, by walking the vocabulary's tries through the machine, and caches them for each
 * state. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/numbers.h"
#include "coordinator/text/grammar/internal.h"
#include "coordinator/text/grammar/repeats.h"

/* A grammar's cached states and masks are discarded when they have grown by this much. */
#define CACHE_BYTES (16 * MIB)
/* A limit on the work of building new states, kept as a token bucket: a matcher may spend a few tens of
 * milliseconds at once, and about two milliseconds per token in the long run. */
#define MAX_CREDIT 6000000
#define CREDIT_PER_TOKEN 300000
/* A limit on the names that a matcher remembers, since each of their bytes takes a node. */
#define MAX_NAME_BYTES (256 * KIB)

/* Results that are not states. STATE_MIXED: different characters lead to different states. STATE_UNREACHED:
 * no token has the bytes of these characters. */
#define STATE_MIXED (STATE_UNKNOWN - 1)
#define STATE_UNREACHED (STATE_UNKNOWN - 2)

struct state_notes {
    uint32_t after_plain; /* the state that any plain character leads to */
    bool has_mask;
    bool dense;               /* what is stored is a mask, and not a list of tokens */
    uint8_t plain_characters; /* with a list, the mask also has the plain tokens up to this length */
    uint32_t first;           /* in `stored` */
    uint32_t count;
};

struct grammar_matcher {
    struct grammar *grammar;
    uint32_t state;
    struct written_names names; /* stays empty unless the grammar has open names */
    bool has_moved;             /* to where another mask may hold, since its last mask */
    int64_t credit;
    LIST_ENTRY(grammar_matcher) all;
};

static struct grammar_matcher *create_at(struct grammar *grammar, uint32_t state)
{
    struct grammar_matcher *matcher = memory_new(1, sizeof *matcher);
    *matcher =
        (struct grammar_matcher){.grammar = grammar, .state = state, .has_moved = true, .credit = MAX_CREDIT};
    grammar->references++;
    LIST_INSERT_HEAD(&grammar->matchers, matcher, all);
    return matcher;
}

struct grammar_matcher *grammar_matcher_create(struct grammar *grammar)
{
    return create_at(grammar, grammar->machine.start);
}

struct grammar_matcher *grammar_matcher_copy(const struct grammar_matcher *matcher)
{
    struct grammar_matcher *copy = create_at(matcher->grammar, matcher->state);
    copy->names = written_names_copy(&matcher->names);
    return copy;
}

void grammar_matcher_move_to(struct grammar_matcher *matcher, const struct grammar_matcher *other)
{
    written_names_free(&matcher->names);
    matcher->names = written_names_copy(&other->names);
    matcher->state = other->state;
    matcher->has_moved = other->has_moved;
}

void grammar_matcher_free(struct grammar_matcher *matcher)
{
    if (!matcher)
        return;
    LIST_REMOVE(matcher, all);
    grammar_release(matcher->grammar);
    written_names_free(&matcher->names);
    free(matcher);
}

bool grammar_matcher_may_end(const struct grammar_matcher *matcher)
{
    return machine_may_end(&matcher->grammar->machine, matcher->state);
}

bool grammar_matcher_must_end(const struct grammar_matcher *matcher)
{
    return machine_must_end(&matcher->grammar->machine, matcher->state);
}

static bool accept_names(struct grammar_matcher *matcher, uint32_t token)
{
    struct grammar *grammar = matcher->grammar;
    struct written_names *names = &matcher->names;
    struct name_cursor before = names->cursor;
    if (!repeats_accept(&grammar->machine, grammar->vocabulary, names, matcher->state, token))
        return false;
    matcher->has_moved |= names->cursor.node != before.node || names->cursor.version != before.version;
    return true;
}

bool grammar_matcher_accept(struct grammar_matcher *matcher, int32_t token)
{
    const struct vocabulary *vocabulary = matcher->grammar->vocabulary;
    if (token < 0 || token >= vocabulary->size)
        return false;
    const uint32_t *offsets = vocabulary->offsets + token;
    if (offsets[0] == offsets[1])
        return vocabulary_is_end_token(vocabulary, token) && grammar_matcher_may_end(matcher);
    uint32_t state = matcher->state;
    for (uint32_t at = offsets[0]; at < offsets[1] && state != STATE_DEAD; at++)
        state = machine_step(&matcher->grammar->machine, state, (uint8_t)vocabulary->bytes.data[at]);
    if (state == STATE_DEAD ||
        (matcher->grammar->network.open_names != NAMES_NONE && !accept_names(matcher, (uint32_t)token)))
        return false;
    matcher->has_moved |= state != matcher->state;
    matcher->state = state;
    matcher->credit = MIN(matcher->credit + CREDIT_PER_TOKEN, MAX_CREDIT);
    return true;
}

bool grammar_matcher_keeps_mask(const struct grammar_matcher *matcher)
{
    return !matcher->has_moved;
}

/* Valid until the next call. */
static struct state_notes *notes_of(struct grammar *grammar, uint32_t state)
{
    while (grammar->notes.count <= state)
        ARRAY_PUSH(&grammar->notes, (struct state_notes){.after_plain = STATE_UNKNOWN});
    return &grammar->notes.items[state];
}

static uint32_t common_state(uint32_t first, uint32_t second)
{
    return first == STATE_UNREACHED || first == second ? second
           : second == STATE_UNREACHED                 ? first
                                                       : STATE_MIXED;
}

/* The state reached by the characters whose bytes lie in `ranges`, a list that ends with zeros. */
static uint32_t after_form(struct grammar *grammar, uint32_t state, const uint8_t (*ranges)[2])
{
    if (!ranges[0][0] || state == STATE_DEAD)
        return state;
    uint32_t common = STATE_UNREACHED;
    uint32_t previous = STATE_UNKNOWN;
    for (int byte = ranges[0][0]; byte <= ranges[0][1] && common != STATE_MIXED; byte++) {
        if (!grammar->vocabulary->usable[byte] || !is_plain_ascii(byte))
            continue;
        uint32_t next = machine_step(&grammar->machine, state, (uint8_t)byte);
        uint32_t last = next == previous ? common : after_form(grammar, next, ranges + 1);
        common = last == STATE_UNREACHED ? STATE_MIXED : common_state(common, last);
        previous = next;
    }
    return common;
}

static uint32_t after_plain_character(struct grammar *grammar, uint32_t state)
{
    static const uint8_t forms[][5][2] = {
        {{0x20, 0x7F}},
        {{0xC2, 0xDF}, {0x80, 0xBF}},
        {{0xE0, 0xE0}, {0xA0, 0xBF}, {0x80, 0xBF}},
        {{0xE1, 0xEC}, {0x80, 0xBF}, {0x80, 0xBF}},
        {{0xED, 0xED}, {0x80, 0x9F}, {0x80, 0xBF}},
        {{0xEE, 0xEF}, {0x80, 0xBF}, {0x80, 0xBF}},
        {{0xF0, 0xF0}, {0x90, 0xBF}, {0x80, 0xBF}, {0x80, 0xBF}},
        {{0xF1, 0xF3}, {0x80, 0xBF}, {0x80, 0xBF}, {0x80, 0xBF}},
        {{0xF4, 0xF4}, {0x80, 0x8F}, {0x80, 0xBF}, {0x80, 0xBF}},
    };
    if (notes_of(grammar, state)->after_plain == STATE_UNKNOWN) {
        uint32_t common = STATE_UNREACHED;
        for (size_t i = 0; i < COUNT_OF(forms) && common != STATE_MIXED; i++)
            common = common_state(common, after_form(grammar, state, forms[i]));
        if (grammar->machine.credit < 0) /* some of the steps may have been given up */
            return STATE_MIXED;
        notes_of(grammar, state)->after_plain = common == STATE_UNREACHED ? STATE_MIXED : common;
    }
    return notes_of(grammar, state)->after_plain;
}

/* Returns n if the state allows every plain token of up to n characters and no longer one, so that a
 * precomputed mask covers them. Returns -1 if there is no such n. */
static int plain_reach(struct grammar *grammar, uint32_t state)
{
    for (int characters = 0; characters < MAX_PLAIN_CHARACTERS; characters++) {
        state = after_plain_character(grammar, state);
        if (state == STATE_MIXED || grammar->machine.credit < 0)
            return -1;
        if (state == STATE_DEAD)
            return characters;
    }
    return MAX_PLAIN_CHARACTERS;
}

/* Appends the trie's tokens that fit. */
static bool walk(struct machine *machine, uint32_t state, const struct trie *trie, struct id_list *out)
{
    uint32_t states[MAX_TOKEN_BYTES + 1];
    states[0] = state;
    ARRAY_RESERVE(out, out->count + trie->tokens.count);
    const struct trie_node *end = trie->nodes.items + trie->nodes.count - 1;
    for (const struct trie_node *node = trie->nodes.items; node < end && machine->credit >= 0;) {
        /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): a node's parent comes before it */
        uint32_t next = states[node->depth + 1] = machine_step(machine, states[node->depth], node->byte);
        if (next == STATE_DEAD) {
            node = trie->nodes.items + node->after;
            continue;
        }
        for (uint32_t i = node[0].first_token; i < node[1].first_token; i++)
            out->items[out->count++] = trie->tokens.items[i];
        node++;
    }
    return machine->credit >= 0;
}

static void write_mask(const struct grammar *grammar, const struct state_notes *notes, uint32_t *mask)
{
    size_t words = grammar->vocabulary->mask_words;
    const uint32_t *stored = grammar->stored.items + notes->first;
    memcpy(mask, notes->dense ? stored : grammar->vocabulary->plain_masks + notes->plain_characters * words,
           words * sizeof *mask);
    for (uint32_t i = 0; !notes->dense && i < notes->count; i++)
        mask_allow(mask, stored[i]);
}

static bool compute_mask(struct grammar *grammar, uint32_t state, uint32_t *mask)
{
    const struct vocabulary *vocabulary = grammar->vocabulary;
    struct id_list *stored = &grammar->stored;
    size_t first = stored->count;
    int reach = plain_reach(grammar, state);
    if ((reach < 0 && !walk(&grammar->machine, state, &vocabulary->plain, stored)) ||
        !walk(&grammar->machine, state, &vocabulary->others, stored)) {
        stored->count = first;
        return false;
    }
    if (machine_may_end(&grammar->machine, state))
        id_list_append(stored, vocabulary->end_tokens.items, vocabulary->end_tokens.count);

    struct state_notes *notes = notes_of(grammar, state);
    *notes =
        (struct state_notes){notes->after_plain, .has_mask = true, .plain_characters = (uint8_t)MAX(reach, 0),
                             .first = (uint32_t)first, .count = (uint32_t)(stored->count - first)};
    write_mask(grammar, notes, mask);
    if (notes->count > vocabulary->mask_words / 2) {
        notes->dense = true;
        stored->count = first;
        id_list_append(stored, mask, vocabulary->mask_words);
    }
    return true;
}

static void forget_if_full(struct grammar *grammar)
{
    size_t bytes = machine_bytes(&grammar->machine) + grammar->stored.count * sizeof *grammar->stored.items;
    if (bytes < grammar->kept_bytes + CACHE_BYTES)
        return;
    struct id_list states = {0};
    for (struct grammar_matcher *matcher = LIST_FIRST(&grammar->matchers); matcher;
         matcher = LIST_NEXT(matcher, all))
        ARRAY_PUSH(&states, matcher->state);
    machine_keep_only(&grammar->machine, states.items, states.count);
    struct grammar_matcher *matcher = LIST_FIRST(&grammar->matchers);
    for (size_t i = 0; i < states.count; i++, matcher = LIST_NEXT(matcher, all)) {
        matcher->state = states.items[i];
        matcher->names.cursor.version = ++matcher->names.versions; /* its notes name the old states */
    }
    free(states.items);
    grammar->notes.count = grammar->stored.count = 0;
    grammar->kept_bytes = machine_bytes(&grammar->machine);
}

/* The mask of the matcher's state, which is the same for all matchers in it. */
static bool fill_state_mask(struct grammar_matcher *matcher, uint32_t *mask)
{
    struct grammar *grammar = matcher->grammar;
    const struct state_notes *notes = notes_of(grammar, matcher->state);
    if (notes->has_mask) {
        write_mask(grammar, notes, mask);
        return true;
    }
    forget_if_full(grammar);
    grammar->machine.credit = matcher->credit;
    bool ok = compute_mask(grammar, matcher->state, mask);
    matcher->credit = grammar->machine.credit;
    return ok;
}

static bool bar_repeats(struct grammar_matcher *matcher, uint32_t *mask, struct error *error)
{
    struct grammar *grammar = matcher->grammar;
    if (matcher->names.nodes.count > MAX_NAME_BYTES)
        return FAIL(
            error,
            "the property names and unique items of the reply's unfinished values take over %s; lower "
            "max_tokens, or set maxProperties or maxItems",
            size_text(MAX_NAME_BYTES).text);
    grammar->machine.credit = matcher->credit;
    repeats_narrow(&grammar->machine, grammar->vocabulary, &matcher->names, matcher->state, mask);
    matcher->credit = grammar->machine.credit;
    return matcher->credit >= 0 ||
           FAIL(error, "finding a property name or a unique item that is not yet used takes too long; allow "
                       "more of them, or set maxProperties or maxItems");
}

bool grammar_matcher_fill_mask(struct grammar_matcher *matcher, uint32_t *mask, struct error *error)
{
    matcher->has_moved = false;
    if (!fill_state_mask(matcher, mask))
        return FAIL(error, "too many of the schema's alternatives fit the same text; make them differ "
                           "sooner, or use fewer");
    return matcher->grammar->network.open_names == NAMES_NONE || bar_repeats(matcher, mask, error);
}
