/* The rule for an object: its named properties in order, and then any others. */
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "coordinator/text/grammar/json_rules.h"
#include "coordinator/text/grammar/pattern_rules.h"
#include "coordinator/text/grammar/scalars.h"

/* Unlisted property names are grouped by which patterns they match, which gives up to 2 to this power
 * groups. */
#define MAX_NAME_PATTERNS 6
/* If a pattern allows at most this many names, they are listed one by one. */
#define MAX_LISTED_NAMES 1024

struct object {
    struct json_rules *json;
    struct rule *rule;
    const struct clause_list *clauses;
    bool as_arguments;     /* it has no braces, and its members are as the format of calls writes them */
    struct interner known; /* the names, with their NUL */
    ARRAY(const char *) names;
    ARRAY(bool) required; /* for each name */
    size_t required_count;
    struct dfa allowed_names;
    struct value_list enum_names; /* what the enums and constants of propertyNames list */
    struct text_list own_names;   /* the memory of names that no schema spells out */
    /* A "kind" of unlisted name is the set of patterns that it matches, with a bit for each pattern. The
     * kinds from `first_kind` up to, but not including, `end_kind` may be generated. */
    unsigned first_kind;
    unsigned end_kind;
    struct id_list alternatives; /* of the value at hand */
};

static bool add_name(struct object *object, const char *name, bool required)
{
    uint32_t number = interner_add(&object->known, name, strlen(name) + 1);
    if (number == object->names.count) {
        ARRAY_PUSH(&object->names, name);
        ARRAY_PUSH(&object->required, false);
    }
    object->required_count += required && !object->required.items[number];
    object->required.items[number] |= required;
    return budget_spend(object->json->builder->budget, 100 + 16 * strlen(name));
}

static bool find_names(struct object *object)
{
    struct schema *schema = &object->json->schema;
    const struct clause_list *clauses = object->clauses;
    bool ok = true;
    for (size_t i = 0; i < clauses->count; i++)
        for (size_t j = 0; ok && j < clauses->items[i]->property_schemas.count; j++)
            ok = add_name(object, clauses->items[i]->property_schemas.items[j]->string, false);
    schema_allow_all(schema, &object->alternatives);
    for (size_t i = 0; ok && i < clauses->count; i++) {
        ok = schema_narrow(schema, &object->alternatives, clauses->items[i]->keywords[KEY_PROPERTY_NAMES]);
        for (size_t j = 0; ok && j < clauses->items[i]->required.count; j++)
            ok = add_name(object, clauses->items[i]->required.items[j], true);
    }
    for (size_t i = 0; ok && i < object->alternatives.count; i++) {
        struct clause_list names = schema_clauses(schema, object->alternatives.items[i]);
        names.types &= TYPE_STRING;
        clauses_list_values(&names, &object->enum_names, schema->budget);
        free(names.items);
    }
    return ok && scalars_names(schema, &object->alternatives, &object->allowed_names);
}

static bool add_value(struct object *object, uint32_t after_name, uint32_t target)
{
    struct rule *rule = object->rule;
    uint32_t value = rule_read_optional(rule, rule_read(rule, after_name, ":"), " ");
    return json_rules_add_value(object->json, rule, value, &object->alternatives, TYPE_ANY, target);
}

static bool add_named_member(struct object *object, uint32_t source, const char *name, uint32_t target)
{
    if (!dfa_matches(&object->allowed_names, name))
        return true;
    struct json_rules *json = object->json;
    if (!schema_of_property(&json->schema, object->clauses, name, &object->alternatives))
        return false;
    if (object->as_arguments)
        return json_rules_add_argument(json, object->rule, source,
                                       &(struct argument){name, NULL, &object->alternatives}, target);
    struct buffer quoted = {0};
    if (json_rules_has_quote_marks(json) && *name && !strpbrk(name, WHITE_SPACE "\"'<>()[]{},:\xC0"))
        buffer_append_string(&quoted, name);
    else
        json_write_value(&quoted, &(cJSON){.type = cJSON_String, .valuestring = (char *)name});
    bool ok = add_value(object, rule_read(object->rule, source, quoted.data), target);
    buffer_free(&quoted);
    return ok;
}

/* Sets `names` to the unlisted names that match exactly the patterns whose bits are in `matched`, and
 * `object->alternatives` to what their values may be. */
