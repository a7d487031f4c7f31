#include "coordinator/text/grammar/json_rules.h"

#include <stdlib.h>

#include "coordinator/text/grammar/scalars.h"

#define MAX_INDENTATION 40

/* Stands in for a set of JSON types, to mean that the rule accepts the values of the alternative's `enum` or
 * `const`. */
#define LISTED 128

struct wanted_rule {
    unsigned types;
    uint32_t alternative;
};

/* One space, or a line break and its indentation. */
static uint32_t add_space_rule(struct network *network)
{
    struct rule *rule = network_add_rule(network);
    rule->most = MAX_INDENTATION;
    rule_add_bytes(rule, RULE_START, ' ', ' ', RULE_END, false);
    uint32_t line = rule_read(rule, RULE_START, "\n");
    rule_add_bytes(rule, line, ' ', ' ', line, true);
    rule_add_bytes(rule, line, '\t', '\t', line, true);
    rule_add_empty(rule, line, RULE_END);
    return rule->number;
}

uint32_t json_rules_skip_space(struct json_rules *json, struct rule *rule, uint32_t source)
{
    uint32_t target = rule_add_node(rule);
    rule_add_empty(rule, source, target);
    rule_add_call(rule, source, json->space, target, false);
    return target;
}

/* A rule depends only on the clauses that constrain its type, so all unconstrained strings, for example,
 * share one rule. */
static uint32_t rule_for(struct json_rules *json, uint32_t alternative, unsigned types)
{
    struct id_list numbers = {0};
    interner_copy_list(&json->schema.sets, alternative, &numbers);
    size_t kept = 0;
    for (size_t i = 0; i < numbers.count; i++)
        if (types & LISTED || json->schema.clauses.items[numbers.items[i]]->constrained & types)
            numbers.items[kept++] = numbers.items[i];
    numbers.count = kept;
    struct wanted_rule wanted = {types, interner_add_list(&json->schema.sets, &numbers)};
    free(numbers.items);
    uint32_t number = interner_add(&json->wanted, &wanted, sizeof wanted);
    if (number == json->rules.count)
        ARRAY_PUSH(&json->rules, network_add_rule(json->builder->network));
    return json->rules.items[number]->number;
}

static bool add_typed_value(struct json_rules *json, struct rule *rule, uint32_t source,
                            const struct id_list *alternatives, unsigned types, uint32_t target)
{
    static const unsigned groups[] = {TYPE_NULL | TYPE_BOOLEAN, TYPE_NUMBER, TYPE_STRING, TYPE_ARRAY,
                                      TYPE_OBJECT};
    for (size_t i = 0; i < alternatives->count; i++) {
        uint32_t alternative = alternatives->items[i];
        struct clause_list clauses = schema_clauses(&json->schema, alternative);
        unsigned allowed = clauses.types & types;
        bool listed = false;
        for (size_t j = 0; j < clauses.count; j++)
            listed |= clauses.items[j]->keywords[KEY_ENUM] || clauses.items[j]->keywords[KEY_CONST];
        free(clauses.items);
        if (!budget_spend(json->builder->budget, 200 + 8 * clauses.count))
            return false;
        if (listed)
            rule_add_call(rule, source, rule_for(json, alternative, LISTED | allowed), target, true);
        for (size_t j = 0; !listed && j < COUNT_OF(groups); j++)
            if (allowed & groups[j])
                rule_add_call(rule, source, rule_for(json, alternative, allowed & groups[j]), target, true);
    }
    return true;
}

bool json_rules_add_value(struct json_rules *json, struct rule *rule, uint32_t source,
                          const struct id_list *alternatives, uint32_t target)
{
    return add_typed_value(json, rule, source, alternatives, TYPE_ANY, target);
}

bool json_rules_add_string(struct json_rules *json, struct rule *rule, uint32_t source, const struct dfa *dfa,
                           bool counts, uint32_t target)
{
    uint32_t last = rule_add_node(rule);
    rule_add_bytes(rule, last, '"', '"', target, false);
    return spell_texts(json->builder, rule, rule_read(rule, source, "\""), dfa, SPELL_IN_JSON_STRING, counts,
                       last);
}

/* Fills the rule with the automaton's texts, without quotes; each must start with an ASCII character. A rule
 * must read a byte at its start node, so the edges of the automaton's first state are moved there. */
static bool add_bare_texts(struct json_rules *json, struct rule *rule, const struct dfa *dfa)
{
    uint32_t unreached = rule_add_node(rule);
    size_t first = rule->edges.count;
    bool ok = spell_texts(json->builder, rule, unreached, dfa, SPELL_PLAIN, false, RULE_END);
    for (size_t i = first; i < rule->edges.count; i++)
        if (rule->edges.items[i].source == rule->edges.items[first].target)
            rule->edges.items[i].source = RULE_START;
    return ok;
}

