/* Compiles a JSON schema to rules. The rules accept a subset of what the schema allows: properties come in
 * the schema's order, and white space and digits are bounded. */
#pragma once

#include "coordinator/text/grammar/clause.h"
#include "coordinator/text/grammar/spelling.h"

/* Adds a path from node `source` to node `target` for the values of `types` that fit `schema`, which may be
 * NULL. */
bool json_rules_add(struct builder *builder, struct rule *rule, uint32_t source, const cJSON *schema,
                    unsigned types, uint32_t target);

/* The rest is shared with json_object.c. */

struct json_rules {
    struct builder *builder;
    struct schema schema;
    uint32_t space;             /* the rule for white space */
    struct interner wanted;     /* each key is a `wanted_rule` */
    ARRAY(struct rule *) rules; /* one for each key of `wanted`; they are filled in this order */
};

/* Adds a counted call edge for each way to write a value. */
bool json_rules_add_value(struct json_rules *json, struct rule *rule, uint32_t source,
                          const struct id_list *alternatives, uint32_t target);
bool json_rules_add_string(struct json_rules *json, struct rule *rule, uint32_t source, const struct dfa *dfa,
                           bool counts, uint32_t target);
/* Returns the node after optional white space. */
uint32_t json_rules_skip_space(struct json_rules *json, struct rule *rule, uint32_t source);

bool json_rules_fill_object(struct json_rules *json, struct rule *rule, const struct clause_list *clauses);