static bool find_other_names(struct object *object, unsigned matched, struct dfa *names)
{
    struct schema *schema = &object->json->schema;
    struct budget *budget = schema->budget;
    dfa_of_any_text(names);
    schema_allow_all(schema, &object->alternatives);
    bool ok = true;
    for (size_t i = 0; ok && i < object->clauses->count; i++) {
        const struct clause *clause = object->clauses->items[i];
        if (!(matched & ((1U << clause->patterns.count) - 1)))
            ok = schema_narrow(schema, &object->alternatives, clause->keywords[KEY_ADDITIONAL_PROPERTIES]);
        for (size_t j = 0; ok && j < clause->patterns.count; j++, matched >>= 1) {
            const struct name_pattern *pattern = &clause->patterns.items[j];
            ok = matched & 1 ? dfa_intersect(names, &pattern->narrow, budget) &&
                                   schema_narrow(schema, &object->alternatives, pattern->schema)
                             : dfa_subtract(names, &pattern->wide, budget);
        }
    }
    if (!ok || object->alternatives.count == 0)
        return ok && dfa_of_texts(names, NULL, 0, budget);
    struct dfa named = {0};
    const char **texts = memory_duplicate(object->names.items, object->names.count, sizeof *texts);
    ok = dfa_of_texts(&named, texts, object->names.count, budget) && dfa_subtract(names, &named, budget) &&
         dfa_intersect(names, &object->allowed_names, budget);
    free(texts);
    dfa_free(&named);
    return ok;
}

/* Decides whether names that match no pattern may be generated. If the schema describes its properties, they
 * may only where `additionalProperties` or `minProperties` asks for them, though the schema would allow
 * them. */
static bool choose_kinds(struct object *object)
{
    size_t patterns = 0;
    bool described = false;
    bool invited = object->rule->least > object->names.count;
    bool forbidden = false;
    for (size_t i = 0; i < object->clauses->count; i++) {
        const struct clause *clause = object->clauses->items[i];
        patterns += clause->patterns.count;
        described |= clause->keywords[KEY_PROPERTIES] || clause->patterns.count > 0;
        invited |= clause->keywords[KEY_ADDITIONAL_PROPERTIES] != NULL;
        forbidden |= cJSON_IsFalse(clause->keywords[KEY_ADDITIONAL_PROPERTIES]);
    }
    if (patterns > MAX_NAME_PATTERNS)
        return FAIL(object->json->schema.budget->error,
                    "patternProperties gives one object %zu patterns; the limit is %d", patterns,
                    MAX_NAME_PATTERNS);
    object->first_kind = !forbidden && (invited || !described) ? 0 : 1;
    object->end_kind = 1U << patterns;
    return true;
}

/* The names of an enum, and of a pattern that allows only a few, are added to the list. The rule then reads
 * each at most once, and knows how many are left for minProperties. */
static bool list_other_names(struct object *object)
{
    struct budget *budget = object->json->schema.budget;
    struct dfa names = {0};
    bool ok = true;
    for (unsigned kind = object->first_kind; ok && kind < object->end_kind; kind++) {
        ok = find_other_names(object, kind, &names);
        for (size_t i = 0; ok && i < object->enum_names.count; i++) {
            const char *name = object->enum_names.items[i]->valuestring;
            ok = dfa_matches(&names, name) ? add_name(object, name, false)
                                           : budget_spend(budget, strlen(name));
        }
        size_t first = object->own_names.count;
        ok = ok && dfa_list_few_texts(&names, MAX_LISTED_NAMES, &object->own_names, budget);
        for (size_t i = first; ok && i < object->own_names.count; i++)
            ok = add_name(object, object->own_names.items[i], false);
    }
    dfa_free(&names);
    return ok;
}

static bool accepts_any(const struct dfa *dfa)
{
    for (size_t i = 0; i < dfa->states.count; i++)
        if (dfa->states.items[i].accepts)
            return true;
    return false;
}

/* The rule reads these names any number of times, and leaves it to repeats.c that each is new. So there must
 * be enough of them for minProperties. */
static bool allow_open_names(struct object *object, const struct dfa *names)
{
    struct builder *builder = object->json->builder;
    size_t least = object->rule->least;
    if (object->rule
            ->is_not_json) /* repeats.c does not see these names, and the last of two equal ones counts */
        return least <= MAX(object->required_count, 1) ||
               FAIL(builder->budget->error,
                    "minProperties is %zu, which cannot be enforced in this model's "
                    "calls for names that are not listed; lower it, or list the names in required",
                    least);
    bool limited = object->end_kind > 1;
    for (size_t i = 0; i < object->clauses->count; i++)
        limited |= object->clauses->items[i]->keywords[KEY_PROPERTY_NAMES] != NULL;
    if (builder->network->open_names != NAMES_LIMITED)
        builder->network->open_names = limited ? NAMES_LIMITED : NAMES_ANY;
    return least <= object->required_count + 1 ||
           dfa_count_texts(names, least, builder->budget) >= least - object->required_count ||
           FAIL(builder->budget->error,
                "minProperties is %zu, and a pattern allows too few names for that; lower it, or list the "
                "names in properties",
                least);
}

