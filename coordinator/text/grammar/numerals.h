/* Automata that accept numbers as text. They compare decimal digits, so they are exact. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "coordinator/text/grammar/dfa.h"

/* Appends a finite number with no exponent, no needless zeros and the fewest digits that read back the
 * same. */
void numeral_write(struct buffer *out, const cJSON *number);

/* Accepts numbers without an exponent, and with so few digits that reading them as doubles keeps their
 * order. */
bool numerals_plain(struct dfa *dfa, bool fractions, struct budget *budget);

/* The next two are correct only for texts in the form that numeral_write gives, or that numerals_plain
 * accepts. */

/* `side` is 1 for the numbers above the bound, and -1 for those below it. */
bool numerals_beyond(struct dfa *dfa, const cJSON *bound, int side, bool inclusive, struct budget *budget);
bool numerals_multiple_of(struct dfa *dfa, const cJSON *factor, struct budget *budget);
