/* The keywords of one schema object. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/text/grammar/clause.h"
#include "coordinator/text/grammar/regex.h"

enum form {
    FORM_ANY,
    FORM_STRING,
    FORM_NUMBER,
    FORM_COUNT,
    FORM_LIST,
    FORM_OBJECT,
};

static const struct {
    const char *name;
    enum form form;
    unsigned constrains;
} keywords[KEYWORD_COUNT] = {
    [KEY_REF] = {"$ref", FORM_STRING, 0},
    [KEY_ALL_OF] = {"allOf", FORM_LIST, 0},
    [KEY_ANY_OF] = {"anyOf", FORM_LIST, 0},
    [KEY_ONE_OF] = {"oneOf", FORM_LIST, 0},
    [KEY_TYPE] = {"type", FORM_ANY, 0},
    [KEY_ENUM] = {"enum", FORM_LIST, 0},
    [KEY_CONST] = {"const", FORM_ANY, 0},
    [KEY_MINIMUM] = {"minimum", FORM_NUMBER, TYPE_NUMBER},
    [KEY_EXCLUSIVE_MINIMUM] = {"exclusiveMinimum", FORM_NUMBER, TYPE_NUMBER},
    [KEY_MAXIMUM] = {"maximum", FORM_NUMBER, TYPE_NUMBER},
    [KEY_EXCLUSIVE_MAXIMUM] = {"exclusiveMaximum", FORM_NUMBER, TYPE_NUMBER},
    [KEY_MULTIPLE_OF] = {"multipleOf", FORM_NUMBER, TYPE_NUMBER},
    [KEY_MIN_LENGTH] = {"minLength", FORM_COUNT, TYPE_STRING},
    [KEY_MAX_LENGTH] = {"maxLength", FORM_COUNT, TYPE_STRING},
    [KEY_PATTERN] = {"pattern", FORM_STRING, TYPE_STRING},
    [KEY_FORMAT] = {"format", FORM_STRING, TYPE_STRING},
    [KEY_PREFIX_ITEMS] = {"prefixItems", FORM_LIST, TYPE_ARRAY},
    [KEY_ITEMS] = {"items", FORM_ANY, TYPE_ARRAY},
    [KEY_ADDITIONAL_ITEMS] = {"additionalItems", FORM_ANY, 0},
    [KEY_MIN_ITEMS] = {"minItems", FORM_COUNT, TYPE_ARRAY},
    [KEY_MAX_ITEMS] = {"maxItems", FORM_COUNT, TYPE_ARRAY},
    [KEY_PROPERTIES] = {"properties", FORM_OBJECT, TYPE_OBJECT},
    [KEY_PATTERN_PROPERTIES] = {"patternProperties", FORM_OBJECT, TYPE_OBJECT},
    [KEY_ADDITIONAL_PROPERTIES] = {"additionalProperties", FORM_ANY, TYPE_OBJECT},
    [KEY_PROPERTY_NAMES] = {"propertyNames", FORM_ANY, TYPE_OBJECT},
    [KEY_REQUIRED] = {"required", FORM_LIST, TYPE_OBJECT},
    [KEY_DISCRIMINATOR] = {"discriminator", FORM_ANY, TYPE_OBJECT},
    [KEY_MIN_PROPERTIES] = {"minProperties", FORM_COUNT, TYPE_OBJECT},
    [KEY_MAX_PROPERTIES] = {"maxProperties", FORM_COUNT, TYPE_OBJECT},
    [KEY_UNIQUE_ITEMS] = {"uniqueItems", FORM_ANY, TYPE_ARRAY},
    [KEY_NOT] = {"not", FORM_ANY, 0},
    [KEY_IF] = {"if", FORM_ANY, 0},
    [KEY_THEN] = {"then", FORM_ANY, 0},
    [KEY_ELSE] = {"else", FORM_ANY, 0},
    [KEY_DEPENDENT_REQUIRED] = {"dependentRequired", FORM_OBJECT, 0},
    [KEY_DEPENDENT_SCHEMAS] = {"dependentSchemas", FORM_OBJECT, 0},
    [KEY_DEPENDENCIES] = {"dependencies", FORM_OBJECT, 0},
    [KEY_IS] = {OWN_IS, FORM_ANY, 0},
    [KEY_IS_NOT] = {OWN_IS_NOT, FORM_ANY, 0},
    [KEY_TYPES] = {OWN_TYPES, FORM_ANY, 0},
    [KEY_EXCEPT] = {OWN_EXCEPT, FORM_ANY, TYPE_STRING | TYPE_NUMBER},
    [KEY_UNLIKE] = {OWN_UNLIKE, FORM_ANY, TYPE_STRING},
    [KEY_NO_MULTIPLE_OF] = {OWN_NO_MULTIPLE_OF, FORM_ANY, TYPE_NUMBER},
};

/* The other keywords, of any draft, that can make a value invalid. All remaining ones are annotations. */
static const char *const unenforced[] = {
    "contains", "$dynamicRef", "unevaluatedProperties", "unevaluatedItems", "$recursiveRef", "divisibleBy",
    "disallow", "extends",
};

