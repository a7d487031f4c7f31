/* Resolves references and combinations. A reference can lead only within the same schema: nothing is ever
 * fetched. */
#include "coordinator/text/grammar/clause.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "coordinator/text/grammar/network.h"

#define MAX_ALTERNATIVES 1024
#define MAX_EXPANSION_DEPTH 128

void schema_free(struct schema *schema)
{
    for (size_t i = 0; i < schema->clauses.count; i++)
        clause_free(schema->clauses.items[i]);
    free(schema->clauses.items);
    interner_free(&schema->places);
    interner_free(&schema->sets);
    for (size_t i = 0; i < schema->made.count; i++)
        cJSON_Delete(schema->made.items[i]);
    free(schema->made.items);
    interner_free(&schema->negated);
    free(schema->negations.items);
    if (schema->loose)
        schema_free(schema->loose);
    free(schema->loose);
}

/* Appends the path from `json` down to `sought`, if there is one. */
static bool write_path(const cJSON *json, const cJSON *sought, struct buffer *path)
{
    size_t length = path->length;
    size_t index = 0;
    for (const cJSON *child = json->child; child && json != sought; child = child->next, index++) {
        if (cJSON_IsObject(json))
            buffer_printf(path, "/%.60s", child->string);
        else
            buffer_printf(path, "/%zu", index);
        if (write_path(child, sought, path))
            return true;
        buffer_truncate(path, length);
    }
    return json == sought;
}

bool schema_blame(const struct schema *schema, const struct clause *clause)
{
    struct buffer path = {0};
    if (write_path(schema->root, clause->json, &path) && path.length > 0)
        error_prefix(schema->budget->error, "at #%.400s", path.data);
    buffer_free(&path);
    return false;
}

struct clause_list schema_clauses(const struct schema *schema, uint32_t alternative)
{
    struct clause_list clauses = {.types = TYPE_ANY};
    size_t size;
    const uint32_t *numbers = interner_key(&schema->sets, alternative, &size);
    for (size_t i = 0; i < size / sizeof *numbers; i++) {
        ARRAY_PUSH(&clauses, schema->clauses.items[numbers[i]]);
        clauses.types &= clauses.items[i]->types;
    }
    return clauses;
}

void clauses_count_bounds(const struct clause_list *clauses, enum keyword lower, uint32_t *least,
                          uint32_t *most)
{
    double lowest = 0;
    double highest = INT32_MAX;
    for (size_t i = 0; i < clauses->count; i++) {
        const cJSON *const *bounds = &clauses->items[i]->keywords[lower];
        lowest = bounds[0] ? MAX(lowest, bounds[0]->valuedouble) : lowest;
        highest = bounds[1] ? MIN(highest, bounds[1]->valuedouble) : highest;
    }
    /* No reply is long enough to reach a count of INT32_MAX, so larger bounds are cut to that. */
    *least = (uint32_t)MIN(lowest, INT32_MAX);
    *most = highest == INT32_MAX ? COUNT_UNBOUNDED : (uint32_t)highest;
}

/* Reads one step of a JSON pointer, from just after its slash. */
static const char *read_step(const char *at, struct buffer *step)
{
    buffer_truncate(step, 0);
    for (; *at && *at != '/'; at++)
        if (at[0] == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
            buffer_append_byte(step, (char)strtol((char[]){at[1], at[2], 0}, NULL, 16));
            at += 2;
        } else if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            buffer_append_byte(step, *++at == '0' ? '~' : '/');
        } else {
            buffer_append_byte(step, *at);
        }
    return at;
}

static const cJSON *follow_step(const cJSON *json, const char *step, struct budget *budget)
{
    char *end;
    long index = strtol(step, &end, 10);
    const cJSON *found = NULL;
    for (const cJSON *child = json->child; child; child = child->next, budget->left--)
        if (cJSON_IsObject(json) ? strcmp(child->string, step) == 0
                                 : *step && !*end && index >= 0 && !index--)
            found = child;
    return found;
}

static bool has_inner_id(const cJSON *json)
{
    for (const cJSON *child = json->child; child; child = child->next)
        if (json_get_string(child, "$id") || has_inner_id(child))
            return true;
    return false;
}

