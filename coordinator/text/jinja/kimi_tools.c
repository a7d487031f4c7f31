/* The model was trained on the exact text, so values are spelled as Python spells them (True, None). The
 * interpreter's values give that spelling, and its context bounds the work. Any failure abandons the whole
 * declaration. */
#include "coordinator/text/jinja/kimi_tools.h"

#include <stdlib.h>

#include "coordinator/text/jinja/value.h"

#define DEFINITIONS "#/$defs/"

struct member {
    cJSON *item;
    size_t position; /* keeps equal keys in order, since the last one counts */
};

static int by_key(const void *left, const void *right)
{
    const struct member *first = left;
    const struct member *second = right;
    int order = strcmp(first->item->string, second->item->string);
    return order ? order : (first->position > second->position) - (first->position < second->position);
}

static void sort_keys(cJSON *node)
{
    for (cJSON *child = node->child; child; child = child->next)
        sort_keys(child);
    if (!cJSON_IsObject(node) || !node->child)
        return;
    ARRAY(struct member) members = {0};
    for (size_t position = 0; node->child; position++) {
        struct member member = {cJSON_DetachItemViaPointer(node, node->child), position};
        ARRAY_PUSH(&members, member);
    }
    qsort(members.items, members.count, sizeof *members.items, by_key);
    for (size_t i = 0; i < members.count; i++)
        CHECK(cJSON_AddItemToArray(node, members.items[i].item)); /* the item keeps its key */
    free(members.items);
}

cJSON *kimi_tools_sort(const cJSON *tools)
{
    cJSON *sorted = cJSON_Duplicate(tools, true);
    CHECK(sorted);
    sort_keys(sorted);
    return sorted;
}

/* The state of one function's declaration. */
struct writer {
    struct context *context;
    struct dict *definitions; /* of every $defs seen so far */
    bool refers_to_root;
};

static void require(struct writer *writer, bool condition)
{
    if (!condition)
        jinja_fail(writer->context, "the schema has no TypeScript form");
}

static struct dict *dict_of(struct writer *writer, struct value value)
{
    require(writer, value.kind == VALUE_DICT);
    return value.dict;
}

static struct list list_of(struct writer *writer, struct value value)
{
    require(writer, value.kind == VALUE_LIST);
    return value.list;
}

/* VALUE_MISSING if the key is absent. The schemas true and false have no keys. */
static struct value get(struct writer *writer, struct value schema, const char *key)
{
    const struct value *found =
        schema.kind == VALUE_BOOLEAN
            ? NULL
            : jinja_dict_find(writer->context, dict_of(writer, schema), string_value(text_of(key)));
    return found ? *found : (struct value){.kind = VALUE_MISSING};
}

static bool has(struct writer *writer, struct value schema, const char *key)
{
    return get(writer, schema, key).kind != VALUE_MISSING;
}

static bool is_word(struct value value, const char *word)
{
    return value.kind == VALUE_STRING && text_is(value.text, word);
}

/* `pattern` with the next of `parts` in place of each %. */
static struct text fill(struct writer *writer, const char *pattern, const struct text *parts)
{
    struct text out = TEXT("");
    for (const char *mark; (mark = strchr(pattern, '%')); pattern = mark + 1) {
        jinja_append(writer->context, &out, (struct text){pattern, (size_t)(mark - pattern), NULL});
        jinja_append(writer->context, &out, *parts++);
    }
    jinja_append(writer->context, &out, text_of(pattern));
    return out;
}

#define FILL(writer, pattern, ...) fill(writer, pattern, (const struct text[]){__VA_ARGS__})

static void add_item(struct writer *writer, struct text *list, const char *separator, struct text item)
{
    if (list->length > 0 && item.length > 0)
        jinja_append(writer->context, list, text_of(separator));
    jinja_append(writer->context, list, item);
}

