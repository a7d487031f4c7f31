/* The Python values that a template handles, and the operations on them. A value may be copied freely; what
 * it points to lives as long as the context. Only namespaces, generators and loops are mutable. */
#pragma once

#include "coordinator/text/jinja/text.h"

enum value_kind {
    VALUE_MISSING,   /* an argument that was not passed; a template never holds one */
    VALUE_UNDEFINED, /* `text` is the name that was not found */
    VALUE_NONE,
    VALUE_BOOLEAN, /* stored in `integer` */
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_HUGE_INTEGER, /* from JSON, beyond 64 bits: `text` can be printed, but allows no arithmetic */
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_DICT_KEYS, /* the three dict views are stored in `list` */
    VALUE_DICT_VALUES,
    VALUE_DICT_ITEMS,
    VALUE_RANGE,
    VALUE_GENERATOR, /* what `map` and `select` give: always true, has no length, can be read once */
    VALUE_DICT,
    VALUE_NAMESPACE, /* stored in `dict` */
    VALUE_MACRO,
    VALUE_FUNCTION,
    VALUE_LOOP,
};

struct list {
    struct value *items;
    size_t count;
    struct room *room;
};

struct value {
    enum value_kind kind;
    bool markup; /* a string that went through `safe` or `escape`: `+` escapes what is added to it */
    union {
        int64_t integer;
        double real;
        struct text text;
        struct list list;
        struct list *unread;
        struct dict *dict;
        struct loop *loop;
        struct {
            int64_t start, stop, step;
        } range;
        struct {
            const struct node *definition;
            struct scope *scope;
        } macro;
        struct {
            const struct builtin *builtin;
            const struct value *self; /* NULL unless it is a method */
        } function;
    };
};

struct entry {
    struct value key;
    struct value value;
};

/* Keeps the order of insertion. All zeros is an empty one. */
struct dict {
    struct entry *entries;
    size_t count;
    struct room *room;
    uint32_t *slots; /* only once it is large: a hash table of entry index + 1 */
    size_t slot_count;
};

#define NONE ((struct value){.kind = VALUE_NONE})

static inline struct value undefined_value(struct text name)
{
    return (struct value){.kind = VALUE_UNDEFINED, .text = name};
}

static inline struct value boolean_value(bool truth)
{
    return (struct value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline struct value integer_value(int64_t integer)
{
    return (struct value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline struct value float_value(double real)
{
    return (struct value){.kind = VALUE_FLOAT, .real = real};
}

static inline struct value string_value(struct text text)
{
    return (struct value){.kind = VALUE_STRING, .text = text};
}

static inline struct value list_value(enum value_kind kind, struct list list)
{
    return (struct value){.kind = kind, .list = list};
}

static inline struct value dict_value(struct dict *dict)
{
    return (struct value){.kind = VALUE_DICT, .dict = dict};
}

static inline bool is_integer(struct value value)
{
    return value.kind == VALUE_INTEGER || value.kind == VALUE_BOOLEAN;
}

static inline bool is_number(struct value value)
{
    return is_integer(value) || value.kind == VALUE_FLOAT;
}

static inline bool is_list_or_tuple(struct value value)
{
    return value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

static inline bool holds_list(struct value value)
{
    return is_list_or_tuple(value) || value.kind == VALUE_DICT_KEYS || value.kind == VALUE_DICT_VALUES ||
           value.kind == VALUE_DICT_ITEMS;
}

/* Whether an optional argument was passed, and is not none. */
static inline bool is_given(struct value value)
{
    return value.kind != VALUE_MISSING && value.kind != VALUE_NONE;
}

/* value.c */

struct value jinja_from_json(struct context *context, const cJSON *json);
struct value jinja_generator(struct context *context, struct list items);
struct value jinja_pair(struct context *context, struct value first, struct value second);
void jinja_push(struct context *context, struct list *list, struct value value);
void jinja_push_all(struct context *context, struct list *list, struct list more);

struct dict *jinja_dict_new(struct context *context);
/* NULL if the key is absent. */
struct value *jinja_dict_find(struct context *context, const struct dict *dict, struct value key);
void jinja_dict_set(struct context *context, struct dict *dict, struct value key, struct value value);
/* `view` is VALUE_DICT_KEYS, VALUE_DICT_VALUES or VALUE_DICT_ITEMS. */
struct list jinja_dict_view(struct context *context, const struct dict *dict, enum value_kind view);

const char *jinja_type_name(struct value value);
/* Fails, saying that `value` is undefined or is not `wanted`. */
void jinja_refuse(struct context *context, struct value value, const char *wanted) __attribute__((noreturn));
int64_t jinja_expect_integer(struct context *context, struct value value);
double jinja_expect_number(struct context *context, struct value value);
struct text jinja_expect_string(struct context *context, struct value value);

/* A missing argument is false. */
bool jinja_truth(struct value value);
size_t jinja_length(struct context *context, struct value value);
/* What a `for` would visit. Uses up a generator. */
struct list jinja_items(struct context *context, struct value value);

/* operators.c */

enum operation {
    OPERATION_ADD,
    OPERATION_SUBTRACT,
    OPERATION_MULTIPLY,
    OPERATION_DIVIDE,
    OPERATION_FLOOR_DIVIDE,
    OPERATION_MODULO,
    OPERATION_POWER,
    OPERATION_CONCATENATE,
    OPERATION_EQUAL,
    OPERATION_NOT_EQUAL,
    OPERATION_LESS,
    OPERATION_LESS_OR_EQUAL,
    OPERATION_GREATER,
    OPERATION_GREATER_OR_EQUAL,
    OPERATION_IN,
    OPERATION_NOT_IN,
};

const char *jinja_operation_symbol(enum operation operation);
/* For the operations up to OPERATION_CONCATENATE. */
struct value jinja_calculate(struct context *context, enum operation operation, struct value left,
                             struct value right);
/* For the remaining operations. */
bool jinja_compare(struct context *context, enum operation operation, struct value left, struct value right);
bool jinja_equal(struct context *context, struct value left, struct value right);
/* A stable sort of `items` by the parallel list `keys`. */
struct list jinja_sort(struct context *context, struct list items, struct list keys, bool reverse);

/* access.c */

/* `subject.name` prefers a method to an item, and `subject[key]` an item to a method. */
struct value jinja_attribute(struct context *context, struct value subject, struct text name);
struct value jinja_item(struct context *context, struct value subject, struct value key);
/* `bounds` is start, stop and step, each an integer or none. */
struct value jinja_slice(struct context *context, struct value subject, const struct value bounds[3]);

/* print.c and format.c */

struct text jinja_str(struct context *context, struct value value);
void jinja_append_repr(struct context *context, struct text *out, struct value value);
/* \xe9, \u4e2d or \U0001f600. */
void jinja_append_escape(struct context *context, struct text *out, int32_t code);

struct json_style {
    bool ascii;
    bool sort_keys;
    bool multiline;
    struct text indent;
    struct text item_separator;
    struct text key_separator;
};

struct text jinja_to_json(struct context *context, struct value value, const struct json_style *style);
/* `format % arguments` and `format.format(...)`. */
struct text jinja_format_percent(struct context *context, struct text format, struct value arguments);
struct text jinja_format_braces(struct context *context, struct text format, struct list positional,
                                const struct dict *keywords);
