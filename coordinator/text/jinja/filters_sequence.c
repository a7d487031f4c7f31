/* The filters that go through their input's items. Those that are generators in Jinja give one here too,
 * though they do their work at once. */
#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/text/jinja/builtin.h"

static struct list input_items(const struct call *call)
{
    return jinja_items(call->context, call->self);
}

/* Follows an `attribute` argument such as "function.name" or "0". `otherwise` may stand in for what is
 * undefined. */
static struct value follow(struct context *context, struct value item, struct value path,
                           struct value otherwise)
{
    if (!is_given(path))
        return item;
    for (bool last = false; !last;) {
        struct value key = path;
        last = true;
        if (path.kind == VALUE_STRING) {
            size_t dot = jinja_find(context, path.text, TEXT("."));
            last = dot == NOT_FOUND;
            key.text.length = MIN(dot, path.text.length);
            path.text = text_from(path.text, key.text.length + !last);
            size_t digits = 0;
            while (digits < key.text.length && key.text.bytes[digits] >= '0' && key.text.bytes[digits] <= '9')
                digits++;
            if (digits && digits == key.text.length)
                key = integer_value(strtoll(jinja_c_string(context, key.text), NULL, 10));
        }
        item = jinja_item(context, item, key);
        if (item.kind == VALUE_UNDEFINED && is_given(otherwise))
            item = otherwise;
    }
    return item;
}

/* What each item is compared by. */
static struct list keys_of(struct context *context, struct list items, struct value path,
                           struct value case_sensitive)
{
    struct list keys = {0};
    for (size_t i = 0; i < items.count; i++) {
        struct value key = follow(context, items.items[i], path, NONE);
        if (key.kind == VALUE_STRING && !jinja_truth(case_sensitive))
            key.text = jinja_change_case(context, key.text, CASE_LOWER);
        jinja_push(context, &keys, key);
    }
    return keys;
}

static struct value length(const struct call *call)
{
    return integer_value((int64_t)jinja_length(call->context, call->self));
}

static struct value to_list(const struct call *call)
{
    return call->self.kind == VALUE_LIST ? call->self : list_value(VALUE_LIST, input_items(call));
}

static struct value end_item(const struct call *call)
{
    struct value self = call->self;
    if (self.kind == VALUE_GENERATOR && call->variant == SIDE_RIGHT)
        jinja_refuse(call->context, self, "something that can be reversed");
    if (self.kind != VALUE_STRING)
        self = to_list(call);
    if (call->self.kind == VALUE_GENERATOR && self.list.count)
        *call->self.unread = (struct list){self.list.items + 1, self.list.count - 1, NULL};
    return jinja_item(call->context, self, integer_value(call->variant == SIDE_LEFT ? 0 : -1));
}

static struct value reverse(const struct call *call)
{
    struct value self = call->self.kind == VALUE_STRING ? call->self : to_list(call);
    struct value reversed = jinja_slice(call->context, self, (struct value[]){NONE, NONE, integer_value(-1)});
    bool lazy = self.kind != VALUE_STRING && call->self.kind != VALUE_GENERATOR;
    return lazy ? jinja_generator(call->context, reversed.list) : reversed;
}

static struct value join(const struct call *call)
{
    struct context *context = call->context;
    struct text separator =
        call->arguments[0].kind == VALUE_MISSING ? TEXT("") : jinja_str(context, call->arguments[0]);
    struct list items = input_items(call);
    struct text joined = TEXT("");
    for (size_t i = 0; i < items.count; i++) {
        jinja_append(context, &joined, i ? separator : TEXT(""));
        jinja_append(context, &joined,
                     jinja_str(context, follow(context, items.items[i], call->arguments[1], NONE)));
    }
    return string_value(joined);
}

static struct list input_pairs(const struct call *call)
{
    if (call->self.kind != VALUE_DICT)
        jinja_refuse(call->context, call->self, "a dict");
    return jinja_dict_view(call->context, call->self.dict, VALUE_DICT_ITEMS);
}

static struct value dict_items(const struct call *call)
{
    return jinja_generator(call->context,
                           call->self.kind == VALUE_UNDEFINED ? (struct list){0} : input_pairs(call));
}

