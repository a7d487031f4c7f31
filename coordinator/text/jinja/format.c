/* Python's two format languages, `%` and str.format. Both parse into one field description. */
#include <math.h>

#include "coordinator/text/jinja/value.h"

enum {
    LARGEST_WIDTH = 100000
};

struct field {
    struct text fill;
    char align; /* one of <>^=, or 0 for the type's own */
    char sign;  /* + or space, or 0 */
    char type;  /* 0 if none is given */
    bool grouped;
    int width;
    int precision; /* -1 if none is given */
};

/* Takes and returns the first byte of `*rest` if it is among `choices`; else 0. */
static char take_any(struct text *rest, const char *choices)
{
    if (rest->length == 0 || !rest->bytes[0] || !strchr(choices, rest->bytes[0]))
        return 0;
    *rest = text_from(*rest, 1);
    return rest->bytes[-1];
}

static int take_number(struct context *context, struct text *rest)
{
    int number = 0;
    for (char digit; (digit = take_any(rest, "0123456789"));) {
        number = number * 10 + digit - '0';
        if (number > LARGEST_WIDTH)
            jinja_fail(context, "a number in a format is above %d, which is the limit", LARGEST_WIDTH);
    }
    return number;
}

/* Takes what precedes the first of `stops`, or everything. */
static struct text take_until(struct text *rest, const char *stops)
{
    size_t at = 0;
    while (at < rest->length && !(rest->bytes[at] && strchr(stops, rest->bytes[at])))
        at++;
    struct text taken = text_part(*rest, 0, at);
    *rest = text_from(*rest, at);
    return taken;
}

static struct text group_thousands(struct context *context, struct text digits)
{
    size_t whole = strspn(jinja_c_string(context, digits), "0123456789");
    struct text grouped = TEXT("");
    for (size_t at = 0; at < digits.length; at++) {
        if (at > 0 && at < whole && (whole - at) % 3 == 0)
            jinja_append(context, &grouped, TEXT(","));
        jinja_append(context, &grouped, text_part(digits, at, at + 1));
    }
    return grouped;
}

static struct text unsigned_digits(struct context *context, const struct field *field, struct value value)
{
    struct text digits = TEXT("");
    if (field->type ? strchr("diuxXo", field->type) != NULL : is_integer(value)) {
        int64_t integer = jinja_expect_integer(context, value);
        char format[] = {
            '%', '.', '*', 'l', 'l', field->type && strchr("xXo", field->type) ? field->type : 'u', 0};
        jinja_printf(context, &digits, format, field->precision > 0 ? field->precision : 1,
                     integer < 0 ? -(unsigned long long)integer : (unsigned long long)integer);
    } else if (field->type == '%') {
        jinja_printf(context, &digits, "%.*f%%", field->precision,
                     100 * fabs(jinja_expect_number(context, value)));
    } else if (field->type) {
        char format[] = {'%', '.', '*', field->type, 0};
        jinja_printf(context, &digits, format, field->precision, fabs(jinja_expect_number(context, value)));
    } else if (field->precision < 0) {
        digits = jinja_str(context, float_value(fabs(value.real)));
    } else {
        jinja_fail(context, "a number's precision needs a type, as in {:.2f}");
    }
    return field->grouped ? group_thousands(context, digits) : digits;
}

static void append_field(struct context *context, struct text *out, struct field field, struct value value)
{
    struct text sign = TEXT("");
    struct text body;
    if (field.type == 's' || (!field.type && !is_number(value))) {
        body = jinja_expect_string(context, value);
        if (field.precision >= 0)
            body.length = jinja_character_offset(context, body, field.precision);
        field.align = field.align && field.align != '=' ? field.align : '<';
    } else {
        body = unsigned_digits(context, &field, value);
        double number = jinja_expect_number(context, value);
        sign =
            signbit(number) && !isnan(number) ? TEXT("-") : (struct text){&field.sign, field.sign != 0, NULL};
    }
    int64_t missing = field.width - (int64_t)(sign.length + jinja_count_characters(context, body));
    int64_t after = field.align == '<' ? missing : field.align == '^' ? missing - missing / 2 : 0;
    jinja_append(context, out, field.align == '=' ? sign : TEXT(""));
    jinja_append_repeated(context, out, field.fill, missing - after);
    jinja_append(context, out, field.align == '=' ? TEXT("") : sign);
    jinja_append(context, out, body);
    jinja_append_repeated(context, out, field.fill, after);
}

/* `conversion` is s or r. */
static struct value convert(struct context *context, struct value value, char conversion)
{
    struct text text = TEXT("");
    if (conversion == 'r')
        jinja_append_repr(context, &text, value);
    else
        text = jinja_str(context, value);
    return string_value(text);
}

static struct field take_percent_field(struct context *context, struct text *rest)
{
    struct field field = {.fill = TEXT(" "), .align = '>'};
    bool zeros = false;
    for (char flag; (flag = take_any(rest, "-+ 0"));) {
        if (flag == '-')
            field.align = '<';
        else if (flag == '0')
            zeros = true;
        else if (field.sign != '+')
            field.sign = flag;
    }
    field.width = take_number(context, rest);
    field.precision = take_any(rest, ".") ? take_number(context, rest) : -1;
    field.type = take_any(rest, "srdiuxXoeEfFgG");
    if (!field.type)
        jinja_fail(context, "a %% format goes on with '%.*s'; the types are s r d i u x X o e E f F g G",
                   SHOW(*rest));
    if (zeros && field.align != '<' && !strchr("sr", field.type)) {
        field.fill = TEXT("0");
        field.align = '=';
    }
    return field;
}