/* The description as comment lines, each with its line end. An empty line stays empty. */
static struct text describe(struct writer *writer, struct value schema, struct text indent)
{
    struct value description = get(writer, schema, "description");
    struct text out = TEXT("");
    if (!jinja_truth(description))
        return out;
    struct text text = jinja_expect_string(writer->context, description);
    for (size_t start = 0, end = 0; start <= text.length; start = ++end) {
        while (end < text.length && text.bytes[end] != '\n')
            end++;
        jinja_append(writer->context, &out,
                     start < end ? FILL(writer, "%// %\n", indent, text_part(text, start, end)) : TEXT("\n"));
    }
    return out;
}

/* The comment lines above a field or an array's item: its description, and then its bounds. */
static struct text comment(struct writer *writer, struct value schema, struct text indent)
{
    static const char *const bounds[][2] = {
        {"string", "maxLength"}, {"string", "minLength"}, {"string", "pattern"},
        {"number", "maximum"},   {"number", "minimum"},   {"integer", "maximum"},
        {"integer", "minimum"},  {"array", "maxItems"},   {"array", "minItems"},
    };
    struct text out = describe(writer, schema, indent);
    if (has(writer, schema, "$ref") || has(writer, schema, "anyOf") || has(writer, schema, "enum"))
        return out;
    struct value type = get(writer, schema, "type");
    struct text line = TEXT("");
    for (size_t i = 0; i < COUNT_OF(bounds); i++) {
        const char *key = bounds[i][1];
        if (is_word(type, bounds[i][0]) && has(writer, schema, key))
            add_item(
                writer, &line, ", ",
                FILL(writer, "%: %", text_of(key), jinja_str(writer->context, get(writer, schema, key))));
    }
    return line.length > 0 ? FILL(writer, "%%// %\n", out, indent, line) : out;
}

static struct text write_type(struct writer *writer, struct value schema, struct text indent);

static struct text write_field(struct writer *writer, struct entry property, bool required,
                               struct text indent)
{
    const struct json_style style = {.item_separator = TEXT(", "), .key_separator = TEXT(": ")};
    struct text above = comment(writer, property.value, indent);
    struct value usual = get(writer, property.value, "default");
    if (is_given(usual))
        above = FILL(writer, "%%// Default: %\n", above, indent,
                     is_number(usual) ? jinja_str(writer->context, usual)
                                      : jinja_to_json(writer->context, usual, &style));
    return FILL(writer, required ? "%%%: %" : "%%%?: %", above, indent, property.key.text,
                write_type(writer, property.value, indent));
}

/* The lines between an object's braces. */
struct members {
    struct text fields;   /* the required ones first */
    struct text in_order; /* the same fields, by name alone */
    struct text others;   /* from additionalProperties */
};

static void write_fields(struct writer *writer, struct value schema, struct text indent,
                         struct members *members)
{
    struct dict *required_names = jinja_dict_new(writer->context);
    struct list names =
        has(writer, schema, "required") ? list_of(writer, get(writer, schema, "required")) : (struct list){0};
    for (size_t i = 0; i < names.count; i++)
        jinja_dict_set(writer->context, required_names, names.items[i], NONE);
    const struct dict *properties = dict_of(writer, get(writer, schema, "properties"));
    struct text optional = TEXT("");
    for (size_t i = 0; i < properties->count; i++) {
        bool required = jinja_dict_find(writer->context, required_names, properties->entries[i].key);
        struct text field = write_field(writer, properties->entries[i], required, indent);
        add_item(writer, required ? &members->fields : &optional, ",\n", field);
        add_item(writer, &members->in_order, ",\n", field);
    }
    add_item(writer, &members->fields, ",\n", optional);
}

static struct members write_members(struct writer *writer, struct value schema, struct text indent)
{
    struct value definitions = get(writer, schema, "$defs");
    for (size_t i = 0; jinja_truth(definitions) && i < dict_of(writer, definitions)->count; i++)
        jinja_dict_set(writer->context, writer->definitions, definitions.dict->entries[i].key,
                       definitions.dict->entries[i].value);
    struct members members = {TEXT(""), TEXT(""), TEXT("")};
    struct value others = get(writer, schema, "additionalProperties");
    bool forbidden = others.kind == VALUE_BOOLEAN && !others.integer;
    if (is_given(others))
        members.others = FILL(writer, "%[k: string]: %", indent,
                              forbidden ? TEXT("never") : write_type(writer, others, indent));
    if (has(writer, schema, "properties"))
        write_fields(writer, schema, indent, &members);
    return members;
}

