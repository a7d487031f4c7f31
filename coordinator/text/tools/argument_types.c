#include "coordinator/text/tools/argument_types.h"

#include <math.h>

/* A walk gives up past these, and then allows every type. */
#define MAX_DEPTH 32
#define MAX_STEPS 200000
#define MAX_KEYS 1024

static const struct {
    const char *name;
    unsigned types;
} type_names[] = {{"null", TYPE_NULL},       {"boolean", TYPE_BOOLEAN}, {"number", TYPE_NUMBER},
                  {"integer", TYPE_INTEGER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                  {"object", TYPE_OBJECT}};

unsigned type_of_value(const cJSON *value)
{
    if (cJSON_IsNumber(value))
        return value->valuedouble == floor(value->valuedouble) ? TYPE_INTEGER : TYPE_FRACTION;
    return cJSON_IsNull(value)     ? TYPE_NULL
           : cJSON_IsBool(value)   ? TYPE_BOOLEAN
           : cJSON_IsString(value) ? TYPE_STRING
           : cJSON_IsArray(value)  ? TYPE_ARRAY
                                   : TYPE_OBJECT;
}

unsigned type_named(const cJSON *name)
{
    for (size_t i = 0; cJSON_IsString(name) && i < COUNT_OF(type_names); i++)
        if (strcmp(name->valuestring, type_names[i].name) == 0)
            return type_names[i].types;
    return 0;
}

const char *type_name(unsigned type)
{
    size_t i = 0;
    while (i + 1 < COUNT_OF(type_names) && !(type_names[i].types & type))
        i++;
    return type_names[i].name;
}

struct walk {
    const cJSON *root;
    int64_t steps;
    int depth;
};

static const cJSON *member_of(struct walk *walk, const cJSON *object, const char *key, size_t length)
{
    const cJSON *found = NULL;
    for (const cJSON *member = object && cJSON_IsObject(object) ? object->child : NULL;
         member && walk->steps++ < MAX_STEPS; member = member->next)
        if (strncmp(member->string, key, length) == 0 && !member->string[length])
            found = member;
    return walk->steps < MAX_STEPS ? found : NULL;
}

static const cJSON *keyword_of(struct walk *walk, const cJSON *schema, const char *name)
{
    return member_of(walk, schema, name, strlen(name));
}

static const cJSON *first_item(struct walk *walk, const cJSON *schema, const char *name)
{
    const cJSON *list = keyword_of(walk, schema, name);
    return list && cJSON_IsArray(list) ? list->child : NULL;
}

/* NULL unless the schema's $ref is a plain path through objects. */
static const cJSON *target_of(struct walk *walk, const cJSON *schema)
{
    const char *at = cJSON_GetStringValue(keyword_of(walk, schema, "$ref"));
    if (!at || *at++ != '#' || strpbrk(at, "~%"))
        return NULL;
    const cJSON *target = walk->root;
    for (size_t length; target && *at == '/'; at += length) {
        length = strcspn(++at, "/");
        target = member_of(walk, target, at, length);
    }
    return *at ? NULL : target;
}

/* What the keywords of one schema object allow, without those that combine schemas. */
typedef unsigned own_types(struct walk *walk, const cJSON *schema, const char *key);

static unsigned combined_types(struct walk *walk, const cJSON *schema, own_types *own, const char *key)
{
    static const char *const choices[] = {"anyOf", "oneOf"};
    if (!schema || walk->depth == MAX_DEPTH || walk->steps++ >= MAX_STEPS)
        return TYPE_ANY;
    if (cJSON_IsFalse(schema))
        return 0;
    walk->depth++;
    unsigned types = own(walk, schema, key) & combined_types(walk, target_of(walk, schema), own, key);
    for (const cJSON *part = first_item(walk, schema, "allOf"); part; part = part->next)
        types &= combined_types(walk, part, own, key);
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        const cJSON *branch = first_item(walk, schema, choices[i]);
        unsigned any = branch ? 0 : TYPE_ANY;
        for (; branch; branch = branch->next)
            any |= combined_types(walk, branch, own, key);
        types &= any;
    }
    walk->depth--;
    return types;
}