static bool add_other_than_strings(struct json_rules *json, struct rule *rule,
                                   const struct value_list *values, struct dfa *dfa)
{
    ARRAY(char *) texts = {0};
    for (size_t i = 0; i < values->count; i++)
        if (!cJSON_IsString(values->items[i])) {
            struct buffer text = {0};
            json_write_value(&text, values->items[i]);
            ARRAY_PUSH(&texts, buffer_release(&text));
        }
    bool ok = dfa_of_texts(dfa, (const char **)texts.items, texts.count, json->builder->budget) &&
              add_bare_texts(json, rule, dfa);
    for (size_t i = 0; i < texts.count; i++)
        free(texts.items[i]);
    free(texts.items);
    return ok;
}

static bool fill_listed(struct json_rules *json, struct rule *rule, const struct clause_list *clauses,
                        struct dfa *dfa)
{
    struct value_list values = {0};
    clauses_list_values(clauses, &values, json->builder->budget);
    bool ok = scalars_filter(&json->schema, clauses, &values) &&
              scalars_listed_strings(&values, dfa, json->builder->budget) &&
              json_rules_add_string(json, rule, RULE_START, dfa, false, RULE_END) &&
              add_other_than_strings(json, rule, &values, dfa);
    free(values.items);
    return ok;
}

static bool fill_array(struct json_rules *json, struct rule *rule, const struct clause_list *clauses)
{
    clauses_count_bounds(clauses, KEY_MIN_ITEMS, &rule->least, &rule->most);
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
        ok = ok && json_rules_add_value(json, rule, item, &alternatives, after);
        rule_add_empty(rule, after, filled);
        before = rule_read(rule, after, ",");
        if (!in_prefix)
            rule_add_empty(rule, json_rules_skip_space(json, rule, before), item);
    }
    free(alternatives.items);
    free(prefixes);
    return ok;
}

static bool fill(struct json_rules *json, struct rule *rule, struct wanted_rule wanted)
{
    struct clause_list clauses = schema_clauses(&json->schema, wanted.alternative);
    clauses.types = wanted.types & TYPE_ANY;
    struct dfa dfa = {0};
    bool ok = true;
    if (wanted.types & LISTED) {
        ok = fill_listed(json, rule, &clauses, &dfa);
    } else if (wanted.types == TYPE_OBJECT) {
        ok = json_rules_fill_object(json, rule, &clauses);
    } else if (wanted.types == TYPE_ARRAY) {
        ok = fill_array(json, rule, &clauses);
    } else if (wanted.types == TYPE_STRING) {
        clauses_count_bounds(&clauses, KEY_MIN_LENGTH, &rule->least, &rule->most);
        ok = scalars_strings(&json->schema, &clauses, &dfa) &&
             json_rules_add_string(json, rule, RULE_START, &dfa, true, RULE_END);
    } else if (wanted.types & TYPE_NUMBER) {
        ok = scalars_numbers(&json->schema, &clauses, &dfa) && add_bare_texts(json, rule, &dfa);
    } else {
        static const char *const words[] = {"null", "true", "false"};
        for (size_t i = 0; i < COUNT_OF(words); i++)
            if (wanted.types & (i == 0 ? TYPE_NULL : TYPE_BOOLEAN))
                rule_add_empty(rule, rule_read(rule, RULE_START, words[i]), RULE_END);
    }
    dfa_free(&dfa);
    free(clauses.items);
    return ok;
}

bool json_rules_add(struct builder *builder, struct rule *rule, uint32_t source, const cJSON *schema,
                    unsigned types, uint32_t target)
{
    struct json_rules json = {
        builder, {.root = schema, .budget = builder->budget}, .space = add_space_rule(builder->network)};
    struct id_list alternatives = {0};
    schema_allow_all(&json.schema, &alternatives);
    bool ok = schema_narrow(&json.schema, &alternatives, schema) &&
              add_typed_value(&json, rule, source, &alternatives, types, target);
    for (uint32_t number = 0; ok && number < json.rules.count; number++) {
        size_t size;
        const struct wanted_rule *wanted = interner_key(&json.wanted, number, &size);
        ok = budget_spend(builder->budget, 400) && fill(&json, json.rules.items[number], *wanted);
    }
    ok = ok && schema_check_one_of(&json.schema);
    free(alternatives.items);
    free(json.rules.items);
    interner_free(&json.wanted);
    schema_free(&json.schema);
    return ok;
}