static struct text enclose(struct writer *writer, struct members members, struct text indent)
{
    add_item(writer, &members.fields, ",\n", members.others);
    return members.fields.length > 0 ? FILL(writer, "{\n%\n%}", members.fields, indent) : TEXT("{}");
}

static struct text write_array(struct writer *writer, struct value items, struct text indent)
{
    if (!jinja_truth(items))
        return TEXT("Array<any>");
    struct text inner = FILL(writer, "%  ", indent);
    struct text above = comment(writer, items, inner);
    if (above.length == 0)
        return FILL(writer, "Array<%>", write_type(writer, items, indent));
    return FILL(writer, "Array<\n%%%\n%>", above, inner, write_type(writer, items, inner), indent);
}

static struct text write_reference(struct writer *writer, struct text target)
{
    if (text_is(target, "#")) {
        writer->refers_to_root = true;
        return TEXT("parameters");
    }
    require(writer, text_starts_with(target, TEXT(DEFINITIONS)));
    struct text name = text_from(target, jinja_find_last(writer->context, target, TEXT("/")) + 1);
    const struct value *definition =
        jinja_dict_find(writer->context, writer->definitions, string_value(name));
    require(writer, definition && definition->kind == VALUE_DICT);
    return name;
}

static bool fits_type(struct value value, struct value type)
{
    bool is_huge = value.kind == VALUE_HUGE_INTEGER;
    return value.kind == VALUE_NONE   ? true
           : is_word(type, "string")  ? value.kind == VALUE_STRING
           : is_word(type, "number")  ? is_number(value) || is_huge
           : is_word(type, "integer") ? is_integer(value) || is_huge
                                      : !is_word(type, "boolean") || value.kind == VALUE_BOOLEAN;
}

/* The values must fit `type`, which names one type and perhaps null. Strings are quoted but not escaped. */
static struct text write_enum(struct writer *writer, struct list values, struct value type)
{
    if (type.kind == VALUE_LIST) {
        const struct value *names = type.list.items;
        bool is_pair = type.list.count == 2;
        require(writer,
                is_pair ? is_word(names[0], "null") || is_word(names[1], "null") : type.list.count == 1);
        type = names[is_pair && is_word(names[0], "null")];
    }
    struct text out = TEXT("");
    for (size_t i = 0; i < values.count; i++) {
        require(writer, fits_type(values.items[i], type));
        add_item(writer, &out, " | ",
                 FILL(writer, values.items[i].kind == VALUE_STRING ? "\"%\"" : "%",
                      jinja_str(writer->context, values.items[i])));
    }
    return out;
}

/* In a list of types, an object's properties and an array's items are left out. */
static struct text write_type_list(struct writer *writer, struct list types)
{
    static const char *const spellings[][2] = {
        {"string", "string"}, {"number", "number"}, {"integer", "number"},   {"boolean", "boolean"},
        {"null", "null"},     {"object", "{}"},     {"array", "Array<any>"},
    };
    struct text out = TEXT("");
    for (size_t i = 0; i < types.count; i++) {
        size_t row = 0;
        while (!is_word(types.items[i], spellings[row][0]))
            require(writer, ++row < COUNT_OF(spellings));
        add_item(writer, &out, " | ", text_of(spellings[row][1]));
    }
    return out;
}

static struct text write_choices(struct writer *writer, struct list choices, struct text indent)
{
    struct text out = TEXT("");
    for (size_t i = 0; i < choices.count; i++) {
        jinja_append(writer->context, &out, i > 0 ? TEXT(" | ") : TEXT(""));
        jinja_append(writer->context, &out, write_type(writer, choices.items[i], indent));
    }
    return out;
}

