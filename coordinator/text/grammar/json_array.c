/* The rule for an array. No automaton can keep items from repeating, so for uniqueItems the rule only gives
 * each value one spelling, and repeats.c does the rest. */
#include <stdlib.h>

#include "coordinator/text/grammar/json_rules.h"
#include "coordinator/text/grammar/scalars.h"

#define SCALAR_TYPES (TYPE_ANY & ~(unsigned)(TYPE_ARRAY | TYPE_OBJECT))

/* Whether there are `count` different scalars. */
static bool has_enough_values(struct json_rules *json, const struct id_list *alternatives, size_t count,
                              bool *enough)
{
    struct budget *budget = json->builder->budget;
    struct dfa strings = {0};
    struct dfa others = {0};
    bool ok = scalars_names(&json->schema, alternatives, &strings) &&
              scalars_other_than_strings(&json->schema, alternatives, &others);
    *enough =
        ok && dfa_count_texts(&strings, count, budget) + dfa_count_texts(&others, count, budget) >= count;
    dfa_free(&strings);
    dfa_free(&others);
    return ok && budget_spend(budget, 0);
}

/* `alternatives` are those of an item. */
static bool check_unique(struct json_rules *json, const struct rule *rule, const struct id_list *alternatives,
                         bool has_prefix)
{
    struct error *error = json->builder->budget->error;
    unsigned types = 0;
    for (size_t i = 0; i < alternatives->count; i++) {
        struct clause_list clauses = schema_clauses(&json->schema, alternatives->items[i]);
        types |= clauses.types;
        free(clauses.items);
    }
    if (has_prefix || (types && !(types & SCALAR_TYPES)))
        return FAIL(error,
                    "uniqueItems is supported only for strings, numbers, booleans and null, and without "
                    "prefixItems; leave it out, and check for it afterwards");
    if (json_rules_has_quote_marks(json))
        return FAIL(error, "uniqueItems cannot be enforced in this model's calls; leave it out");
    bool enough = true;
    return (rule->least < 2 || has_enough_values(json, alternatives, rule->least, &enough)) &&
           (enough ||
            FAIL(error, "minItems is %u, and uniqueItems leaves too few values for that", rule->least));
}

static const struct clause *asks_for_unique_items(const struct clause_list *clauses)
{
    for (size_t i = 0; i < clauses->count; i++)
        if (cJSON_IsTrue(clauses->items[i]->keywords[KEY_UNIQUE_ITEMS]))
            return clauses->items[i];
    return NULL;
}

bool json_rules_fill_array(struct json_rules *json, struct rule *rule, const struct clause_list *clauses)
{
    clauses_count_bounds(clauses, KEY_MIN_ITEMS, &rule->least, &rule->most);
    const struct clause *unique = rule->most > 1 ? asks_for_unique_items(clauses) : NULL;
    rule->has_unique_items = unique;
    if (unique)
        json->builder->network->open_names = NAMES_LIMITED;
    uint32_t opened = rule_read(rule, RULE_START, "[");
    uint32_t filled = rule_add_node(rule);
    rule_add_bytes(rule, opened, ']', ']', RULE_END, false);
    rule_add_bytes(rule, json_rules_skip_space(json, rule, filled), ']', ']', RULE_END, false);

    const cJSON **prefixes = memory_new(clauses->count, sizeof *prefixes);
    for (size_t i = 0; i < clauses->count; i++)
        prefixes[i] = cJSON_GetArrayItem(clauses->items[i]->keywords[KEY_PREFIX_ITEMS], 0);
    struct id_list alternatives = {0};
    bool ok = true;
    bool in_prefix = true;
    for (uint32_t before = opened; ok && in_prefix;) {
        in_prefix = false;
        schema_allow_all(&json->schema, &alternatives);
        for (size_t i = 0; ok && i < clauses->count; i++) {
            in_prefix |= prefixes[i] != NULL;
            ok = schema_narrow(&json->schema, &alternatives,
                               prefixes[i] ? prefixes[i] : clauses->items[i]->keywords[KEY_ITEMS]);
            prefixes[i] = prefixes[i] ? prefixes[i]->next : NULL;
        }
        uint32_t item = json_rules_skip_space(json, rule, before);
        uint32_t after = rule_add_node(rule);
        ok = ok &&
             (!unique || check_unique(json, rule, &alternatives, in_prefix) ||
              schema_blame(&json->schema, unique)) &&
             json_rules_add_value(json, rule, item, &alternatives,
                                  unique ? SCALAR_TYPES | FORM_CANONICAL : TYPE_ANY, after);
        rule_add_empty(rule, after, filled);
        before = rule_read(rule, after, ",");
        if (!in_prefix)
            rule_add_empty(rule, json_rules_skip_space(json, rule, before), item);
    }
    free(alternatives.items);
    free(prefixes);
    return ok;
}
