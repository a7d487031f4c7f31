/* Python's arithmetic, comparisons and sorting. Integers have 64 bits, and overflow is an error. */
#include <math.h>

#include "base/numbers.h"
#include "coordinator/text/jinja/value.h"

const char *jinja_operation_symbol(enum operation operation)
{
    static const char *const symbols[] = {"+",  "-",  "*", "/",  "//", "%",  "**", "~",
                                          "==", "!=", "<", "<=", ">",  ">=", "in", "not in"};
    return symbols[operation];
}

__attribute__((noreturn)) static void refuse_operands(struct context *context, enum operation operation,
                                                      struct value left, struct value right)
{
    if (left.kind == VALUE_UNDEFINED || right.kind == VALUE_UNDEFINED)
        jinja_refuse(context, left.kind == VALUE_UNDEFINED ? left : right, "an operand");
    jinja_fail(context, "`%s` does not apply to %s and %s", jinja_operation_symbol(operation),
               jinja_type_name(left), jinja_type_name(right));
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static int64_t calculate_integers(struct context *context, enum operation operation, int64_t left,
                                  int64_t right)
{
    int64_t result = 0;
    bool overflow = false;
    if (operation == OPERATION_ADD) {
        overflow = __builtin_add_overflow(left, right, &result);
    } else if (operation == OPERATION_SUBTRACT) {
        overflow = __builtin_sub_overflow(left, right, &result);
    } else if (operation == OPERATION_MULTIPLY) {
        overflow = __builtin_mul_overflow(left, right, &result);
    } else if (operation == OPERATION_POWER) {
        overflow = power_overflows(left, right, &result);
    } else if (right == 0) {
        jinja_fail(context, "division by zero");
    } else if (right == -1) {
        overflow = operation == OPERATION_FLOOR_DIVIDE && __builtin_mul_overflow(left, right, &result);
    } else {
        bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        result = operation == OPERATION_MODULO ? left % right + (rounded_up ? right : 0)
                                               : left / right - rounded_up;
    }
    if (overflow)
        jinja_fail(context, "%lld %s %lld does not fit in 64 bits", (long long)left,
                   jinja_operation_symbol(operation), (long long)right);
    return result;
}

static double divide_floats(struct context *context, enum operation operation, double left, double right)
{
    if (right == 0)
        jinja_fail(context, "division by zero");
    if (operation == OPERATION_DIVIDE)
        return left / right;
    double remainder = fmod(left, right);
    double quotient = round((left - remainder) / right);
    if (remainder != 0 && (remainder < 0) != (right < 0)) {
        remainder += right;
        quotient -= 1;
    }
    return operation == OPERATION_MODULO ? copysign(remainder, right) : copysign(quotient, left / right);
}

static double calculate_floats(struct context *context, enum operation operation, double left, double right)
{
    switch (operation) {
    case OPERATION_ADD:
        return left + right;
    case OPERATION_SUBTRACT:
        return left - right;
    case OPERATION_MULTIPLY:
        return left * right;
    case OPERATION_POWER:
        if (isfinite(left) && isfinite(right) && !isfinite(pow(left, right)))
            jinja_fail(context, "%g ** %g is not a finite real number", left, right);
        return pow(left, right);
    default:
        return divide_floats(context, operation, left, right);
    }
}

static struct value add_strings(struct context *context, struct value left, struct value right)
{
    if (right.markup && !left.markup)
        left.text = jinja_escape_html(context, left.text);
    if (left.markup && !right.markup)
        right.text = jinja_escape_html(context, right.text);
    left.markup |= right.markup;
    jinja_append(context, &left.text, right.text);
    return left;
}

static struct value repeat(struct context *context, struct value sequence, int64_t times)
{
    struct value result = sequence;
    if (sequence.kind == VALUE_STRING) {
        result.text = TEXT("");
        jinja_append_repeated(context, &result.text, sequence.text, times);
    } else {
        result.list = (struct list){0};
        for (int64_t i = 0; i < times && sequence.list.count; i++)
            jinja_push_all(context, &result.list, sequence.list);
    }
    return result;
}

static bool is_repeatable(struct value value)
{
    return value.kind == VALUE_STRING || is_list_or_tuple(value);
}

struct value jinja_calculate(struct context *context, enum operation operation, struct value left,
                             struct value right)
{
    if (operation == OPERATION_CONCATENATE) {
        struct text joined = jinja_str(context, left);
        jinja_append(context, &joined, jinja_str(context, right));
        return string_value(joined);
    }
    if (is_integer(left) && is_integer(right) && operation != OPERATION_DIVIDE &&
        (operation != OPERATION_POWER || right.integer >= 0))
        return integer_value(calculate_integers(context, operation, left.integer, right.integer));
    if (is_number(left) && is_number(right))
        return float_value(calculate_floats(context, operation, jinja_expect_number(context, left),
                                            jinja_expect_number(context, right)));
    if (operation == OPERATION_ADD && left.kind == VALUE_STRING && right.kind == VALUE_STRING)
        return add_strings(context, left, right);
    if (operation == OPERATION_ADD && is_list_or_tuple(left) && left.kind == right.kind) {
        jinja_push_all(context, &left.list, right.list);
        return left;
    }
    if (operation == OPERATION_MULTIPLY && is_repeatable(left) && is_integer(right))
        return repeat(context, left, right.integer);
    if (operation == OPERATION_MULTIPLY && is_integer(left) && is_repeatable(right))
        return repeat(context, right, left.integer);
    if (operation == OPERATION_MODULO && left.kind == VALUE_STRING && !left.markup)
        return string_value(jinja_format_percent(context, left.text, right));
    refuse_operands(context, operation, left, right);
}

/* Holds any integer and any double exactly. */
static long double widen(struct value number)
{
    return number.kind == VALUE_FLOAT ? (long double)number.real : (long double)number.integer;
}

static size_t common_prefix(struct context *context, struct list left, struct list right)
{
    size_t at = 0;
    jinja_enter(context);
    while (at < MIN(left.count, right.count) && jinja_equal(context, left.items[at], right.items[at]))
        at++;
    jinja_leave(context);
    return at;
}

static bool dicts_equal(struct context *context, const struct dict *left, const struct dict *right)
{
    bool equal = left->count == right->count;
    jinja_enter(context);
    for (size_t i = 0; equal && i < left->count; i++) {
        const struct value *other = jinja_dict_find(context, right, left->entries[i].key);
        equal = other && jinja_equal(context, left->entries[i].value, *other);
    }
    jinja_leave(context);
    return equal;
}

static bool contains(struct context *context, struct value container, struct value part)
{
    if (container.kind == VALUE_STRING)
        return jinja_find(context, container.text, jinja_expect_string(context, part)) != NOT_FOUND;
    if (container.kind == VALUE_DICT)
        return jinja_dict_find(context, container.dict, part) != NULL;
    struct list items = holds_list(container) ? container.list : jinja_items(context, container);
    for (size_t i = 0; i < items.count; i++) {
        if (!jinja_equal(context, items.items[i], part))
            continue;
        if (container.kind == VALUE_GENERATOR)
            *container.unread = (struct list){items.items + i + 1, items.count - i - 1, NULL};
        return true;
    }
    return false;
}

/* A dict's keys or items, whose order does not count. */
static bool views_equal(struct context *context, struct value left, struct value right)
{
    bool equal = left.list.count == right.list.count;
    jinja_enter(context);
    for (size_t i = 0; equal && i < left.list.count; i++)
        equal = contains(context, right, left.list.items[i]);
    jinja_leave(context);
    return equal;
}

bool jinja_equal(struct context *context, struct value left, struct value right)
{
    jinja_spend(context, 1);
    if (is_number(left) && is_number(right))
        return widen(left) == widen(right);
    if (left.kind != right.kind)
        return false;
    switch (left.kind) {
    case VALUE_STRING:
    case VALUE_HUGE_INTEGER:
        jinja_spend(context, left.text.length == right.text.length ? left.text.length / 64 : 0);
        return text_equal(left.text, right.text);
    case VALUE_RANGE:
        return jinja_equal(context, list_value(VALUE_LIST, jinja_items(context, left)),
                           list_value(VALUE_LIST, jinja_items(context, right)));
    case VALUE_LIST:
    case VALUE_TUPLE:
        return left.list.count == right.list.count &&
               common_prefix(context, left.list, right.list) == left.list.count;
    case VALUE_DICT_KEYS:
    case VALUE_DICT_ITEMS:
        return views_equal(context, left, right);
    case VALUE_DICT_VALUES:
        return left.list.items == right.list.items;
    case VALUE_DICT:
        return left.dict == right.dict || dicts_equal(context, left.dict, right.dict);
    case VALUE_NAMESPACE:
        return left.dict == right.dict;
    case VALUE_GENERATOR:
        return left.unread == right.unread;
    case VALUE_LOOP:
        return left.loop == right.loop;
    case VALUE_MACRO:
        return left.macro.definition == right.macro.definition;
    case VALUE_FUNCTION:
        return left.function.builtin == right.function.builtin && left.function.self == right.function.self;
    default:
        return true;
    }
}

static bool numbers_ordered(enum operation operation, long double left, long double right)
{
    return operation == OPERATION_LESS            ? left < right
           : operation == OPERATION_LESS_OR_EQUAL ? left <= right
           : operation == OPERATION_GREATER       ? left > right
                                                  : left >= right;
}

static bool ordered(struct context *context, enum operation operation, struct value left, struct value right)
{
    while (is_list_or_tuple(left) && left.kind == right.kind) {
        size_t at = common_prefix(context, left.list, right.list);
        if (at == MIN(left.list.count, right.list.count))
            return numbers_ordered(operation, left.list.count, right.list.count);
        left = left.list.items[at];
        right = right.list.items[at];
    }
    if (is_number(left) && is_number(right))
        return numbers_ordered(operation, widen(left), widen(right));
    if (left.kind != VALUE_STRING || right.kind != VALUE_STRING)
        refuse_operands(context, operation, left, right);
    /* UTF-8 sorts as its code points do. */
    size_t shorter = MIN(left.text.length, right.text.length);
    jinja_spend(context, shorter / 64);
    int difference = memcmp(left.text.bytes, right.text.bytes, shorter);
    return difference ? numbers_ordered(operation, difference, 0)
                      : numbers_ordered(operation, left.text.length, right.text.length);
}

bool jinja_compare(struct context *context, enum operation operation, struct value left, struct value right)
{
    if (operation == OPERATION_EQUAL || operation == OPERATION_NOT_EQUAL)
        return jinja_equal(context, left, right) == (operation == OPERATION_EQUAL);
    if (operation == OPERATION_IN || operation == OPERATION_NOT_IN)
        return contains(context, right, left) == (operation == OPERATION_IN);
    return ordered(context, operation, left, right);
}

struct list jinja_sort(struct context *context, struct list items, struct list keys, bool reverse)
{
    size_t count = items.count;
    size_t *order = jinja_allocate(context, count * sizeof *order);
    size_t *merged = jinja_allocate(context, count * sizeof *merged);
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        jinja_spend(context, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count);
            size_t end = MIN(middle + width, count);
            for (size_t at = start, left = start, right = middle; at < end; at++) {
                bool take_right =
                    left == middle ||
                    (right < end && ordered(context, reverse ? OPERATION_GREATER : OPERATION_LESS,
                                            keys.items[order[right]], keys.items[order[left]]));
                merged[at] = order[take_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    struct list sorted = {0};
    for (size_t i = 0; i < count; i++)
        jinja_push(context, &sorted, items.items[order[i]]);
    return sorted;
}