static struct value sort_dict(const struct call *call)
{
    struct context *context = call->context;
    struct text by =
        is_given(call->arguments[1]) ? jinja_expect_string(context, call->arguments[1]) : TEXT("key");
    if (!text_is(by, "key") && !text_is(by, "value"))
        jinja_fail(context, "dictsort is by '%.*s'; it must be by key or value", SHOW(by));
    struct list pairs = input_pairs(call);
    struct list keys = keys_of(context, pairs, integer_value(text_is(by, "value")), call->arguments[0]);
    return list_value(VALUE_LIST, jinja_sort(context, pairs, keys, jinja_truth(call->arguments[2])));
}

/* `attribute` may name several, between commas. Each key is a list, so equal keys need not be ordered. */
static struct value sort(const struct call *call)
{
    struct context *context = call->context;
    struct list items = input_items(call);
    struct list keys = {0};
    for (size_t i = 0; i < items.count; i++)
        jinja_push(context, &keys, list_value(VALUE_LIST, (struct list){0}));
    struct value rest = call->arguments[2];
    for (size_t comma = 0; comma != NOT_FOUND;) {
        struct value path = rest;
        comma = rest.kind == VALUE_STRING ? jinja_find(context, rest.text, TEXT(",")) : NOT_FOUND;
        if (comma != NOT_FOUND) {
            path.text.length = comma;
            rest.text = text_from(rest.text, comma + 1);
        }
        struct list column = keys_of(context, items, path, call->arguments[1]);
        for (size_t i = 0; i < items.count; i++)
            jinja_push(context, &keys.items[i].list, column.items[i]);
    }
    return list_value(VALUE_LIST, jinja_sort(context, items, keys, jinja_truth(call->arguments[0])));
}

static struct value unique(const struct call *call)
{
    struct context *context = call->context;
    struct list items = input_items(call);
    struct list keys = keys_of(context, items, call->arguments[1], call->arguments[0]);
    struct dict seen = {0};
    for (size_t i = 0; i < items.count; i++)
        if (!jinja_dict_find(context, &seen, keys.items[i]))
            jinja_dict_set(context, &seen, keys.items[i], items.items[i]);
    return jinja_generator(context, jinja_dict_view(context, &seen, VALUE_DICT_VALUES));
}

static struct value extreme(const struct call *call)
{
    struct list items = input_items(call);
    struct list keys = keys_of(call->context, items, call->arguments[1], call->arguments[0]);
    size_t best = 0;
    for (size_t i = 1; i < items.count; i++)
        if (jinja_compare(call->context, (enum operation)call->variant, keys.items[i], keys.items[best]))
            best = i;
    return jinja_item(call->context, list_value(VALUE_LIST, items), integer_value((int64_t)best));
}

static struct value sum(const struct call *call)
{
    struct context *context = call->context;
    struct list items = input_items(call);
    struct value total = is_given(call->arguments[1]) ? call->arguments[1] : integer_value(0);
    for (size_t i = 0; i < items.count; i++)
        total = jinja_calculate(context, OPERATION_ADD, total,
                                follow(context, items.items[i], call->arguments[0], NONE));
    return total;
}

static struct value batch(const struct call *call)
{
    struct context *context = call->context;
    struct list items = input_items(call);
    int64_t size = jinja_expect_integer(context, call->arguments[0]);
    if (size < 1)
        jinja_fail(context, "a batch's size is %lld; it must be at least 1", (long long)size);
    struct list rows = {0};
    for (size_t start = 0; start < items.count; start += (size_t)size) {
        struct list row = {items.items + start, MIN((size_t)size, items.count - start), NULL};
        while (row.count < (size_t)size && is_given(call->arguments[1]))
            jinja_push(context, &row, call->arguments[1]);
        jinja_push(context, &rows, list_value(VALUE_LIST, row));
    }
    return jinja_generator(context, rows);
}

/* Takes the first positional argument off `*arguments`. */
static struct value shift(struct context *context, struct arguments *arguments, const char *what)
{
    struct list *positional = &arguments->positional;
    if (positional->count == 0)
        jinja_fail(context, "this filter needs %s as an argument", what);
    *positional = (struct list){positional->items + 1, positional->count - 1, NULL};
    return positional->items[-1];
}

