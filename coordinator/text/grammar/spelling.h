/* Adds the edges that read characters as bytes: UTF-8 and, inside a JSON string, its escapes too. */
#pragma once

#include "coordinator/text/grammar/dfa.h"
#include "coordinator/text/grammar/interner.h"
#include "coordinator/text/grammar/network.h"
#include "coordinator/text/grammar/vocabulary.h"

/* What the stages of one compilation share. Set the first three members, and leave the others zero. */
struct builder {
    struct network *network;
    struct budget *budget;
    const struct vocabulary *vocabulary;
    struct id_list argument_nodes; /* for each tool, the node of rule 0 at which its arguments start */
    const char *unnegated;         /* NULL, or a schema's keyword whose opposite was needed, and left out */
    struct interner character_sets;
    struct id_list character_rules; /* for each of those sets, the rule that reads one of its characters */
};

void builder_free(struct builder *builder);

enum spelling {
    SPELL_PLAIN,
    SPELL_IN_JSON_STRING,
};

/* Adds a path from `source` to `target` for each text that the automaton accepts. With `counts`, the rule
 * counts the characters. */
bool spell_texts(struct builder *builder, struct rule *rule, uint32_t source, const struct dfa *dfa,
                 enum spelling spelling, bool counts, uint32_t target);

/* Adds a path for each character of a normalized set. */
bool spell_character(struct builder *builder, struct rule *rule, uint32_t source, const struct charset *set,
                     enum spelling spelling, bool counts, uint32_t target);
