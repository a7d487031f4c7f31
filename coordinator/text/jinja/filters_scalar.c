/* The filters that take their input as one string, number or value. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "coordinator/text/jinja/builtin.h"

static struct text input_text(const struct call *call)
{
    return jinja_str(call->context, call->self);
}

static struct value argument_or(const struct call *call, int index, struct value otherwise)
{
    return call->arguments[index].kind == VALUE_MISSING ? otherwise : call->arguments[index];
}

static struct value apply_default(const struct call *call)
{
    bool absent =
        call->self.kind == VALUE_UNDEFINED || (jinja_truth(call->arguments[1]) && !jinja_truth(call->self));
    return absent ? argument_or(call, 0, string_value(TEXT(""))) : call->self;
}

static struct value to_string(const struct call *call)
{
    return like_self(call, input_text(call));
}

enum marking {
    MARK_AS_IT_IS,
    MARK_ESCAPING_ONCE,
    MARK_ESCAPING_ALWAYS,
};

static struct value mark(const struct call *call)
{
    struct text text = input_text(call);
    if (call->variant == MARK_ESCAPING_ALWAYS || (call->variant == MARK_ESCAPING_ONCE && !call->self.markup))
        text = jinja_escape_html(call->context, text);
    return (struct value){.kind = VALUE_STRING, .markup = true, .text = text};
}

static struct value change_case(const struct call *call)
{
    return like_self(call,
                     jinja_change_case(call->context, input_text(call), (enum letter_case)call->variant));
}

/* Unlike str.title, a word starts only after white space, a hyphen or an opening bracket. */
static struct value title(const struct call *call)
{
    struct context *context = call->context;
    struct text out = TEXT("");
    for (struct text rest = input_text(call); rest.length;) {
        size_t end = 0;
        for (bool in_word = true; in_word && end < rest.length;) {
            int32_t code = jinja_next_code(rest, &end);
            in_word = !jinja_is_space(code) && !(code > 0 && code < 0x80 && strchr("-({[<", code));
        }
        size_t second = jinja_character_offset(context, rest, 1);
        jinja_append(context, &out, jinja_change_case(context, text_part(rest, 0, second), CASE_UPPER));
        jinja_append(context, &out, jinja_change_case(context, text_part(rest, second, end), CASE_LOWER));
        rest = text_from(rest, end);
    }
    return string_value(out);
}

static struct value trim(const struct call *call)
{
    bool chosen = is_given(call->arguments[0]);
    struct text characters = chosen ? jinja_expect_string(call->context, call->arguments[0]) : TEXT("");
    return like_self(call,
                     jinja_strip(call->context, input_text(call), chosen ? &characters : NULL, SIDE_BOTH));
}

static struct value replace(const struct call *call)
{
    struct context *context = call->context;
    return string_value(jinja_replace(context, input_text(call), jinja_str(context, call->arguments[0]),
                                      jinja_str(context, call->arguments[1]), integer_argument(call, 2, -1)));
}

static struct value center(const struct call *call)
{
    return like_self(call, jinja_pad(call->context, input_text(call), integer_argument(call, 0, 80),
                                     TEXT(" "), SIDE_BOTH));
}

/* A string as it is, or that many spaces. */
static struct text indentation(struct context *context, struct value width)
{
    if (width.kind == VALUE_STRING)
        return width.text;
    return jinja_pad(context, TEXT(""), jinja_expect_integer(context, width), TEXT(" "), SIDE_LEFT);
}

static struct value indent(const struct call *call)
{
    struct context *context = call->context;
    struct text prefix = indentation(context, argument_or(call, 0, integer_value(4)));
    struct text rest = jinja_expect_string(context, call->self);
    jinja_append(context, &rest, TEXT("\n"));
    struct text out = jinja_truth(call->arguments[1]) ? prefix : TEXT("");
    jinja_append(context, &out, jinja_take_line(context, &rest, false));
    while (rest.length) {
        struct text line = jinja_take_line(context, &rest, false);
        jinja_append(context, &out, TEXT("\n"));
        if (line.length || jinja_truth(call->arguments[2]))
            jinja_append(context, &out, prefix);
        jinja_append(context, &out, line);
    }
    return like_self(call, out);
}

