/* Values as text: Python's str, repr and json.dumps. A value whose Python text holds an address is
 * refused. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "coordinator/text/jinja/value.h"

/* The shortest digits that read back the same, with an exponent outside 1e-4 to 1e16. */
static void append_float(struct context *context, struct text *out, double real)
{
    if (!isfinite(real)) {
        jinja_append(context, out, isnan(real) ? TEXT("nan") : real < 0 ? TEXT("-inf") : TEXT("inf"));
        return;
    }
    char scientific[32];
    int decimals = -1;
    do {
        jinja_spend(context, 20);
        snprintf(scientific, sizeof scientific, "%.*e", ++decimals, real);
        /* Doubles are twice as far apart above a power of two as below, so there the digits above may read
         * back when the nearest do not. */
        char *last_digit = strchr(scientific, 'e') - 1;
        if (fabs(strtod(scientific, NULL)) < fabs(real) && *last_digit != '9')
            ++*last_digit;
    } while (decimals < 16 && strtod(scientific, NULL) != real);
    int exponent = (int)strtol(strchr(scientific, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        jinja_append(context, out, text_of(scientific));
    else
        jinja_printf(context, out, "%.*f", decimals > exponent ? decimals - exponent : 1, real);
}

void jinja_append_escape(struct context *context, struct text *out, int32_t code)
{
    jinja_printf(context, out,
                 code < 0x100     ? "\\x%02x"
                 : code < 0x10000 ? "\\u%04x"
                                  : "\\U%08x",
                 (unsigned)code);
}

/* Appends `\n` or the like if `code` is among `plain`, whose letters are `escaped`. */
static bool append_short_escape(struct context *context, struct text *out, int32_t code, const char *plain,
                                const char *escaped)
{
    const char *found = code > 0 && code < 0x80 ? strchr(plain, code) : NULL;
    if (found)
        jinja_append(context, out, (struct text){(char[]){'\\', escaped[found - plain]}, 2, NULL});
    return found != NULL;
}

static void append_string_repr(struct context *context, struct text *out, struct text text)
{
    bool doubled = memchr(text.bytes, '\'', text.length) && !memchr(text.bytes, '"', text.length);
    struct text quote = doubled ? TEXT("\"") : TEXT("'");
    jinja_spend(context, text.length);
    jinja_append(context, out, quote);
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t code = jinja_next_code(text, &end);
        if (append_short_escape(context, out, code, doubled ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'"))
            continue;
        if (jinja_is_printable(code))
            jinja_append(context, out, text_part(text, start, end));
        else
            jinja_append_escape(context, out, code);
    }
    jinja_append(context, out, quote);
}

static void append_list_repr(struct context *context, struct text *out, struct value value)
{
    static const char *const brackets[][2] = {
        [VALUE_LIST] = {"[", "]"},
        [VALUE_TUPLE] = {"(", ")"},
        [VALUE_DICT_KEYS] = {"dict_keys([", "])"},
        [VALUE_DICT_VALUES] = {"dict_values([", "])"},
        [VALUE_DICT_ITEMS] = {"dict_items([", "])"},
    };
    jinja_append(context, out, text_of(brackets[value.kind][0]));
    for (size_t i = 0; i < value.list.count; i++) {
        jinja_append(context, out, i ? TEXT(", ") : TEXT(""));
        jinja_append_repr(context, out, value.list.items[i]);
    }
    if (value.kind == VALUE_TUPLE && value.list.count == 1)
        jinja_append(context, out, TEXT(","));
    jinja_append(context, out, text_of(brackets[value.kind][1]));
}

static void append_dict_repr(struct context *context, struct text *out, struct value value)
{
    jinja_append(context, out, value.kind == VALUE_DICT ? TEXT("{") : TEXT("<Namespace {"));
    for (size_t i = 0; i < value.dict->count; i++) {
        jinja_append(context, out, i ? TEXT(", ") : TEXT(""));
        jinja_append_repr(context, out, value.dict->entries[i].key);
        jinja_append(context, out, TEXT(": "));
        jinja_append_repr(context, out, value.dict->entries[i].value);
    }
    jinja_append(context, out, value.kind == VALUE_DICT ? TEXT("}") : TEXT("}>"));
}

void jinja_append_repr(struct context *context, struct text *out, struct value value)
{
    jinja_enter(context);
    switch (value.kind) {
    case VALUE_UNDEFINED:
        jinja_append(context, out, TEXT("Undefined"));
        break;
    case VALUE_NONE:
        jinja_append(context, out, TEXT("None"));
        break;
    case VALUE_BOOLEAN:
        jinja_append(context, out, value.integer ? TEXT("True") : TEXT("False"));
        break;
    case VALUE_INTEGER:
        jinja_printf(context, out, "%lld", (long long)value.integer);
        break;
    case VALUE_HUGE_INTEGER:
        jinja_append(context, out, value.text);
        break;
    case VALUE_FLOAT:
        append_float(context, out, value.real);
        break;
    case VALUE_STRING:
        jinja_append(context, out, value.markup ? TEXT("Markup(") : TEXT(""));
        append_string_repr(context, out, value.text);
        jinja_append(context, out, value.markup ? TEXT(")") : TEXT(""));
        break;
    case VALUE_RANGE:
        jinja_printf(context, out, "range(%lld, %lld", (long long)value.range.start,
                     (long long)value.range.stop);
        if (value.range.step != 1)
            jinja_printf(context, out, ", %lld", (long long)value.range.step);
        jinja_append(context, out, TEXT(")"));
        break;
    case VALUE_DICT:
    case VALUE_NAMESPACE:
        append_dict_repr(context, out, value);
        break;
    default:
        if (!holds_list(value))
            jinja_refuse(context, value, "something that can be printed");
        append_list_repr(context, out, value);
    }
    jinja_leave(context);
}

struct text jinja_str(struct context *context, struct value value)
{
    if (value.kind == VALUE_STRING)
        return value.text;
    struct text text = TEXT("");
    if (value.kind != VALUE_UNDEFINED)
        jinja_append_repr(context, &text, value);
    return text;
}

struct json_writer {
    struct context *context;
    const struct json_style *style;
    struct text out;
    int64_t level;
};

static void write_text(struct json_writer *writer, struct text text)
{
    jinja_append(writer->context, &writer->out, text);
}

static void write_string(struct json_writer *writer, struct text text)
{
    struct context *context = writer->context;
    size_t written = 0;
    jinja_spend_bytes(context, text.length);
    write_text(writer, TEXT("\""));
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t code = jinja_next_code(text, &end);
        if (code >= ' ' && code != '"' && code != '\\' && (code <= '~' || !writer->style->ascii))
            continue;
        write_text(writer, text_part(text, written, start));
        written = end;
        if (code >= 0x10000)
            jinja_printf(context, &writer->out, "\\u%04x\\u%04x", 0xD800 + ((code - 0x10000) >> 10),
                         0xDC00 + (code & 0x3FF));
        else if (!append_short_escape(context, &writer->out, code, "\"\\\b\f\n\r\t", "\"\\bfnrt"))
            jinja_printf(context, &writer->out, "\\u%04x", code);
    }
    write_text(writer, text_from(text, written));
    write_text(writer, TEXT("\""));
}

static struct text scalar_json(struct context *context, struct value value)
{
    if (value.kind == VALUE_NONE)
        return TEXT("null");
    if (value.kind == VALUE_BOOLEAN)
        return value.integer ? TEXT("true") : TEXT("false");
    if (value.kind == VALUE_FLOAT && !isfinite(value.real))
        return isnan(value.real) ? TEXT("NaN") : value.real < 0 ? TEXT("-Infinity") : TEXT("Infinity");
    if (!is_number(value) && value.kind != VALUE_HUGE_INTEGER)
        jinja_refuse(context, value, "something that JSON can hold");
    return jinja_str(context, value);
}

static void write_line_break(struct json_writer *writer)
{
    if (writer->style->multiline) {
        write_text(writer, TEXT("\n"));
        jinja_append_repeated(writer->context, &writer->out, writer->style->indent, writer->level);
    }
}

static void write_value(struct json_writer *writer, struct value value);

static void write_container(struct json_writer *writer, struct value value)
{
    struct context *context = writer->context;
    bool object = value.kind == VALUE_DICT;
    struct list items = object ? jinja_dict_view(context, value.dict, VALUE_DICT_ITEMS) : value.list;
    if (object && writer->style->sort_keys)
        items = jinja_sort(context, items, items, false);
    write_text(writer, object ? TEXT("{") : TEXT("["));
    writer->level++;
    for (size_t i = 0; i < items.count; i++) {
        struct value item = items.items[i];
        if (i)
            write_text(writer, writer->style->item_separator);
        write_line_break(writer);
        if (object) {
            struct value key = item.list.items[0];
            write_string(writer, key.kind == VALUE_STRING ? key.text : scalar_json(context, key));
            write_text(writer, writer->style->key_separator);
            item = item.list.items[1];
        }
        write_value(writer, item);
    }
    writer->level--;
    if (items.count)
        write_line_break(writer);
    write_text(writer, object ? TEXT("}") : TEXT("]"));
}

static void write_value(struct json_writer *writer, struct value value)
{
    jinja_enter(writer->context);
    if (value.kind == VALUE_STRING)
        write_string(writer, value.text);
    else if (value.kind == VALUE_DICT || is_list_or_tuple(value))
        write_container(writer, value);
    else
        write_text(writer, scalar_json(writer->context, value));
    jinja_leave(writer->context);
}

struct text jinja_to_json(struct context *context, struct value value, const struct json_style *style)
{
    struct json_writer writer = {context, style, TEXT(""), 0};
    write_value(&writer, value);
    return writer.out;
}
