/* The rules for a reply's tool calls, written from the same format that the parser reads. */
#pragma once

#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/grammar/spelling.h"

/* Adds a path from `source` to the rule's end for a run of calls of the request's tools. */
bool call_rules_add(struct builder *builder, struct rule *rule, uint32_t source,
                    const struct grammar_request *request);

/* Takes the texts out of the automaton in which the parser might find a call. */
bool call_rules_bar(struct dfa *texts, const struct call_format *format, struct budget *budget);