static struct value shorten(const struct call *call)
{
    struct context *context = call->context;
    int64_t length = integer_argument(call, 0, 255);
    int64_t leeway = integer_argument(call, 3, 5);
    struct value ending = argument_or(call, 2, string_value(TEXT("...")));
    int64_t ending_length = (int64_t)jinja_count_characters(context, jinja_expect_string(context, ending));
    if (length < ending_length || leeway < 0)
        jinja_fail(context, "truncate needs a length of at least %lld, and a leeway of at least 0",
                   (long long)ending_length);
    if ((int64_t)jinja_length(context, call->self) - leeway <= length)
        return call->self;
    struct text kept = jinja_expect_string(context, call->self);
    kept.length = jinja_character_offset(context, kept, length - ending_length);
    size_t space = jinja_truth(call->arguments[1]) ? NOT_FOUND : jinja_find_last(context, kept, TEXT(" "));
    kept.length = MIN(kept.length, space);
    return jinja_calculate(context, OPERATION_ADD, like_self(call, kept), ending);
}

static struct value count_words(const struct call *call)
{
    struct text text = input_text(call);
    int64_t count = 0;
    bool in_word = false;
    jinja_spend(call->context, text.length);
    for (size_t at = 0; at < text.length;) {
        int32_t code = jinja_next_code(text, &at);
        bool was_in_word = in_word;
        in_word = code == '_' || jinja_is_alphanumeric(code);
        count += in_word && !was_in_word;
    }
    return integer_value(count);
}

static struct value format(const struct call *call)
{
    struct dict keywords = call->rest.keywords;
    if (keywords.count && call->rest.positional.count)
        jinja_fail(call->context, "format takes positional or keyword arguments, but not both");
    return jinja_calculate(call->context, OPERATION_MODULO, to_string(call),
                           keywords.count ? dict_value(&keywords)
                                          : list_value(VALUE_TUPLE, call->rest.positional));
}

/* transformers' own version, which is Python's json.dumps. */
static struct value to_json(const struct call *call)
{
    struct context *context = call->context;
    struct json_style style = {
        .ascii = jinja_truth(call->arguments[0]),
        .multiline = is_given(call->arguments[1]),
        .sort_keys = jinja_truth(call->arguments[3]),
        .item_separator = TEXT(", "),
        .key_separator = TEXT(": "),
    };
    if (style.multiline) {
        style.indent = indentation(context, call->arguments[1]);
        style.item_separator = TEXT(",");
    }
    if (is_given(call->arguments[2])) {
        struct list separators = jinja_items(context, call->arguments[2]);
        if (separators.count != 2)
            jinja_fail(context, "tojson got %zu separators; it needs one for items and one for keys",
                       separators.count);
        style.item_separator = jinja_expect_string(context, separators.items[0]);
        style.key_separator = jinja_expect_string(context, separators.items[1]);
    }
    return string_value(jinja_to_json(context, call->self, &style));
}

static bool is_ascii_digit(char byte)
{
    return byte >= '0' && byte <= '9';
}

/* A string without the white space and underscores that Python allows in a number; NULL if C would accept
 * more. */
static char *number_spelling(struct context *context, struct text text)
{
    text = jinja_strip(context, text, NULL, SIDE_BOTH);
    char *plain = jinja_allocate(context, text.length + 1);
    size_t length = 0;
    jinja_spend_bytes(context, text.length);
    for (size_t at = 0; at < text.length; at++) {
        char byte = text.bytes[at];
        if (byte == '\0' || byte == '(')
            return NULL;
        if (byte != '_' || at == 0 || at + 1 == text.length || !is_ascii_digit(text.bytes[at - 1]) ||
            !is_ascii_digit(text.bytes[at + 1]))
            plain[length++] = byte;
    }
    return length ? plain : NULL;
}

/* Python's float(); false where it would raise a ValueError or TypeError. */
static bool read_float(struct context *context, struct value value, double *real)
{
    if (is_number(value) || value.kind == VALUE_UNDEFINED) {
        *real = jinja_expect_number(context, value);
        return true;
    }
    bool written = value.kind == VALUE_STRING || value.kind == VALUE_HUGE_INTEGER;
    const char *spelling = written ? number_spelling(context, value.text) : NULL;
    if (!spelling || strpbrk(spelling, "xX"))
        return false;
    char *end;
    *real = strtod(spelling, &end);
    return *end == '\0';
}

static struct value to_float(const struct call *call)
{
    double real;
    return read_float(call->context, call->self, &real) ? float_value(real)
                                                        : argument_or(call, 0, float_value(0));
}

