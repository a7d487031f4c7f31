/* Compiles a JSON schema to rules. The rules accept a subset of what the schema allows: properties come in
 * the schema's order, and white space and digits are bounded. */
#pragma once

#include "coordinator/text/grammar/clause.h"
#include "coordinator/text/grammar/spelling.h"
#include "coordinator/text/tools/formats.h"

/* Adds a path from node `source` to node `target` for the values of `types` that fit `schema`, which may be
 * NULL. */
bool json_rules_add(struct builder *builder, struct rule *rule, uint32_t source, const cJSON *schema,
                    unsigned types, uint32_t target);

/* Adds a path for the arguments of a call, as the format writes them. They fit the tool's `parameters`, or
 * are any object if it has none. */
bool json_rules_add_arguments(struct builder *builder, struct rule *rule, uint32_t source,
                              const struct call_format *format, const cJSON *tool, uint32_t target);

/* The rest is shared with json_object.c, json_array.c and json_arguments.c. */

struct json_rules {
    struct builder *builder;
    struct schema schema;
    /* NULL, or a format whose arguments are tagged values or literals, with the tool whose they are. */
    const struct call_format *format;
    const cJSON *tool;
    uint32_t space;             /* the rule for white space */
    struct interner wanted;     /* each key is a `wanted_rule` */
    ARRAY(struct rule *) rules; /* one for each key of `wanted`; they are filled in this order */
};

/* Whether strings stand between marks and names are bare, at every depth. */
static inline bool json_rules_has_quote_marks(const struct json_rules *json)
{
    return json->format && *json->format->quote;
}

/* A value's form is a set of JSON types, and any of these. */
enum {
    FORM_LISTED = 1 << 7,    /* one of the values of the alternative's `enum` or `const` */
    FORM_CANONICAL = 1 << 8, /* equal numbers and words have equal texts */
    FORM_ARGUMENTS = 1 << 9, /* an object that is written as a call's arguments */
    FORM_TAGGED = 1 << 10,   /* a string between tags */
    /* From this bit on, the types that a string between tags must not look like. */
    FORM_OTHER_TYPES_SHIFT = 16,
};

/* Adds a counted call edge for each way to write a value. */
bool json_rules_add_value(struct json_rules *json, struct rule *rule, uint32_t source,
                          const struct id_list *alternatives, unsigned form, uint32_t target);
/* May narrow the automaton. */
bool json_rules_add_string(struct json_rules *json, struct rule *rule, uint32_t source, struct dfa *dfa,
                           bool counts, uint32_t target);
/* Returns the node after optional white space. */
uint32_t json_rules_skip_space(struct json_rules *json, struct rule *rule, uint32_t source);

bool json_rules_fill_object(struct json_rules *json, struct rule *rule, const struct clause_list *clauses,
                            bool as_arguments);
bool json_rules_fill_array(struct json_rules *json, struct rule *rule, const struct clause_list *clauses);

struct argument {
    const char *name;        /* or NULL, and then */
    const struct dfa *names; /* the names that it may have */
    const struct id_list *alternatives;
};

bool json_rules_add_argument(struct json_rules *json, struct rule *rule, uint32_t source,
                             const struct argument *argument, uint32_t target);
/* Fills the rule with those of the texts that the parser reads back as the same string. */
bool json_rules_add_tagged_string(struct json_rules *json, struct rule *rule, struct dfa *texts,
                                  unsigned other_types, bool counts);
bool json_rules_narrow_to_bare_names(struct json_rules *json, struct dfa *names);
