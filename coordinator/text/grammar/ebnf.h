/* Context-free grammars, in the EBNF of llama.cpp and XGrammar (`root ::= ...`) or in Lark's syntax
 * (`start: ...`). The first definition decides which. */
#pragma once

#include "coordinator/text/grammar/spelling.h"

/* Adds a path from `source` to `target` for the texts of the grammar, which is packed like a cJSON string. */
bool ebnf_add(struct builder *builder, struct rule *rule, uint32_t source, const char *text, uint32_t target);

/* Call after `network_finish`. Refuses a rule that can call itself again before a byte is read, which the
 * machine could not follow. */
bool ebnf_check_recursion(const struct network *network, struct budget *budget);