/* `map`, `select` and their relatives take any false input, even none, as empty. */
static struct list lenient_items(const struct call *call)
{
    return jinja_truth(call->self) ? input_items(call) : (struct list){0};
}

static struct value map(const struct call *call)
{
    struct context *context = call->context;
    struct list items = lenient_items(call);
    struct arguments arguments = call->rest;
    struct list mapped = {0};
    const struct value *path = jinja_dict_find(context, &arguments.keywords, string_value(TEXT("attribute")));
    const struct value *otherwise =
        jinja_dict_find(context, &arguments.keywords, string_value(TEXT("default")));
    if (path && arguments.positional.count == 0) {
        if (arguments.keywords.count > (otherwise ? 2U : 1U))
            jinja_fail(context, "map(attribute=...) takes no other argument than default");
        for (size_t i = 0; i < items.count; i++)
            jinja_push(context, &mapped,
                       follow(context, items.items[i], *path, otherwise ? *otherwise : NONE));
    } else if (items.count) {
        struct text name = jinja_expect_string(context, shift(context, &arguments, "a filter's name"));
        const struct builtin *filter = jinja_find_filter(name);
        if (!filter)
            jinja_unknown(context, "filter", name);
        for (size_t i = 0; i < items.count; i++)
            jinja_push(context, &mapped, jinja_call_builtin(context, filter, items.items[i], &arguments));
    }
    return jinja_generator(context, mapped);
}

enum {
    SELECT_REJECTING = 1,
    SELECT_BY_ATTRIBUTE = 2,
};

static struct value select_items(const struct call *call)
{
    struct context *context = call->context;
    struct list items = lenient_items(call);
    struct arguments arguments = call->rest;
    struct value path =
        call->variant & SELECT_BY_ATTRIBUTE ? shift(context, &arguments, "an attribute's name") : NONE;
    const struct builtin *test = NULL;
    if (arguments.positional.count && items.count) {
        struct text name = jinja_expect_string(context, shift(context, &arguments, "a test's name"));
        test = jinja_find_test(name);
        if (!test)
            jinja_unknown(context, "test", name);
    }
    struct list kept = {0};
    for (size_t i = 0; i < items.count; i++) {
        struct value tested = follow(context, items.items[i], path, NONE);
        bool passed = jinja_truth(test ? jinja_call_builtin(context, test, tested, &arguments) : tested);
        if (passed != ((call->variant & SELECT_REJECTING) != 0))
            jinja_push(context, &kept, items.items[i]);
    }
    return jinja_generator(context, kept);
}

/* Like a dot, but never an item of a dict. */
static struct value attribute(const struct call *call)
{
    struct text name = jinja_expect_string(call->context, call->arguments[0]);
    if (call->self.kind == VALUE_DICT && !jinja_find_method(call->self, name))
        return undefined_value(name);
    return jinja_attribute(call->context, call->self, name);
}

const struct builtin jinja_sequence_filters[] = {
    {"attr", attribute, "name", 0},
    {"batch", batch, "linecount fill_with?", 0},
    {"count", length, "", 0},
    {"dictsort", sort_dict, "case_sensitive? by? reverse?", 0},
    {"first", end_item, "", SIDE_LEFT},
    {"items", dict_items, "", 0},
    {"join", join, "d? attribute?", 0},
    {"last", end_item, "", SIDE_RIGHT},
    {"length", length, "", 0},
    {"list", to_list, "", 0},
    {"map", map, "*", 0},
    {"max", extreme, "case_sensitive? attribute?", OPERATION_GREATER},
    {"min", extreme, "case_sensitive? attribute?", OPERATION_LESS},
    {"reject", select_items, "*", SELECT_REJECTING},
    {"rejectattr", select_items, "*", SELECT_REJECTING | SELECT_BY_ATTRIBUTE},
    {"reverse", reverse, "", 0},
    {"select", select_items, "*", 0},
    {"selectattr", select_items, "*", SELECT_BY_ATTRIBUTE},
    {"sort", sort, "reverse? case_sensitive? attribute?", 0},
    {"sum", sum, "attribute? start?", 0},
    {"unique", unique, "case_sensitive? attribute?", 0},
    {0},
};
