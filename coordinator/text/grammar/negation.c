/* Writes `not`, `if` and dependencies as plain choices among schemas. The negation of a schema is an anyOf
 * with a branch for each way to break one of its keywords. A keyword whose opposite cannot be enforced gets
 * no branch. That leaves out some valid values, and never lets an invalid one in. */
#include "coordinator/text/grammar/clause.h"

static cJSON *new_choice(struct schema *schema)
{
    cJSON *choice = cJSON_CreateObject();
    ARRAY_PUSH(&schema->made, choice);
    CHECK(cJSON_AddArrayToObject(choice, "anyOf"));
    return choice;
}

static cJSON *add_branch(struct schema *schema, cJSON *choice, unsigned types)
{
    cJSON *branch = cJSON_CreateObject();
    schema->budget->left -= 200;
    CHECK(cJSON_AddItemToArray(choice->child, branch) && cJSON_AddNumberToObject(branch, OWN_TYPES, types));
    return branch;
}

/* A part is held by its address, so that it has one clause and one negation however often it is used. */
static cJSON *add_part(cJSON *branch, const char *keyword, const cJSON *part)
{
    if (part)
        CHECK(cJSON_AddItemToObject(branch, keyword, cJSON_CreateArrayReference(part)));
    return branch;
}

static void add_required(cJSON *branch, const char *name)
{
    CHECK(cJSON_AddItemToArray(cJSON_AddArrayToObject(branch, "required"), cJSON_CreateString(name)));
}

static void add_absent(cJSON *branch, const char *name)
{
    CHECK(cJSON_AddFalseToObject(cJSON_AddObjectToObject(branch, "properties"), name));
}

/* Takes ownership of `list`. Arrays and objects are not compared, so a type that has one in the list is left
 * out whole. */
static void negate_values(struct schema *schema, cJSON *choice, cJSON *list)
{
    unsigned types = TYPE_ANY;
    bool booleans[2] = {false, false};
    for (const cJSON *value = list->child; value; value = value->next, schema->budget->left -= 40) {
        types &= ~(type_of_value(value) & ~(unsigned)(TYPE_STRING | TYPE_NUMBER));
        booleans[cJSON_IsTrue(value)] |= cJSON_IsBool(value);
    }
    CHECK(cJSON_AddItemToObject(add_branch(schema, choice, types), OWN_EXCEPT, list));
    if (booleans[0] != booleans[1])
        CHECK(cJSON_AddBoolToObject(add_branch(schema, choice, TYPE_BOOLEAN), "const", booleans[0]));
}

static void negate_bounds(struct schema *schema, cJSON *choice, const cJSON *const *own)
{
    static const struct {
        enum keyword keyword;
        unsigned types;
        const char *opposite;
        int step; /* from a bound on a count to its opposite */
    } bounds[] = {
        {KEY_MINIMUM, TYPE_NUMBER, "exclusiveMaximum", 0},
        {KEY_EXCLUSIVE_MINIMUM, TYPE_NUMBER, "maximum", 0},
        {KEY_MAXIMUM, TYPE_NUMBER, "exclusiveMinimum", 0},
        {KEY_EXCLUSIVE_MAXIMUM, TYPE_NUMBER, "minimum", 0},
        {KEY_MIN_LENGTH, TYPE_STRING, "maxLength", -1},
        {KEY_MAX_LENGTH, TYPE_STRING, "minLength", 1},
        {KEY_MIN_ITEMS, TYPE_ARRAY, "maxItems", -1},
        {KEY_MAX_ITEMS, TYPE_ARRAY, "minItems", 1},
        {KEY_MIN_PROPERTIES, TYPE_OBJECT, "maxProperties", -1},
        {KEY_PATTERN, TYPE_STRING, OWN_UNLIKE, 0},
        {KEY_MULTIPLE_OF, TYPE_NUMBER, OWN_NO_MULTIPLE_OF, 0},
    };
    for (size_t i = 0; i < COUNT_OF(bounds); i++) {
        const cJSON *bound = own[bounds[i].keyword];
        if (!bound || (bounds[i].step < 0 && bound->valuedouble == 0))
            continue;
        cJSON *opposite = bounds[i].step ? cJSON_CreateNumber(bound->valuedouble + bounds[i].step)
                                         : cJSON_Duplicate(bound, false);
        json_set(add_branch(schema, choice, bounds[i].types), bounds[i].opposite, opposite);
    }
}

static void negate_properties(struct schema *schema, cJSON *choice, const struct clause *clause)
{
    const cJSON *name;
    cJSON_ArrayForEach(name, clause->keywords[KEY_REQUIRED])
        add_absent(add_branch(schema, choice, TYPE_OBJECT), name->valuestring);
    for (size_t i = 0; i < clause->property_schemas.count; i++) {
        const cJSON *property = clause->property_schemas.items[i];
        cJSON *branch = add_branch(schema, choice, TYPE_OBJECT);
        add_required(branch, property->string);
        add_part(cJSON_AddObjectToObject(cJSON_AddObjectToObject(branch, "properties"), property->string),
                 OWN_IS_NOT, property);
    }
}

