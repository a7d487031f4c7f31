#include "coordinator/text/grammar/dfa.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "coordinator/text/grammar/interner.h"

#define NOWHERE UINT32_MAX

void dfa_add_state(struct dfa *dfa, bool accepts)
{
    ARRAY_PUSH(&dfa->states, (struct dfa_state){(uint32_t)dfa->edges.count, 0, accepts});
}

void dfa_add_edge(struct dfa *dfa, uint32_t first, uint32_t last, uint32_t target)
{
    struct dfa_state *state = &dfa->states.items[dfa->states.count - 1];
    struct dfa_edge *previous = state->edge_count ? &dfa->edges.items[dfa->edges.count - 1] : NULL;
    if (previous && previous->target == target && previous->range.last + 1 == first) {
        previous->range.last = last;
        return;
    }
    ARRAY_PUSH(&dfa->edges, (struct dfa_edge){{first, last}, target});
    state->edge_count++;
}

void dfa_free(struct dfa *dfa)
{
    free(dfa->states.items);
    free(dfa->edges.items);
    *dfa = (struct dfa){0};
}

void dfa_of_any_text(struct dfa *dfa)
{
    dfa_free(dfa);
    dfa_add_state(dfa, true);
    dfa_add_edge(dfa, 0, LAST_CODE_POINT, 0);
}

uint32_t packed_next(const char **text)
{
    int32_t code = 0;
    *text += strncmp(*text, "\xC0\x80", 2) == 0 ? 2 : utf8_next(*text, strnlen(*text, 4), &code);
    return code < 0 ? UTF8_REPLACEMENT : (uint32_t)code;
}

static int compare_texts(const void *left, const void *right)
{
    const char *first = *(const char *const *)left;
    const char *second = *(const char *const *)right;
    int order = 0;
    while (order == 0 && *first && *second)
        order = (int)packed_next(&first) - (int)packed_next(&second);
    return order ? order : !*second - !*first;
}

/* A state of the trie: the texts that share their first `offset` bytes. */
struct text_run {
    size_t first;
    size_t end;
    size_t offset;
};

bool dfa_of_texts(struct dfa *dfa, const char **texts, size_t count, struct budget *budget)
{
    dfa_free(dfa);
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += strlen(texts[i]) + 1;
    if (!budget_spend(budget, 16 * bytes))
        return false;
    if (count > 1)
        qsort(texts, count, sizeof *texts, compare_texts);

    ARRAY(struct text_run) runs = {0};
    ARRAY_PUSH(&runs, (struct text_run){0, count, 0});
    for (size_t state = 0; state < runs.count; state++) {
        struct text_run run = runs.items[state];
        size_t next = run.first;
        while (next < run.end && !texts[next][run.offset])
            next++;
        dfa_add_state(dfa, next > run.first);
        while (next < run.end) {
            size_t first = next;
            const char *character = texts[first] + run.offset;
            const char *after = character;
            uint32_t code = packed_next(&after);
            size_t length = (size_t)(after - character);
            while (next < run.end && strncmp(texts[next] + run.offset, character, length) == 0)
                next++;
            dfa_add_edge(dfa, code, code, (uint32_t)runs.count);
            ARRAY_PUSH(&runs, (struct text_run){first, next, run.offset + length});
        }
    }
    free(runs.items);
    return true;
}

/* Walks a state's edges, and the gaps between them, from low code points to high. */
struct edge_cursor {
    const struct dfa *dfa;
    uint32_t next;
    uint32_t end;
};

static struct edge_cursor cursor_at(const struct dfa *dfa, uint32_t state)
{
    if (state == NOWHERE)
        return (struct edge_cursor){dfa, 0, 0};
    const struct dfa_state *from = &dfa->states.items[state];
    return (struct edge_cursor){dfa, from->first_edge, from->first_edge + from->edge_count};
}

/* The state that `code` leads to. Lowers `*last` so that all code points up to it lead there too. */
static uint32_t cursor_follow(struct edge_cursor *cursor, uint32_t code, uint32_t *last)
{
    while (cursor->next < cursor->end && cursor->dfa->edges.items[cursor->next].range.last < code)
        cursor->next++;
    if (cursor->next == cursor->end)
        return NOWHERE;
    const struct dfa_edge *edge = &cursor->dfa->edges.items[cursor->next];
    bool inside = edge->range.first <= code;
    uint32_t limit = inside ? edge->range.last : edge->range.first - 1;
    *last = limit < *last ? limit : *last;
    return inside ? edge->target : NOWHERE;
}

static bool accepts(const struct dfa *dfa, uint32_t state)
{
    return state != NOWHERE && dfa->states.items[state].accepts;
}

/* Which texts a combination keeps. */
enum {
    IN_FIRST_ONLY = 1,
    IN_SECOND_ONLY = 2,
    IN_BOTH = 4,
};

static bool is_kept(unsigned kept, bool first, bool second)
{
    return kept & (first && second ? IN_BOTH : first ? IN_FIRST_ONLY : second ? IN_SECOND_ONLY : 0);
}

static bool combine(struct dfa *dfa, const struct dfa *other, unsigned kept, struct budget *budget)
{
    struct dfa product = {0};
    struct interner pairs = {0};
    interner_add(&pairs, (uint32_t[]){0, 0}, 2 * sizeof(uint32_t));
    bool ok = true;
    for (uint32_t state = 0; ok && state < pairs.keys.count; state++) {
        size_t size;
        const uint32_t *pair = interner_key(&pairs, state, &size);
        dfa_add_state(&product, is_kept(kept, accepts(dfa, pair[0]), accepts(other, pair[1])));
        struct edge_cursor first = cursor_at(dfa, pair[0]);
        struct edge_cursor second = cursor_at(other, pair[1]);
        for (uint32_t code = 0, last; ok && code <= LAST_CODE_POINT; code = last + 1) {
            last = LAST_CODE_POINT;
            uint32_t next[2] = {cursor_follow(&first, code, &last), cursor_follow(&second, code, &last)};
            bool in_first = next[0] != NOWHERE;
            bool in_second = next[1] != NOWHERE;
            if ((in_first && in_second) || is_kept(kept, in_first, in_second))
                dfa_add_edge(&product, code, last, interner_add(&pairs, next, sizeof next));
            ok = budget_spend(budget, 8);
        }
    }
    interner_free(&pairs);
    dfa_free(dfa);
    *dfa = product;
    return ok;
}

bool dfa_intersect(struct dfa *dfa, const struct dfa *other, struct budget *budget)
{
    return combine(dfa, other, IN_BOTH, budget);
}

bool dfa_subtract(struct dfa *dfa, const struct dfa *other, struct budget *budget)
{
    return combine(dfa, other, IN_FIRST_ONLY, budget);
}

bool dfa_unite(struct dfa *dfa, const struct dfa *other, struct budget *budget)
{
    return combine(dfa, other, IN_FIRST_ONLY | IN_SECOND_ONLY | IN_BOTH, budget);
}

bool dfa_matches(const struct dfa *dfa, const char *text)
{
    uint32_t state = 0;
    while (*text && state != NOWHERE) {
        uint32_t code = packed_next(&text);
        struct edge_cursor cursor = cursor_at(dfa, state);
        for (uint32_t end = cursor.end; end - cursor.next > 1;) {
            uint32_t middle = (cursor.next + end) / 2;
            *(dfa->edges.items[middle].range.first <= code ? &cursor.next : &end) = middle;
        }
        state = cursor_follow(&cursor, code, &(uint32_t){code});
    }
    return accepts(dfa, state);
}