/* `indent` is that of the line on which the type starts. JSON's limit on nesting bounds the recursion. */
static struct text write_type(struct writer *writer, struct value schema, struct text indent)
{
    if (schema.kind == VALUE_BOOLEAN)
        return schema.integer ? TEXT("any") : TEXT("null");
    if (dict_of(writer, schema)->count == 0)
        return TEXT("any");
    struct value type = get(writer, schema, "type");
    if (has(writer, schema, "$ref"))
        return write_reference(writer, jinja_expect_string(writer->context, get(writer, schema, "$ref")));
    if (has(writer, schema, "anyOf"))
        return write_choices(writer, list_of(writer, get(writer, schema, "anyOf")), indent);
    if (has(writer, schema, "enum"))
        return write_enum(writer, list_of(writer, get(writer, schema, "enum")), type);
    if (type.kind == VALUE_LIST)
        return write_type_list(writer, type.list);
    if (is_word(type, "object"))
        return enclose(writer, write_members(writer, schema, FILL(writer, "%  ", indent)), indent);
    if (is_word(type, "array"))
        return write_array(writer, get(writer, schema, "items"), indent);
    require(writer, type.kind == VALUE_STRING);
    return is_word(type, "integer") ? TEXT("number") : type.text;
}

/* An interface for each definition, and then the function's type. Parameters that refer to themselves get an
 * interface too, which has only the fields, by name. */
static struct text write_function(struct writer *writer, struct value function)
{
    const struct text margin = TEXT("");
    struct value schema = get(writer, function, "parameters");
    struct members members = {margin, margin, margin};
    if (jinja_truth(schema))
        members = write_members(writer, dict_value(dict_of(writer, schema)), TEXT("  "));
    struct text out = TEXT("");
    struct text parameters = TEXT("parameters");
    if (writer->refers_to_root)
        out = FILL(writer, "interface % %\n", parameters,
                   enclose(writer, (struct members){.fields = members.in_order, .others = margin}, margin));
    else
        parameters = enclose(writer, members, margin);

    /* A definition may bring more of them, which can be referred to but get no interface. */
    struct list definitions = jinja_dict_view(writer->context, writer->definitions, VALUE_DICT_ITEMS);
    for (size_t i = 0; i < definitions.count; i++) {
        struct text name = definitions.items[i].list.items[0].text;
        struct value definition = dict_value(dict_of(writer, definitions.items[i].list.items[1]));
        jinja_append(writer->context, &out,
                     FILL(writer, "%interface % %\n", describe(writer, definition, margin), name,
                          write_type(writer, definition, margin)));
    }
    struct text name = has(writer, function, "name")
                           ? jinja_str(writer->context, get(writer, function, "name"))
                           : TEXT("function");
    return FILL(writer, "%%type % = (_: %) => any;\n", out, describe(writer, function, margin), name,
                parameters);
}

struct declaration {
    const cJSON *tools;
    cJSON *text;
};

static void declare(struct context *context, void *argument)
{
    struct declaration *declaration = argument;
    struct list tools = jinja_items(context, jinja_from_json(context, declaration->tools));
    struct writer writer = {.context = context};
    struct text out = TEXT("");
    for (size_t i = 0; i < tools.count; i++) {
        writer = (struct writer){.context = context, .definitions = jinja_dict_new(context)};
        struct value function = get(&writer, tools.items[i], "function");
        if (is_word(get(&writer, tools.items[i], "type"), "function") && jinja_truth(function))
            jinja_append(context, &out, write_function(&writer, function));
    }
    if (out.length > 0)
        out = FILL(&writer, "# Tools\n\n## functions\nnamespace functions {\n%}\n", out);
    /* base/json.h says how a string holds its NUL. */
    out = jinja_replace(context, out, TEXT("\0"), TEXT("\xC0\x80"), -1);
    declaration->text = cJSON_CreateString(jinja_c_string(context, out));
}

cJSON *kimi_tools_declare(const cJSON *sorted)
{
    struct context context = {.limits = JINJA_DEFAULT_LIMITS};
    struct declaration declaration = {.tools = sorted};
    struct error ignored;
    jinja_guard(&context, declare, &declaration, &ignored);
    jinja_context_free(&context);
    return declaration.text;
}