const cJSON *schema_resolve(struct schema *schema, const char *reference)
{
    struct error *error = schema->budget->error;
    if (!schema->has_followed_reference && has_inner_id(schema->root)) {
        error_format(error, "$ref is not supported where a part of the schema has an $id of its own");
        return NULL;
    }
    schema->has_followed_reference = true;
    if (reference[0] != '#' || (reference[1] && reference[1] != '/')) {
        error_format(error,
                     "$ref is '%.200s'; only a pointer into the same schema is supported, such as "
                     "#/$defs/Name",
                     reference);
        return NULL;
    }
    const cJSON *json = schema->root;
    struct buffer step = {0};
    for (const char *at = reference + 1; json && *at;) {
        at = read_step(at + 1, &step);
        json = follow_step(json, buffer_text(&step), schema->budget);
    }
    buffer_free(&step);
    if (!json)
        error_format(error, "$ref is '%.200s', but the schema has nothing there", reference);
    return json;
}

/* Intersects two lists of alternatives: joins each of one list with each of the other, and drops the pairs
 * that have no JSON type in common. */
static bool combine(struct schema *schema, struct id_list *alternatives, const struct id_list *others)
{
    if (!budget_spend(schema->budget, 20 * alternatives->count * others->count))
        return false;
    struct id_list combined = {0};
    struct id_list both = {0};
    for (size_t i = 0; i < alternatives->count; i++)
        for (size_t j = 0; j < others->count && budget_spend(schema->budget, 8 * both.count); j++) {
            size_t size;
            const uint32_t *second = interner_key(&schema->sets, others->items[j], &size);
            interner_copy_list(&schema->sets, alternatives->items[i], &both);
            id_list_append(&both, second, size / sizeof *second);
            id_list_normalize(&both);
            unsigned types = TYPE_ANY;
            for (size_t k = 0; k < both.count; k++)
                types &= schema->clauses.items[both.items[k]]->types;
            if (types)
                ARRAY_PUSH(&combined, interner_add_list(&schema->sets, &both));
        }
    id_list_normalize(&combined);
    free(both.items);
    free(alternatives->items);
    *alternatives = combined;
    return budget_spend(schema->budget, 0) &&
           (combined.count <= MAX_ALTERNATIVES ||
            FAIL(schema->budget->error,
                 "anyOf, oneOf and conditions give one value %zu alternatives; the limit is %d",
                 combined.count, MAX_ALTERNATIVES));
}

static struct clause *expand(struct schema *schema, const cJSON *json);

/* `json` may be NULL. */
static bool narrow_to_others(struct schema *schema, struct id_list *alternatives, const cJSON *json)
{
    const cJSON *negation = json ? schema_negation(schema, json) : NULL;
    return !json || (negation && schema_narrow(schema, alternatives, negation));
}

/* Narrows the alternatives of one branch of a oneOf to values that fit no other. Most unions are tagged, and
 * need nothing. */
static bool exclude_other_branches(struct schema *schema, const struct clause *parent, const cJSON *branch,
                                   struct id_list *alternatives)
{
    bool ok = true;
    for (const cJSON *other = parent->keywords[KEY_ONE_OF]->child; ok && other; other = other->next) {
        bool exclusive = other == branch;
        ok = (exclusive || schema_prove_exclusive(schema, parent->json, branch, other, &exclusive)) &&
             (exclusive || narrow_to_others(schema, alternatives, other));
    }
    return ok;
}

/* `keyword` is anyOf or oneOf. */
static bool narrow_to_any(struct schema *schema, struct clause *parent, enum keyword keyword)
{
    if (!parent->keywords[keyword])
        return true;
    struct id_list all = {0};
    struct id_list own = {0};
    bool ok = true;
    for (const cJSON *branch = parent->keywords[keyword]->child; ok && branch; branch = branch->next) {
        const struct clause *clause = expand(schema, branch);
        ok = clause && budget_spend(schema->budget, 4 * clause->alternatives.count);
        own.count = 0;
        if (ok)
            id_list_append(&own, clause->alternatives.items, clause->alternatives.count);
        ok = ok && (keyword == KEY_ANY_OF || schema->is_loose ||
                    exclude_other_branches(schema, parent, branch, &own));
        id_list_append(&all, own.items, own.count);
    }
    ok = ok && combine(schema, &parent->alternatives, &all);
    free(all.items);
    free(own.items);
    return ok;
}