static bool read_integer(struct context *context, struct text text, int64_t base, int64_t *integer)
{
    char *spelling = number_spelling(context, text);
    if (!spelling || base < 0 || base == 1 || base > 36)
        return false;
    const char *unsigned_part = spelling + (*spelling == '-' || *spelling == '+');
    int prefix = unsigned_part[0] == '0' ? unsigned_part[1] | 0x20 : 0;
    int prefix_base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    base = base ? base : prefix_base;
    /* strtoll knows only 0x, so the other two become leading zeros. */
    if (base == prefix_base && base < 10 && is_ascii_digit(unsigned_part[2]))
        spelling[unsigned_part + 1 - spelling] = '0';
    char *end;
    errno = 0;
    *integer = strtoll(spelling, &end, (int)base);
    if (*end == '\0' && errno)
        jinja_fail(context, "the integer %.*s does not fit in 64 bits", SHOW(text));
    return *end == '\0';
}

static struct value to_integer(const struct call *call)
{
    struct value self = call->self;
    int64_t integer;
    double real;
    if (self.kind == VALUE_HUGE_INTEGER)
        return self;
    if (is_integer(self))
        return integer_value(self.integer);
    if (self.kind == VALUE_STRING &&
        read_integer(call->context, self.text, integer_argument(call, 1, 10), &integer))
        return integer_value(integer);
    if (!read_float(call->context, self, &real) || isnan(real) || (isinf(real) && self.kind == VALUE_STRING))
        return argument_or(call, 0, integer_value(0));
    if (fabs(real) >= 0x1p63)
        jinja_fail(call->context, "%g does not fit in a 64-bit integer", real);
    return integer_value((int64_t)real);
}

static struct value absolute(const struct call *call)
{
    double real = jinja_expect_number(call->context, call->self);
    if (call->self.kind == VALUE_FLOAT)
        return float_value(fabs(real));
    return jinja_calculate(call->context, OPERATION_MULTIPLY, call->self, integer_value(real < 0 ? -1 : 1));
}

static struct value round_number(const struct call *call)
{
    struct context *context = call->context;
    double real = jinja_expect_number(context, call->self);
    int64_t digits = integer_argument(call, 0, 0);
    struct text method = jinja_expect_string(context, argument_or(call, 1, string_value(TEXT("common"))));
    if (digits < -18 || digits > 300)
        jinja_fail(context, "round's precision is %lld; it must be from -18 to 300", (long long)digits);
    double scale = pow(10, (double)digits);
    if (text_is(method, "ceil") || text_is(method, "floor"))
        return float_value((text_is(method, "ceil") ? ceil(real * scale) : floor(real * scale)) / scale +
                           0.0);
    if (!text_is(method, "common"))
        jinja_fail(context, "round's method is '%.*s'; it must be common, ceil or floor", SHOW(method));
    if (digits < 0) {
        double unit = pow(10, (double)-digits);
        double units = nearbyint(real / unit);
        if (!is_integer(call->self))
            return float_value(units * unit);
        return jinja_calculate(context, OPERATION_MULTIPLY, integer_value((int64_t)units),
                               integer_value((int64_t)unit));
    }
    if (is_integer(call->self))
        return integer_value(call->self.integer);
    /* printf rounds the exact binary value, as Python does. */
    struct text rounded = TEXT("");
    jinja_printf(context, &rounded, "%.*f", (int)digits, real);
    return float_value(strtod(jinja_c_string(context, rounded), NULL));
}

const struct builtin jinja_scalar_filters[] = {
    {"abs", absolute, "", 0},
    {"capitalize", change_case, "", CASE_CAPITALIZE},
    {"center", center, "width?", 0},
    {"d", apply_default, "default_value? boolean?", 0},
    {"default", apply_default, "default_value? boolean?", 0},
    {"e", mark, "", MARK_ESCAPING_ONCE},
    {"escape", mark, "", MARK_ESCAPING_ONCE},
    {"float", to_float, "default?", 0},
    {"forceescape", mark, "", MARK_ESCAPING_ALWAYS},
    {"format", format, "*", 0},
    {"indent", indent, "width? first? blank?", 0},
    {"int", to_integer, "default? base?", 0},
    {"lower", change_case, "", CASE_LOWER},
    {"replace", replace, "old new count?", 0},
    {"round", round_number, "precision? method?", 0},
    {"safe", mark, "", MARK_AS_IT_IS},
    {"string", to_string, "", 0},
    {"title", title, "", 0},
    {"tojson", to_json, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"trim", trim, "chars?", 0},
    {"truncate", shorten, "length? killwords? end? leeway?", 0},
    {"upper", change_case, "", CASE_UPPER},
    {"wordcount", count_words, "", 0},
    {0},
};
