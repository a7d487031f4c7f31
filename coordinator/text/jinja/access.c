/* Attributes, items and slices. As in Jinja, what is absent is undefined, but nothing can be taken from a
 * value that is itself undefined. */
#include "base/numbers.h"
#include "coordinator/text/jinja/interpreter.h"

/* The dict methods that change their dict. Jinja's sandbox makes them undefined, so `dict.pop` is undefined
 * even if the dict has an item named "pop". */
static bool would_change_dict(struct text name)
{
    return text_is(name, "clear") || text_is(name, "pop") || text_is(name, "popitem") ||
           text_is(name, "setdefault") || text_is(name, "update");
}

/* What Python's getattr would find; missing if nothing. */
static struct value find_attribute(struct context *context, struct value subject, struct text name)
{
    if (subject.kind == VALUE_NAMESPACE) {
        const struct value *found = jinja_dict_find(context, subject.dict, string_value(name));
        return found ? *found : (struct value){0};
    }
    if (subject.kind == VALUE_LOOP)
        return jinja_loop_attribute(context, subject.loop, name);
    if (subject.kind == VALUE_DICT && would_change_dict(name))
        return undefined_value(name);
    const struct builtin *method = jinja_find_method(subject, name);
    return method ? jinja_bind(context, method, subject) : (struct value){0};
}

/* What Python's subscript would find; missing if nothing. */
static struct value find_item(struct context *context, struct value subject, struct value key)
{
    struct value missing = {0};
    if (subject.kind == VALUE_DICT && key.kind != VALUE_LIST && key.kind != VALUE_DICT) {
        const struct value *found = jinja_dict_find(context, subject.dict, key);
        return found ? *found : missing;
    }
    if (!is_integer(key) ||
        !(is_list_or_tuple(subject) || subject.kind == VALUE_STRING || subject.kind == VALUE_RANGE))
        return missing;
    int64_t count = (int64_t)jinja_length(context, subject);
    int64_t index = key.integer < 0 ? key.integer + count : key.integer;
    if (index < 0 || index >= count)
        return missing;
    if (subject.kind == VALUE_RANGE)
        return integer_value(
            (int64_t)((uint64_t)subject.range.start + (uint64_t)index * (uint64_t)subject.range.step));
    if (subject.kind != VALUE_STRING)
        return subject.list.items[index];
    size_t start = jinja_character_offset(context, subject.text, key.integer);
    size_t end = start;
    if (end < subject.text.length)
        jinja_next_code(subject.text, &end);
    subject.text = text_part(subject.text, start, end);
    return subject;
}

struct value jinja_attribute(struct context *context, struct value subject, struct text name)
{
    if (subject.kind == VALUE_UNDEFINED)
        jinja_fail(context, "'%.*s' is undefined, so it has no attribute '%.*s'", SHOW(subject.text),
                   SHOW(name));
    struct value found = find_attribute(context, subject, name);
    if (found.kind == VALUE_MISSING)
        found = find_item(context, subject, string_value(name));
    return found.kind == VALUE_MISSING ? undefined_value(name) : found;
}

struct value jinja_item(struct context *context, struct value subject, struct value key)
{
    if (subject.kind == VALUE_UNDEFINED)
        jinja_refuse(context, subject, "something with items");
    struct value found = find_item(context, subject, key);
    if (found.kind == VALUE_MISSING && key.kind == VALUE_STRING)
        found = find_attribute(context, subject, key.text);
    if (found.kind != VALUE_MISSING)
        return found;
    return undefined_value(key.kind == VALUE_STRING ? key.text : TEXT("an item that is not there"));
}

static int64_t clamp_bound(struct context *context, struct value bound, int64_t count, bool backwards,
                           int64_t otherwise)
{
    if (!is_given(bound))
        return otherwise;
    int64_t index = jinja_expect_integer(context, bound);
    index += index < 0 ? count : 0;
    return backwards ? MIN(MAX(index, -1), count - 1) : MIN(MAX(index, 0), count);
}

static struct list slice_list(struct context *context, struct list list, const struct value bounds[3],
                              int64_t step)
{
    int64_t count = (int64_t)list.count;
    bool backwards = step < 0;
    int64_t start = clamp_bound(context, bounds[0], count, backwards, backwards ? count - 1 : 0);
    int64_t stop = clamp_bound(context, bounds[1], count, backwards, backwards ? -1 : count);
    if (step == 1 && start < stop)
        return (struct list){list.items + start, (size_t)(stop - start), list.room};
    struct list part = {0};
    step = MIN(MAX(step, -count), count);
    for (int64_t at = start; backwards ? at > stop : at < stop; at += step)
        jinja_push(context, &part, list.items[at]);
    return part;
}

static struct text slice_text(struct context *context, struct text text, const struct value bounds[3],
                              int64_t step)
{
    if (step == 1) {
        size_t offsets[2] = {0, text.length};
        for (int i = 0; i < 2; i++)
            if (is_given(bounds[i]))
                offsets[i] = jinja_character_offset(context, text, jinja_expect_integer(context, bounds[i]));
        return text_part(text, offsets[0], MAX(offsets[0], offsets[1]));
    }
    struct list characters = slice_list(context, jinja_items(context, string_value(text)), bounds, step);
    struct text part = TEXT("");
    for (size_t i = 0; i < characters.count; i++)
        jinja_append(context, &part, characters.items[i].text);
    return part;
}

static struct value slice_range(struct context *context, struct value range, const struct value bounds[3],
                                int64_t step)
{
    int64_t count = (int64_t)jinja_length(context, range);
    bool backwards = step < 0;
    int64_t results[3] = {clamp_bound(context, bounds[0], count, backwards, backwards ? count - 1 : 0),
                          clamp_bound(context, bounds[1], count, backwards, backwards ? -1 : count), step};
    for (int i = 0; i < 3; i++)
        if (__builtin_mul_overflow(results[i], range.range.step, &results[i]) ||
            (i < 2 && __builtin_add_overflow(results[i], range.range.start, &results[i])))
            jinja_fail(context, "this slice of a range does not fit in 64 bits");
    return (struct value){.kind = VALUE_RANGE, .range = {results[0], results[1], results[2]}};
}

struct value jinja_slice(struct context *context, struct value subject, const struct value bounds[3])
{
    int64_t step = is_given(bounds[2]) ? jinja_expect_integer(context, bounds[2]) : 1;
    if (step == 0)
        jinja_fail(context, "a slice's step is 0; it must be positive or negative");
    if (subject.kind == VALUE_STRING)
        subject.text = slice_text(context, subject.text, bounds, step);
    else if (is_list_or_tuple(subject))
        subject.list = slice_list(context, subject.list, bounds, step);
    else if (subject.kind == VALUE_RANGE)
        subject = slice_range(context, subject, bounds, step);
    else
        jinja_refuse(context, subject, "a list or string to slice");
    return subject;
}
