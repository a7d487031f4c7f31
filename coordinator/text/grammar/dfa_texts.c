/* Lists the texts of an automaton that accepts only a few. */
#include <stdlib.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "coordinator/text/grammar/dfa.h"

/* An automaton with a longer text is taken to have many, which also bounds the recursion. */
#define MAX_CHARACTERS 256

/* For each state, how many texts lead from it to acceptance, or `most + 1` if there are more. A loop raises
 * the counts without end, so this returns NULL if they have not settled within MAX_CHARACTERS rounds. */
static size_t *count_texts(const struct dfa *dfa, size_t most, struct budget *budget)
{
    size_t *counts = memory_new(dfa->states.count, sizeof *counts);
    for (int round = 0; round <= MAX_CHARACTERS && counts[0] <= most &&
                        budget_spend(budget, (dfa->states.count + dfa->edges.count) / 4);
         round++) {
        bool changed = false;
        for (size_t i = dfa->states.count; i-- > 0;) {
            const struct dfa_state *state = &dfa->states.items[i];
            size_t count = state->accepts;
            for (uint32_t j = 0; j < state->edge_count; j++) {
                const struct dfa_edge *edge = &dfa->edges.items[state->first_edge + j];
                count += counts[edge->target] * (edge->range.last - edge->range.first + 1);
            }
            count = MIN(count, most + 1);
            changed |= count != counts[i];
            counts[i] = count;
        }
        if (!changed)
            return counts;
    }
    free(counts);
    return NULL;
}

size_t dfa_count_texts(const struct dfa *dfa, size_t most, struct budget *budget)
{
    size_t *counts = count_texts(dfa, most, budget);
    size_t count = counts ? counts[0] : most + 1;
    free(counts);
    return count;
}

struct walk {
    const struct dfa *dfa;
    const size_t *counts;
    struct buffer text;
    struct text_list *texts;
};

/* False at a text that is too long, or has half of a surrogate pair, which UTF-8 cannot spell. */
static bool list_from(struct walk *walk, uint32_t number, int characters)
{
    const struct dfa_state *state = &walk->dfa->states.items[number];
    size_t length = walk->text.length;
    if (state->accepts)
        ARRAY_PUSH(walk->texts, memory_duplicate_string(buffer_text(&walk->text)));
    for (uint32_t i = 0; i < state->edge_count; i++) {
        const struct dfa_edge *edge = &walk->dfa->edges.items[state->first_edge + i];
        for (uint32_t code = edge->range.first; walk->counts[edge->target] > 0 && code <= edge->range.last;
             code++) {
            if (characters == MAX_CHARACTERS || (code >= 0xD800 && code <= 0xDFFF))
                return false;
            if (code == 0)
                buffer_append_string(&walk->text, "\xC0\x80");
            else
                utf8_append(&walk->text, (int32_t)code);
            if (!list_from(walk, edge->target, characters + 1))
                return false;
            buffer_truncate(&walk->text, length);
        }
    }
    return true;
}

bool dfa_list_few_texts(const struct dfa *dfa, size_t most, struct text_list *texts, struct budget *budget)
{
    size_t *counts = count_texts(dfa, most, budget);
    struct walk walk = {.dfa = dfa, .counts = counts, .texts = texts};
    size_t before = texts->count;
    if (counts && !list_from(&walk, 0, 0))
        while (texts->count > before)
            free(texts->items[--texts->count]);
    buffer_free(&walk.text);
    free(counts);
    return budget_spend(budget, 0);
}
