/* Adds the edges that read a format's patterns (tools/pattern.h). A part of a pattern that is a special token
 * of the model is read as that token. */
#pragma once

#include "coordinator/text/grammar/spelling.h"
#include "coordinator/text/tools/pattern.h"

/* Reads the pattern's first `length` bytes, and returns the node after them. `name` and `key` fill their
 * holes, and may be NULL if that part has none. The other holes take any fitting word. */
uint32_t pattern_rules_read_part(struct builder *builder, struct rule *rule, uint32_t source,
                                 const char *pattern, size_t length, const char *name, const char *key);
/* For a whole pattern without a name or a key. */
uint32_t pattern_rules_read(struct builder *builder, struct rule *rule, uint32_t source, const char *pattern);

/* Takes the texts that contain `mark` out of the automaton. An empty mark takes none. */
bool pattern_rules_bar(struct dfa *texts, const char *mark, struct budget *budget);