/* To break a oneOf, a value breaks all of its branches. Those that fit two are left out. */
static void negate_combinations(struct schema *schema, cJSON *choice, const cJSON *const *own)
{
    static const enum keyword choices[] = {KEY_ANY_OF, KEY_ONE_OF};
    const cJSON *part;
    cJSON_ArrayForEach(part, own[KEY_ALL_OF])
        add_part(add_branch(schema, choice, TYPE_ANY), OWN_IS_NOT, part);
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        cJSON *all =
            own[choices[i]] ? cJSON_AddArrayToObject(add_branch(schema, choice, TYPE_ANY), "allOf") : NULL;
        cJSON_ArrayForEach(part, own[choices[i]])
            CHECK(cJSON_AddItemToArray(all, add_part(cJSON_CreateObject(), OWN_IS_NOT, part)));
    }
    if (own[KEY_NOT])
        add_part(add_branch(schema, choice, TYPE_ANY), OWN_IS, own[KEY_NOT]);
    if (own[KEY_IF] && own[KEY_THEN])
        add_part(add_part(add_branch(schema, choice, TYPE_ANY), OWN_IS, own[KEY_IF]), OWN_IS_NOT,
                 own[KEY_THEN]);
}

static void note_unnegated(struct schema *schema, const cJSON *const *own)
{
    static const enum keyword keywords[] = {KEY_FORMAT,
                                            KEY_PREFIX_ITEMS,
                                            KEY_ITEMS,
                                            KEY_UNIQUE_ITEMS,
                                            KEY_PATTERN_PROPERTIES,
                                            KEY_PROPERTY_NAMES,
                                            KEY_ADDITIONAL_PROPERTIES,
                                            KEY_MAX_PROPERTIES,
                                            KEY_DEPENDENT_REQUIRED,
                                            KEY_DEPENDENT_SCHEMAS,
                                            KEY_DEPENDENCIES,
                                            KEY_ELSE};
    for (size_t i = 0; !schema->unnegated && i < COUNT_OF(keywords); i++)
        schema->unnegated = own[keywords[i]] ? own[keywords[i]]->string : NULL;
}

static bool negate(struct schema *schema, cJSON *choice, const struct clause *clause)
{
    const cJSON *const *own = clause->keywords;
    if (clause->types != TYPE_ANY)
        add_branch(schema, choice, TYPE_ANY & ~clause->types);
    if (own[KEY_ENUM])
        negate_values(schema, choice, cJSON_Duplicate(own[KEY_ENUM], true));
    if (own[KEY_CONST]) {
        cJSON *list = cJSON_CreateArray();
        CHECK(cJSON_AddItemToArray(list, cJSON_Duplicate(own[KEY_CONST], true)));
        negate_values(schema, choice, list);
    }
    negate_bounds(schema, choice, own);
    negate_properties(schema, choice, clause);
    negate_combinations(schema, choice, own);
    note_unnegated(schema, own);
    const cJSON *target = own[KEY_REF] ? schema_resolve(schema, own[KEY_REF]->valuestring) : NULL;
    if (target)
        add_part(add_branch(schema, choice, TYPE_ANY), OWN_IS_NOT, target);
    return (target || !own[KEY_REF]) && budget_spend(schema->budget, 0);
}

const cJSON *schema_negation(struct schema *schema, const cJSON *json)
{
    uint32_t number = interner_add(&schema->negated, &json, sizeof json);
    if (number < schema->negations.count)
        return schema->negations.items[number];
    cJSON *choice = new_choice(schema);
    ARRAY_PUSH(&schema->negations, choice);
    struct clause *clause = memory_new(1, sizeof *clause);
    clause->json = json;
    bool ok = (clause_read(clause, schema->budget) && negate(schema, choice, clause)) ||
              schema_blame(schema, clause);
    clause_free(clause);
    return ok ? choice : NULL;
}

const cJSON *schema_condition(struct schema *schema, const struct clause *clause)
{
    const cJSON *const *own = clause->keywords;
    cJSON *choice = new_choice(schema);
    cJSON *then =
        cJSON_AddArrayToObject(add_part(add_branch(schema, choice, TYPE_ANY), OWN_IS, own[KEY_IF]), "allOf");
    CHECK(cJSON_AddItemToArray(then, add_part(cJSON_CreateObject(), OWN_IS, own[KEY_THEN])));
    add_part(add_part(add_branch(schema, choice, TYPE_ANY), OWN_IS_NOT, own[KEY_IF]), OWN_IS, own[KEY_ELSE]);
    return choice;
}

const cJSON *schema_dependency(struct schema *schema, const cJSON *member)
{
    cJSON *choice = new_choice(schema);
    add_absent(add_branch(schema, choice, TYPE_OBJECT), member->string);
    add_branch(schema, choice, TYPE_ANY & ~(unsigned)TYPE_OBJECT);
    cJSON *present = add_branch(schema, choice, TYPE_OBJECT);
    add_required(present, member->string);
    if (cJSON_IsArray(member)) {
        cJSON *others = cJSON_CreateObject();
        json_set(others, "required", cJSON_Duplicate(member, true));
        CHECK(cJSON_AddItemToArray(cJSON_AddArrayToObject(present, "allOf"), others));
    } else {
        add_part(present, OWN_IS, member);
    }
    return choice;
}
