#include "coordinator/text/grammar/json_rules.h"

#include <stdlib.h>

#include "coordinator/text/grammar/pattern_rules.h"
#include "coordinator/text/grammar/scalars.h"

#define MAX_INDENTATION 40

struct wanted_rule {
    unsigned form;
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
static uint32_t rule_for(struct json_rules *json, uint32_t alternative, unsigned form)
{
    struct id_list numbers = {0};
    interner_copy_list(&json->schema.sets, alternative, &numbers);
    size_t kept = 0;
    for (size_t i = 0; i < numbers.count; i++)
        if (form & FORM_LISTED || json->schema.clauses.items[numbers.items[i]]->constrained & form)
            numbers.items[kept++] = numbers.items[i];
    numbers.count = kept;
    struct wanted_rule wanted = {form, interner_add_list(&json->schema.sets, &numbers)};
    free(numbers.items);
    uint32_t number = interner_add(&json->wanted, &wanted, sizeof wanted);
    if (number == json->rules.count)
        ARRAY_PUSH(&json->rules, network_add_rule(json->builder->network));
    return json->rules.items[number]->number;
}

bool json_rules_add_value(struct json_rules *json, struct rule *rule, uint32_t source,
                          const struct id_list *alternatives, unsigned form, uint32_t target)
{
    unsigned flags = form & ~(unsigned)TYPE_ANY;
    static const unsigned groups[] = {TYPE_NULL | TYPE_BOOLEAN, TYPE_NUMBER, TYPE_STRING, TYPE_ARRAY,
                                      TYPE_OBJECT};
    for (size_t i = 0; i < alternatives->count; i++) {
        uint32_t alternative = alternatives->items[i];
        struct clause_list clauses = schema_clauses(&json->schema, alternative);
        unsigned allowed = clauses.types & form;
        bool listed = false;
        for (size_t j = 0; j < clauses.count; j++)
            listed |= clauses.items[j]->keywords[KEY_ENUM] || clauses.items[j]->keywords[KEY_CONST];
        free(clauses.items);
        if (!budget_spend(json->builder->budget, 200 + 8 * clauses.count))
            return false;
        if (listed && allowed)
            rule_add_call(rule, source, rule_for(json, alternative, FORM_LISTED | flags | allowed), target,
                          true);
        for (size_t j = 0; !listed && j < COUNT_OF(groups); j++)
            if (allowed & groups[j])
                rule_add_call(rule, source, rule_for(json, alternative, flags | (allowed & groups[j])),
                              target, true);
    }
    return true;
}

bool json_rules_add_string(struct json_rules *json, struct rule *rule, uint32_t source, struct dfa *dfa,
                           bool counts, uint32_t target)
{
    if (json_rules_has_quote_marks(json)) {
        const char *quote = json->format->quote;
        uint32_t opened = pattern_rules_read(json->builder, rule, source, quote);
        uint32_t written = rule_add_node(rule);
        rule_add_empty(rule, pattern_rules_read(json->builder, rule, written, quote), target);
        return pattern_rules_bar(dfa, quote, json->builder->budget) &&
               spell_texts(json->builder, rule, opened, dfa, SPELL_PLAIN, counts, written);
    }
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

static bool fill_strings(struct json_rules *json, struct rule *rule, unsigned form, struct dfa *dfa,
                         bool counts)
{
    return form & FORM_TAGGED
               ? json_rules_add_tagged_string(json, rule, dfa, form >> FORM_OTHER_TYPES_SHIFT, counts)
               : json_rules_add_string(json, rule, RULE_START, dfa, counts, RULE_END);
}

static bool fill_listed(struct json_rules *json, struct rule *rule, const struct clause_list *clauses,
                        unsigned form, struct dfa *dfa)
{
    struct budget *budget = json->builder->budget;
    if (form & FORM_ARGUMENTS)
        return FAIL(budget->error, "in this model's calls, enum and const cannot stand for all the arguments "
                                   "together; put them in properties");
    struct value_list values = {0};
    clauses_list_values(clauses, &values, budget);
    bool ok = scalars_filter(&json->schema, clauses, &values) &&
              scalars_listed_strings(&values, dfa, budget) && fill_strings(json, rule, form, dfa, false) &&
              scalars_listed_others(&values, form & FORM_CANONICAL, dfa, budget) &&
              add_bare_texts(json, rule, dfa);
    free(values.items);
    return ok;
}

static bool fill(struct json_rules *json, struct rule *rule, struct wanted_rule wanted)
{
    struct clause_list clauses = schema_clauses(&json->schema, wanted.alternative);
    unsigned types = clauses.types = wanted.form & TYPE_ANY;
    bool canonical = wanted.form & FORM_CANONICAL;
    rule->is_not_json = wanted.form & (FORM_ARGUMENTS | FORM_TAGGED) || json_rules_has_quote_marks(json);
    struct dfa dfa = {0};
    bool ok = true;
    if (wanted.form & FORM_LISTED) {
        ok = fill_listed(json, rule, &clauses, wanted.form, &dfa);
    } else if (types == TYPE_OBJECT) {
        ok = json_rules_fill_object(json, rule, &clauses, wanted.form & FORM_ARGUMENTS);
    } else if (types == TYPE_ARRAY) {
        ok = json_rules_fill_array(json, rule, &clauses);
    } else if (types == TYPE_STRING) {
        clauses_count_bounds(&clauses, KEY_MIN_LENGTH, &rule->least, &rule->most);
        ok = scalars_strings(&json->schema, &clauses, &dfa) &&
             fill_strings(json, rule, wanted.form, &dfa, true);
    } else if (types & TYPE_NUMBER) {
        ok = scalars_numbers(&json->schema, &clauses, canonical, &dfa) && add_bare_texts(json, rule, &dfa);
    } else { /* templates print Python's words in calls that are not JSON, so their models write them */
        ok = scalars_words(types, json->format && !canonical, &dfa, json->builder->budget) &&
             add_bare_texts(json, rule, &dfa);
    }
    dfa_free(&dfa);
    free(clauses.items);
    return ok;
}

/* `json` needs only its builder, and the format and the tool if it has them. */
static bool add_root(struct json_rules json, struct rule *rule, uint32_t source, const cJSON *schema,
                     unsigned form, uint32_t target)
{
    struct builder *builder = json.builder;
    json.schema = (struct schema){.root = schema, .budget = builder->budget};
    json.space = add_space_rule(builder->network);
    struct id_list alternatives = {0};
    schema_allow_all(&json.schema, &alternatives);
    bool ok = schema_narrow(&json.schema, &alternatives, schema) &&
              json_rules_add_value(&json, rule, source, &alternatives, form, target);
    for (uint32_t number = 0; ok && number < json.rules.count; number++) {
        size_t size;
        const struct wanted_rule *wanted = interner_key(&json.wanted, number, &size);
        ok = budget_spend(builder->budget, 400) && fill(&json, json.rules.items[number], *wanted);
    }
    builder->unnegated = builder->unnegated ? builder->unnegated : json.schema.unnegated;
    free(alternatives.items);
    free(json.rules.items);
    interner_free(&json.wanted);
    schema_free(&json.schema);
    return ok;
}

bool json_rules_add(struct builder *builder, struct rule *rule, uint32_t source, const cJSON *schema,
                    unsigned types, uint32_t target)
{
    return add_root((struct json_rules){.builder = builder}, rule, source, schema, types, target);
}

bool json_rules_add_arguments(struct builder *builder, struct rule *rule, uint32_t source,
                              const struct call_format *format, const cJSON *tool, uint32_t target)
{
    const cJSON *schema = json_get(tool, "parameters");
    if (format->style == ARGUMENTS_IN_OBJECT || format->style == ARGUMENTS_JSON)
        return json_rules_add(builder, rule, source, schema, TYPE_OBJECT, target);
    return add_root((struct json_rules){.builder = builder, .format = format, .tool = tool}, rule, source,
                    schema, TYPE_OBJECT | FORM_ARGUMENTS, target);
}
