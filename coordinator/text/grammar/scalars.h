/* The strings and numbers that a set of clauses allows. */
#pragma once

#include "coordinator/text/grammar/clause.h"

/* The strings that `pattern` and `format` allow; the caller enforces lengths. */
bool scalars_strings(struct schema *schema, const struct clause_list *clauses, struct dfa *dfa);
/* The texts of the allowed numbers. If `canonical`, each number has only one. */
bool scalars_numbers(struct schema *schema, const struct clause_list *clauses, bool canonical,
                     struct dfa *dfa);
/* null, true and false, as far as `types` has them. */
bool scalars_words(unsigned types, bool in_python_too, struct dfa *dfa, struct budget *budget);

/* Keeps the values, from an enum or a const, that the clauses' other keywords allow. */
bool scalars_filter(struct schema *schema, const struct clause_list *clauses, struct value_list *values);
/* The strings among the values. */
bool scalars_listed_strings(const struct value_list *values, struct dfa *dfa, struct budget *budget);
/* The JSON texts of the others. */
bool scalars_listed_others(const struct value_list *values, bool canonical, struct dfa *dfa,
                           struct budget *budget);

/* The canonical text of every number, boolean and null that fits one of the alternatives. */
bool scalars_other_than_strings(struct schema *schema, const struct id_list *alternatives, struct dfa *dfa);
/* Every string that fits one of the alternatives. */
bool scalars_names(struct schema *schema, const struct id_list *alternatives, struct dfa *dfa);