static bool check_form(const cJSON *member, enum form form, struct error *error)
{
    static const char *const names[] = {[FORM_STRING] = "a string",
                                        [FORM_NUMBER] = "a finite number",
                                        [FORM_COUNT] = "a whole number, 0 or more",
                                        [FORM_LIST] = "a list",
                                        [FORM_OBJECT] = "an object"};
    double number = cJSON_GetNumberValue(member);
    const bool fits[] = {[FORM_ANY] = true,
                         [FORM_STRING] = cJSON_IsString(member),
                         [FORM_NUMBER] = isfinite(number),
                         [FORM_COUNT] = number >= 0 && number == floor(number),
                         [FORM_LIST] = cJSON_IsArray(member),
                         [FORM_OBJECT] = cJSON_IsObject(member)};
    return fits[form] || FAIL(error, "%s must be %s", member->string, names[form]);
}

static bool read_member(struct clause *clause, const cJSON *member, struct error *error)
{
    if (cJSON_IsNull(member) && strcmp(member->string, "const") != 0)
        return true;
    for (size_t i = 0; i < KEYWORD_COUNT; i++)
        if (strcmp(member->string, keywords[i].name) == 0) {
            clause->keywords[i] = member;
            clause->constrained |= keywords[i].constrains;
            return check_form(member, keywords[i].form, error);
        }
    for (size_t i = 0; i < COUNT_OF(unenforced); i++)
        if (strcmp(member->string, unenforced[i]) == 0)
            return FAIL(error, "the keyword %s is not supported; leave it out, and check for it afterwards",
                        unenforced[i]);
    return true;
}

static bool add_type(struct clause *clause, const cJSON *name, struct error *error)
{
    clause->types |= type_named(name);
    return type_named(name) ||
           FAIL(error,
                "type must be null, boolean, integer, number, string, array, object, or a list of them");
}

static bool read_types(struct clause *clause, struct error *error)
{
    const cJSON *type = clause->keywords[KEY_TYPE];
    const cJSON *own_types = clause->keywords[KEY_TYPES];
    clause->types = own_types ? (unsigned)own_types->valueint : type ? 0 : TYPE_ANY;
    if (!type || !cJSON_IsArray(type))
        return !type || add_type(clause, type, error);
    for (const cJSON *name = type->child; name; name = name->next)
        if (!add_type(clause, name, error))
            return false;
    return true;
}

static bool read_properties(struct clause *clause, struct budget *budget)
{
    const cJSON *member;
    cJSON_ArrayForEach(member, clause->keywords[KEY_PROPERTIES])
    {
        uint32_t number = interner_add(&clause->property_names, member->string, strlen(member->string) + 1);
        if (number == clause->property_schemas.count)
            ARRAY_PUSH(&clause->property_schemas, member);
        clause->property_schemas.items[number] = member;
    }
    cJSON_ArrayForEach(member, clause->keywords[KEY_PATTERN_PROPERTIES])
    {
        ARRAY_PUSH(&clause->patterns, (struct name_pattern){.schema = member});
        struct name_pattern *pattern = &clause->patterns.items[clause->patterns.count - 1];
        if (!regex_compile(&pattern->narrow, member->string, REGEX_ANYWHERE, REGEX_NARROW, budget) ||
            !regex_compile(&pattern->wide, member->string, REGEX_ANYWHERE, REGEX_WIDE, budget)) {
            error_prefix(budget->error, "patternProperties");
            return false;
        }
    }
    cJSON_ArrayForEach(member, clause->keywords[KEY_REQUIRED])
    {
        if (!cJSON_IsString(member))
            return FAIL(budget->error, "required must be a list of strings");
        ARRAY_PUSH(&clause->required, member->valuestring);
    }
    /* A tagged union is read by its tag, even where the tag has a default and so is not listed as
     * required. */
    const char *tag = json_get_string(clause->keywords[KEY_DISCRIMINATOR], "propertyName");
    if (tag)
        ARRAY_PUSH(&clause->required, tag);
    return true;
}

bool clause_read(struct clause *clause, struct budget *budget)
{
    if (cJSON_IsBool(clause->json)) {
        clause->types = cJSON_IsTrue(clause->json) ? TYPE_ANY : 0;
        return true;
    }
    if (!cJSON_IsObject(clause->json))
        return FAIL(budget->error, "a schema must be an object, true or false");
    for (const cJSON *member = clause->json->child; member; member = member->next)
        if (!budget_spend(budget, 40) || !read_member(clause, member, budget->error))
            return false;

    const cJSON **own = clause->keywords;
    if (cJSON_IsArray(own[KEY_ITEMS]) && !own[KEY_PREFIX_ITEMS]) { /* a tuple, as older drafts write it */
        own[KEY_PREFIX_ITEMS] = own[KEY_ITEMS];
        own[KEY_ITEMS] = own[KEY_ADDITIONAL_ITEMS];
    }
    return read_types(clause, budget->error) && read_properties(clause, budget);
}

void clause_free(struct clause *clause)
{
    for (size_t i = 0; i < clause->patterns.count; i++) {
        dfa_free(&clause->patterns.items[i].narrow);
        dfa_free(&clause->patterns.items[i].wide);
    }
    interner_free(&clause->property_names);
    free(clause->property_schemas.items);
    free(clause->patterns.items);
    free(clause->required.items);
    free(clause->alternatives.items);
    free(clause);
}
