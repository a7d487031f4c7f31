/* The strings and numbers that a set of clauses allows. */
#pragma once

#include "coordinator/text/grammar/clause.h"

/* The strings that `pattern` and `format` allow; the caller enforces lengths. */
bool scalars_strings(struct schema *schema, const struct clause_list *clauses, struct dfa *dfa);
/* The texts of the allowed numbers. */
bool scalars_numbers(struct schema *schema, const struct clause_list *clauses, struct dfa *dfa);

/* Keeps the values, from an enum or a const, that the clauses' other keywords allow. */
bool scalars_filter(struct schema *schema, const struct clause_list *clauses, struct value_list *values);
/* The strings among the values. */
bool scalars_listed_strings(const struct value_list *values, struct dfa *dfa, struct budget *budget);

/* Every string that fits one of the alternatives. */
bool scalars_names(struct schema *schema, const struct id_list *alternatives, struct dfa *dfa);