static bool narrow_to_conditions(struct schema *schema, struct clause *clause)
{
    static const enum keyword dependencies[] = {KEY_DEPENDENT_REQUIRED, KEY_DEPENDENT_SCHEMAS,
                                                KEY_DEPENDENCIES};
    const cJSON *const *own = clause->keywords;
    struct id_list *alternatives = &clause->alternatives;
    bool ok = schema_narrow(schema, alternatives, own[KEY_IS] ? own[KEY_IS]->child : NULL) &&
              narrow_to_others(schema, alternatives, own[KEY_IS_NOT] ? own[KEY_IS_NOT]->child : NULL) &&
              narrow_to_others(schema, alternatives, own[KEY_NOT]);
    if (ok && own[KEY_IF] && (own[KEY_THEN] || own[KEY_ELSE]))
        ok = schema_narrow(schema, alternatives, schema_condition(schema, clause));
    for (size_t i = 0; i < COUNT_OF(dependencies); i++)
        for (const cJSON *member = own[dependencies[i]] ? own[dependencies[i]]->child : NULL; ok && member;
             member = member->next)
            ok = schema_narrow(schema, alternatives, schema_dependency(schema, member));
    return ok;
}

static bool find_alternatives(struct schema *schema, struct clause *clause, uint32_t number)
{
    const cJSON *const *own = clause->keywords;
    if (!clause_read(clause, schema->budget))
        return schema_blame(schema, clause);
    bool says_nothing =
        clause->types == TYPE_ANY && !clause->constrained && !own[KEY_ENUM] && !own[KEY_CONST];
    ARRAY_PUSH(&clause->alternatives, interner_add(&schema->sets, &number, says_nothing ? 0 : sizeof number));

    const cJSON *target = own[KEY_REF] ? schema_resolve(schema, own[KEY_REF]->valuestring) : NULL;
    if (own[KEY_REF] && !target)
        return schema_blame(schema, clause);
    bool ok = schema_narrow(schema, &clause->alternatives, target);
    for (const cJSON *part = own[KEY_ALL_OF] ? own[KEY_ALL_OF]->child : NULL; ok && part; part = part->next)
        ok = schema_narrow(schema, &clause->alternatives, part);
    return ok && narrow_to_any(schema, clause, KEY_ANY_OF) && narrow_to_any(schema, clause, KEY_ONE_OF) &&
           (schema->is_loose || narrow_to_conditions(schema, clause));
}

static struct clause *expand(struct schema *schema, const cJSON *json)
{
    uint32_t number = interner_add(&schema->places, &json, sizeof json);
    if (number == schema->clauses.count) {
        ARRAY_PUSH(&schema->clauses, memory_new(1, sizeof(struct clause)));
        schema->clauses.items[number]->json = json;
    }
    struct clause *clause = schema->clauses.items[number];
    if (clause->progress == EXPANDED)
        return clause;
    if (clause->progress == EXPANDING || schema->depth == MAX_EXPANSION_DEPTH) {
        error_format(schema->budget->error,
                     "$ref leads in a circle, or through more than %d schemas, without entering an object or "
                     "an array",
                     MAX_EXPANSION_DEPTH);
        schema_blame(schema, clause);
        return NULL;
    }
    clause->progress = EXPANDING;
    schema->depth++;
    bool ok = budget_spend(schema->budget, 200) && find_alternatives(schema, clause, number);
    schema->depth--;
    clause->progress = EXPANDED;
    return ok ? clause : NULL;
}

void schema_allow_all(struct schema *schema, struct id_list *alternatives)
{
    alternatives->count = 0;
    ARRAY_PUSH(alternatives, interner_add(&schema->sets, "", 0));
}

bool schema_narrow(struct schema *schema, struct id_list *alternatives, const cJSON *json)
{
    const struct clause *clause = json ? expand(schema, json) : NULL;
    return !json || (clause && combine(schema, alternatives, &clause->alternatives));
}

bool schema_of_property(struct schema *schema, const struct clause_list *clauses, const char *name,
                        struct id_list *alternatives)
{
    schema_allow_all(schema, alternatives);
    size_t size = strlen(name) + 1;
    bool ok = true;
    for (size_t i = 0; ok && i < clauses->count; i++) {
        const struct clause *clause = clauses->items[i];
        int32_t listed = interner_find(&clause->property_names, name, size);
        bool additional = listed < 0;
        ok = budget_spend(schema->budget, (8 + 4 * size) * (1 + clause->patterns.count)) &&
             (additional || schema_narrow(schema, alternatives, clause->property_schemas.items[listed]));
        for (size_t j = 0; ok && j < clause->patterns.count; j++) {
            const struct name_pattern *pattern = &clause->patterns.items[j];
            ok = !dfa_matches(&pattern->wide, name) || schema_narrow(schema, alternatives, pattern->schema);
            additional &= !dfa_matches(&pattern->narrow, name);
        }
        if (ok && additional)
            ok = schema_narrow(schema, alternatives, clause->keywords[KEY_ADDITIONAL_PROPERTIES]);
    }
    return ok;
}
