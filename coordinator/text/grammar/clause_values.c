/* Lists the values that `enum` and `const` allow. Also proves, from those values and from types, that no
 * value fits two branches of a oneOf. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/text/grammar/clause.h"

/* How many levels of required properties that proof searches for a difference between two branches. */
#define PROOF_DEPTH 2

static bool numbers_are_equal(const cJSON *first, const cJSON *second)
{
    int64_t integers[2];
    if (json_to_integer(first, &integers[0]) && json_to_integer(second, &integers[1]))
        return integers[0] == integers[1];
    return isfinite(first->valuedouble) && first->valuedouble == second->valuedouble;
}

/* An infinity or a NaN, which JSON cannot represent, equals nothing. */
static bool are_equal(const cJSON *first, const cJSON *second, struct budget *budget)
{
    if (!budget_spend(budget, 2) || (first->type & 0xFF) != (second->type & 0xFF))
        return false;
    if (cJSON_IsNumber(first))
        return numbers_are_equal(first, second);
    if (cJSON_IsString(first))
        return budget_spend(budget, strlen(first->valuestring) / 16) &&
               strcmp(first->valuestring, second->valuestring) == 0;
    const cJSON *beside = second->child;
    for (const cJSON *child = first->child; child; child = child->next, beside = beside->next) {
        const cJSON *other = beside;
        if (other && cJSON_IsObject(first) && strcmp(child->string, other->string) != 0)
            for (other = second->child; other && strcmp(child->string, other->string) != 0;
                 other = other->next)
                budget->left--;
        if (!other || !are_equal(child, other, budget))
            return false;
    }
    return !beside;
}

static bool is_listed(const cJSON *list, const cJSON *value, struct budget *budget)
{
    const cJSON *item = list->child;
    while (item && budget->left >= 0 && !are_equal(item, value, budget))
        item = item->next;
    return item;
}

/* `source` is the enum that the value comes from, or NULL. */
static void add_if_allowed(const struct clause_list *clauses, const cJSON *value, const cJSON *source,
                           struct value_list *values, struct budget *budget)
{
    bool allowed = type_of_value(value) & clauses->types && budget_spend(budget, clauses->count) &&
                   are_equal(value, value, budget);
    for (size_t i = 0; allowed && i < clauses->count; i++) {
        const cJSON *list = clauses->items[i]->keywords[KEY_ENUM];
        const cJSON *constant = clauses->items[i]->keywords[KEY_CONST];
        allowed = (!constant || are_equal(constant, value, budget)) &&
                  (!list || list == source || is_listed(list, value, budget));
    }
    if (allowed)
        ARRAY_PUSH(values, value);
}

bool clauses_list_values(const struct clause_list *clauses, struct value_list *values, struct budget *budget)
{
    for (size_t i = 0; i < clauses->count; i++) {
        const cJSON *list = clauses->items[i]->keywords[KEY_ENUM];
        const cJSON *constant = clauses->items[i]->keywords[KEY_CONST];
        if (constant)
            add_if_allowed(clauses, constant, NULL, values, budget);
        else if (!list)
            continue;
        for (const cJSON *value = constant ? NULL : list->child; value && budget->left-- > 0;
             value = value->next)
            add_if_allowed(clauses, value, list, values, budget);
        return true;
    }
    return false;
}

struct proof {
    struct schema *schema;
    bool failed; /* a step has failed, and has set its own error */
};

static bool none_has_a_value(struct proof *proof, const struct id_list *alternatives, int depth);

static bool lacks_a_required_property(struct proof *proof, const struct clause_list *clauses, int depth)
{
    struct id_list alternatives = {0};
    bool lacks = false;
    for (size_t i = 0; i < clauses->count; i++)
        for (size_t j = 0; !lacks && !proof->failed && j < clauses->items[i]->required.count; j++) {
            const char *name = clauses->items[i]->required.items[j];
            proof->failed = !schema_of_property(proof->schema, clauses, name, &alternatives);
            lacks = !proof->failed && none_has_a_value(proof, &alternatives, depth - 1);
        }
    free(alternatives.items);
    return lacks;
}

static bool none_has_a_value(struct proof *proof, const struct id_list *alternatives, int depth)
{
    bool none = true;
    for (size_t i = 0; none && i < alternatives->count; i++) {
        struct clause_list clauses = schema_clauses(proof->schema, alternatives->items[i]);
        struct value_list values = {0};
        if (clauses_list_values(&clauses, &values, proof->schema->budget))
            none = values.count == 0;
        else
            none = depth > 0 && clauses.types == TYPE_OBJECT &&
                   lacks_a_required_property(proof, &clauses, depth);
        free(values.items);
        free(clauses.items);
    }
    return none;
}

bool schema_prove_exclusive(struct schema *schema, const cJSON *parent, const cJSON *first,
                            const cJSON *second, bool *exclusive)
{
    if (!schema->loose) {
        schema->loose = memory_new(1, sizeof *schema->loose);
        *schema->loose = (struct schema){schema->root, schema->budget, .is_loose = true};
    }
    struct schema *loose = schema->loose;
    struct proof proof = {loose, false};
    struct id_list both = {0};
    /* The parent is expanded only to read it. The proof starts from its own clause, without its branches. */
    proof.failed = !schema_narrow(loose, &both, parent);
    uint32_t number = (uint32_t)interner_find(&loose->places, &parent, sizeof parent);
    ARRAY_PUSH(&both, interner_add(&loose->sets, &number, sizeof number));
    proof.failed =
        proof.failed || !schema_narrow(loose, &both, first) || !schema_narrow(loose, &both, second);
    *exclusive = false;
    for (int depth = 1; !*exclusive && !proof.failed && depth <= PROOF_DEPTH; depth++)
        *exclusive = none_has_a_value(&proof, &both, depth);
    free(both.items);
    return !proof.failed && budget_spend(schema->budget, 40);
}
