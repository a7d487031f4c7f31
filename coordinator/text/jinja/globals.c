/* The functions that every template can call: Jinja's own, and the two that transformers adds. */
#include <time.h>

#include "coordinator/text/jinja/builtin.h"

enum {
    LONGEST_RANGE = 100000 /* as in Jinja's sandbox */
};

static struct value range(const struct call *call)
{
    struct value value = {.kind = VALUE_RANGE};
    bool has_start = is_given(call->arguments[1]);
    value.range.start = has_start ? jinja_expect_integer(call->context, call->arguments[0]) : 0;
    value.range.stop = jinja_expect_integer(call->context, call->arguments[has_start]);
    value.range.step = integer_argument(call, 2, 1);
    if (value.range.step == 0)
        jinja_fail(call->context, "a range's step is 0; it must be positive or negative");
    size_t length = jinja_length(call->context, value);
    if (length > LONGEST_RANGE)
        jinja_fail(call->context, "a range has %zu items; the limit is %d", length, LONGEST_RANGE);
    return value;
}

static void copy_entries(struct context *context, struct dict *target, const struct dict *source)
{
    for (size_t i = 0; i < source->count; i++)
        jinja_dict_set(context, target, source->entries[i].key, source->entries[i].value);
}

static void copy_pairs(struct context *context, struct dict *target, struct list pairs)
{
    for (size_t i = 0; i < pairs.count; i++) {
        struct list pair = jinja_items(context, pairs.items[i]);
        if (pair.count != 2)
            jinja_fail(context, "an entry for a dict has %zu parts; it needs a key and a value", pair.count);
        jinja_dict_set(context, target, pair.items[0], pair.items[1]);
    }
}

/* dict() and namespace(): from a dict or pairs, and then from keywords. */
static struct value make_mapping(const struct call *call)
{
    struct context *context = call->context;
    struct dict *dict = jinja_dict_new(context);
    struct list positional = call->rest.positional;
    if (positional.count > 1)
        jinja_fail(context, "dict() and namespace() take at most one positional argument, not %zu",
                   positional.count);
    if (positional.count && positional.items[0].kind == VALUE_DICT)
        copy_entries(context, dict, positional.items[0].dict);
    else if (positional.count)
        copy_pairs(context, dict, jinja_items(context, positional.items[0]));
    copy_entries(context, dict, &call->rest.keywords);
    return (struct value){.kind = (enum value_kind)call->variant, .dict = dict};
}

/* The function that joiner() returns. Its `self` holds the separator, and whether the function has been
 * called before. */
static struct value next_separator(const struct call *call)
{
    struct value *state = call->self.list.items;
    bool first = !jinja_truth(state[1]);
    state[1] = boolean_value(true);
    return first ? string_value(TEXT("")) : state[0];
}

static struct value joiner(const struct call *call)
{
    static const struct builtin next = {"a joiner", next_separator, "", 0};
    struct value separator = is_given(call->arguments[0]) ? call->arguments[0] : string_value(TEXT(", "));
    return jinja_bind(call->context, &next, jinja_pair(call->context, separator, boolean_value(false)));
}

static struct value raise_exception(const struct call *call)
{
    struct text message = jinja_str(call->context, call->arguments[0]);
    jinja_fail(call->context, "%.*s", SHOW(message));
}

/* Python's datetime.now() has microseconds and no time zone. */
static struct value strftime_now(const struct call *call)
{
    struct context *context = call->context;
    struct text format = jinja_expect_string(context, call->arguments[0]);
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);

    struct text out = TEXT("");
    for (const char *at = jinja_c_string(context, format); *at;) {
        size_t length = *at == '%' ? 1 + strspn(at + 1, "-_0^#EO") : strcspn(at, "%");
        int letter = *at == '%' ? at[length] | 0x20 : 0;
        bool directive = (letter >= 'a' && letter <= 'z') || (letter && at[length] == '%');
        struct text piece = {at, length + directive, NULL};
        at += piece.length;
        jinja_spend(context, 20);
        if (!directive) {
            jinja_append(context, &out, piece);
        } else if (text_is(piece, "%f")) {
            jinja_printf(context, &out, "%06ld", now.tv_nsec / 1000);
        } else if (!text_is(piece, "%z") && !text_is(piece, "%Z")) {
            char field[128];
            size_t written = strftime(field, sizeof field, jinja_c_string(context, piece), &local);
            jinja_append(context, &out, (struct text){field, written, NULL});
        }
    }
    return string_value(out);
}

const struct builtin jinja_globals[] = {
    {"dict", make_mapping, "*", VALUE_DICT},
    {"joiner", joiner, "sep?", 0},
    {"namespace", make_mapping, "*", VALUE_NAMESPACE},
    {"raise_exception", raise_exception, "message", 0},
    {"range", range, "start stop? step?", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