static unsigned types_of_value(struct walk *walk, const cJSON *schema, const char *key)
{
    (void)key;
    const cJSON *type = keyword_of(walk, schema, "type");
    const cJSON *constant = keyword_of(walk, schema, "const");
    unsigned named = type_named(type);
    for (const cJSON *name = type ? type->child : NULL; name; name = name->next, walk->steps++)
        named |= type_named(name);
    if (named && cJSON_IsTrue(keyword_of(walk, schema, "nullable")))
        named |= TYPE_NULL;
    unsigned listed = constant ? type_of_value(constant) : 0;
    for (const cJSON *value = first_item(walk, schema, "enum"); value; value = value->next, walk->steps++)
        listed |= type_of_value(value);
    return (named ? named : TYPE_ANY) & (listed ? listed : TYPE_ANY);
}

static unsigned types_of_member(struct walk *walk, const cJSON *schema, const char *key)
{
    const cJSON *own = key ? keyword_of(walk, keyword_of(walk, schema, "properties"), key) : NULL;
    if (!own && !keyword_of(walk, schema, "patternProperties"))
        own = keyword_of(walk, schema, "additionalProperties");
    return combined_types(walk, own, types_of_value, NULL);
}

/* Adds a member to `table` for each property that the schema, or one that it combines, lists. */
static void list_keys(struct walk *walk, const cJSON *schema, cJSON *table, size_t *count)
{
    static const char *const lists[] = {"allOf", "anyOf", "oneOf"};
    if (!schema || walk->depth == MAX_DEPTH || walk->steps++ >= MAX_STEPS)
        return;
    walk->depth++;
    const cJSON *properties = keyword_of(walk, schema, "properties");
    for (const cJSON *property = properties && cJSON_IsObject(properties) ? properties->child : NULL;
         property && ++*count <= MAX_KEYS; property = property->next)
        CHECK(cJSON_AddNumberToObject(table, property->string, 0));
    list_keys(walk, target_of(walk, schema), table, count);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const cJSON *part = first_item(walk, schema, lists[i]); part; part = part->next)
            list_keys(walk, part, table, count);
    walk->depth--;
}

void argument_types_add(cJSON *tool, const cJSON *schema)
{
    struct walk walk = {.root = schema};
    cJSON *table = cJSON_AddObjectToObject(tool, "types");
    size_t count = 0;
    list_keys(&walk, schema, table, &count);
    bool lists_all = count <= MAX_KEYS && walk.steps < MAX_STEPS;
    unsigned others = lists_all ? combined_types(&walk, schema, types_of_member, NULL) : TYPE_ANY;
    CHECK(cJSON_AddNumberToObject(tool, "other_types", others));
    for (cJSON *entry = table->child; entry; entry = entry->next) {
        unsigned types = combined_types(&walk, schema, types_of_member, entry->string);
        cJSON_SetNumberHelper(entry, walk.steps < MAX_STEPS ? types : TYPE_ANY);
    }
}

static unsigned types_in(const cJSON *entry)
{
    return entry && entry->valueint ? (unsigned)entry->valueint : TYPE_ANY;
}

unsigned argument_types_of(const cJSON *tool, const char *key)
{
    const cJSON *entry = json_get(json_get(tool, "types"), key);
    return types_in(entry ? entry : json_get(tool, "other_types"));
}

unsigned argument_types_of_unlisted(const cJSON *tool)
{
    unsigned types = types_in(json_get(tool, "other_types"));
    const cJSON *table = json_get(tool, "types");
    for (const cJSON *entry = table ? table->child : NULL; entry; entry = entry->next)
        types |= types_in(entry);
    return types;
}