static bool add_open_member(struct object *object, uint32_t source, struct dfa *names, uint32_t target)
{
    struct json_rules *json = object->json;
    struct rule *rule = object->rule;
    if (object->as_arguments)
        return json_rules_add_argument(json, rule, source,
                                       &(struct argument){NULL, names, &object->alternatives}, target);
    uint32_t after_name = rule_add_node(rule);
    return (rule->is_not_json
                ? spell_texts(json->builder, rule, source, names, SPELL_PLAIN, false, after_name)
                : json_rules_add_string(json, rule, source, names, false, after_name)) &&
           add_value(object, after_name, target);
}

static bool add_others(struct object *object, uint32_t source, uint32_t target)
{
    struct dfa names = {0};
    bool ok = true;
    for (unsigned kind = object->first_kind; ok && kind < object->end_kind; kind++) {
        ok = find_other_names(object, kind, &names) &&
             (!object->rule->is_not_json || json_rules_narrow_to_bare_names(object->json, &names));
        if (ok && accepts_any(&names))
            ok = allow_open_names(object, &names) && add_open_member(object, source, &names, target);
    }
    dfa_free(&names);
    return ok;
}

static uint32_t skip_space(struct object *object, uint32_t source)
{
    return object->as_arguments ? source : json_rules_skip_space(object->json, object->rule, source);
}

/* Returns a new node. */
static uint32_t read_comma(struct object *object, uint32_t source)
{
    if (!object->as_arguments)
        return skip_space(object, rule_read(object->rule, source, ","));
    uint32_t target = rule_add_node(object->rule);
    struct json_rules *json = object->json;
    rule_add_empty(object->rule, pattern_rules_read(json->builder, object->rule, source, json->format->comma),
                   target);
    return target;
}

static void add_end(struct object *object, uint32_t source)
{
    if (object->as_arguments)
        rule_add_empty(object->rule, source, RULE_END);
    else
        rule_add_bytes(object->rule, source, '}', '}', RULE_END, false);
}

static bool add_members(struct object *object)
{
    struct rule *rule = object->rule;
    uint32_t opened = rule_read(rule, RULE_START, object->as_arguments ? "" : "{");
    uint32_t filled = rule_add_node(rule);
    add_end(object, skip_space(object, filled));
    size_t missing = object->required_count;
    if (missing == 0)
        add_end(object, opened);

    /* In the loop, `member` is the node from which property i, or a later one, is read. */
    uint32_t member = rule_add_node(rule);
    rule_add_empty(rule, skip_space(object, opened), member);
    for (size_t i = 0; i < object->names.count; i++) {
        uint32_t after = rule_add_node(rule);
        if (!add_named_member(object, member, object->names.items[i], after))
            return false;
        uint32_t next = read_comma(object, after);
        if (!object->required.items[i])
            rule_add_empty(rule, member, next);
        if ((missing -= object->required.items[i]) == 0)
            rule_add_empty(rule, after, filled);
        member = next;
    }
    uint32_t after = rule_add_node(rule);
    rule_add_empty(rule, after, filled);
    rule_add_empty(rule, read_comma(object, after), member);
    return add_others(object, member, after);
}

bool json_rules_fill_object(struct json_rules *json, struct rule *rule, const struct clause_list *clauses,
                            bool as_arguments)
{
    struct object object = {.json = json, .rule = rule, .clauses = clauses, .as_arguments = as_arguments};
    clauses_count_bounds(clauses, KEY_MIN_PROPERTIES, &rule->least, &rule->most);
    bool ok =
        find_names(&object) && choose_kinds(&object) && list_other_names(&object) && add_members(&object);
    for (size_t i = 0; i < object.own_names.count; i++)
        free(object.own_names.items[i]);
    free(object.own_names.items);
    free(object.enum_names.items);
    interner_free(&object.known);
    free(object.names.items);
    free(object.required.items);
    free(object.alternatives.items);
    dfa_free(&object.allowed_names);
    return ok;
}