struct text jinja_format_percent(struct context *context, struct text format, struct value arguments)
{
    struct list values = arguments.kind == VALUE_TUPLE ? arguments.list : (struct list){&arguments, 1, NULL};
    struct text out = TEXT("");
    size_t used = 0;
    jinja_spend(context, format.length);
    while (jinja_append(context, &out, take_until(&format, "%")), take_any(&format, "%")) {
        if (take_any(&format, "%")) {
            jinja_append(context, &out, TEXT("%"));
            continue;
        }
        const struct value *found = NULL;
        if (take_any(&format, "(")) {
            struct value key = string_value(take_until(&format, ")"));
            if (take_any(&format, ")") && arguments.kind == VALUE_DICT)
                found = jinja_dict_find(context, arguments.dict, key);
        } else if (used < values.count) {
            found = &values.items[used++];
        }
        if (!found)
            jinja_fail(context, "a %% format asks for an argument that is not given");
        struct value value = *found;
        struct field field = take_percent_field(context, &format);
        if (strchr("sr", field.type)) {
            value = convert(context, value, field.type);
            field.type = 's';
        } else if (strchr("diu", field.type) && value.kind == VALUE_FLOAT && fabs(value.real) < 0x1p63) {
            value = integer_value((int64_t)value.real);
        }
        append_field(context, &out, field, value);
    }
    /* Python lets anything that can be subscripted by a key go unused. */
    if (used < values.count && arguments.kind != VALUE_DICT && arguments.kind != VALUE_LIST &&
        arguments.kind != VALUE_UNDEFINED)
        jinja_fail(context, "a %% format uses %zu of its %zu arguments; it must use all", used, values.count);
    return out;
}

static struct field parse_brace_field(struct context *context, struct text specification)
{
    struct field field = {.fill = TEXT(" ")};
    size_t fill_length = jinja_character_offset(context, specification, 1);
    struct text rest = text_from(specification, fill_length);
    bool filled = (field.align = take_any(&rest, "<>^=")) != 0;
    if (filled) {
        field.fill = text_part(specification, 0, fill_length);
    } else {
        rest = specification;
        field.align = take_any(&rest, "<>^=");
    }
    field.sign = take_any(&rest, "+ ");
    if (take_any(&rest, "0")) {
        field.fill = filled ? field.fill : TEXT("0");
        field.align = field.align ? field.align : '=';
    }
    field.width = take_number(context, &rest);
    field.grouped = field.align != '=' && take_any(&rest, ",");
    field.precision = take_any(&rest, ".") ? take_number(context, &rest) : -1;
    field.type = take_any(&rest, "sdxXoeEfFgG%");
    if (rest.length)
        jinja_fail(context, "the format specification '%.*s' is not supported", SHOW(specification));
    return field;
}

static struct value key_of(struct context *context, struct text name)
{
    struct text rest = name;
    int number = take_number(context, &rest);
    return name.length && rest.length == 0 ? integer_value(number) : string_value(name);
}

/* Reads `0`, `name`, `name.attribute[key]` or nothing, which means the next positional argument. */
static struct value take_argument(struct context *context, struct text *rest, struct list positional,
                                  const struct dict *keywords, int64_t *next)
{
    struct text name = take_until(rest, ".[!:}");
    struct value key = name.length ? key_of(context, name) : integer_value((*next)++);
    const struct value *found = key.kind == VALUE_STRING ? jinja_dict_find(context, keywords, key)
                                : (size_t)key.integer < positional.count ? &positional.items[key.integer]
                                                                         : NULL;
    if (!found)
        jinja_fail(context, "a format asks for the argument {%.*s}, which is not given", SHOW(name));
    struct value value = *found;
    for (char step; (step = take_any(rest, ".["));) {
        if (step == '.') {
            value = jinja_attribute(context, value, take_until(rest, ".[!:}"));
        } else {
            value = jinja_item(context, value, key_of(context, take_until(rest, "]")));
            take_any(rest, "]");
        }
    }
    return value;
}

struct text jinja_format_braces(struct context *context, struct text format, struct list positional,
                                const struct dict *keywords)
{
    struct text out = TEXT("");
    int64_t next = 0;
    jinja_spend(context, format.length);
    for (char brace;
         jinja_append(context, &out, take_until(&format, "{}")), (brace = take_any(&format, "{}"));) {
        if (take_any(&format, brace == '{' ? "{" : "}")) {
            jinja_append_code(context, &out, brace);
            continue;
        }
        if (brace == '}')
            jinja_fail(context, "a format has a single }; write }} for a brace");
        struct value value = take_argument(context, &format, positional, keywords, &next);
        if (text_starts_with(format, TEXT("!s")) || text_starts_with(format, TEXT("!r"))) {
            value = convert(context, value, format.bytes[1]);
            format = text_from(format, 2);
        }
        struct text specification = take_any(&format, ":") ? take_until(&format, "}") : TEXT("");
        if (!take_any(&format, "}"))
            jinja_fail(context, "a format has a { with no }; write {{ for a brace");
        if (specification.length)
            append_field(context, &out, parse_brace_field(context, specification), value);
        else
            jinja_append(context, &out, jinja_str(context, value));
    }
    return out;
}
