/* Deterministic finite automata over code points: the form in which patterns, formats, names and number
 * ranges are combined. A function that fills one frees its old contents; the caller frees it even after a
 * failure. */
#pragma once

#include "base/memory.h"
#include "coordinator/text/grammar/budget.h"
#include "coordinator/text/grammar/charset.h"

struct dfa_edge {
    struct code_range range;
    uint32_t target;
};

struct dfa_state {
    uint32_t first_edge; /* a state's edges are sorted by code point */
    uint32_t edge_count;
    bool accepts;
};

/* State 0 is the start. A state need not lead to an accepting one. */
struct dfa {
    ARRAY(struct dfa_state) states;
    ARRAY(struct dfa_edge) edges;
};

/* Add a state's edges right after the state. */
void dfa_add_state(struct dfa *dfa, bool accepts);
void dfa_add_edge(struct dfa *dfa, uint32_t first, uint32_t last, uint32_t target);
void dfa_free(struct dfa *dfa);

/* Texts in this file are packed like cJSON strings; see base/json.h. */

void dfa_of_any_text(struct dfa *dfa);
/* Sorts `texts`. */
bool dfa_of_texts(struct dfa *dfa, const char **texts, size_t count, struct budget *budget);

bool dfa_intersect(struct dfa *dfa, const struct dfa *other, struct budget *budget);
bool dfa_subtract(struct dfa *dfa, const struct dfa *other, struct budget *budget);
bool dfa_unite(struct dfa *dfa, const struct dfa *other, struct budget *budget);

bool dfa_matches(const struct dfa *dfa, const char *text);

/* Works with ARRAY_PUSH. It owns its texts. */
struct text_list {
    char **items;
    size_t count;
    size_t capacity;
};

/* How many texts the automaton accepts, or `most + 1` if there are more. */
size_t dfa_count_texts(const struct dfa *dfa, size_t most, struct budget *budget);
/* If the automaton accepts at most `most` texts, appends them in order of code point. */
bool dfa_list_few_texts(const struct dfa *dfa, size_t most, struct text_list *texts, struct budget *budget);

/* Returns the first code point of a packed text, and advances past it. */
uint32_t packed_next(const char **text);
