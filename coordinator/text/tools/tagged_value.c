#include "coordinator/text/tools/tagged_value.h"

#include "coordinator/text/tools/literal.h"

#define LONGEST_WORD 5 /* false */

void tagged_value_begin(struct tagged_value *value, unsigned types, const char *key, const char *value_end)
{
    value->types = types;
    value->padding_before = key + length_without_white_space(key, strlen(key));
    value->value_end = value_end;
    value->is_string = false;
    buffer_truncate(&value->held, 0);
}

void tagged_value_free(struct tagged_value *value)
{
    buffer_free(&value->held);
}

/* How many of the last held bytes are the start of the padding before the closing tag. */
static size_t held_padding(const struct tagged_value *value)
{
    const struct buffer *held = &value->held;
    size_t length = strspn(value->value_end, WHITE_SPACE);
    while (length > 0 && (length > held->length ||
                          memcmp(held->data + held->length - length, value->value_end, length) != 0))
        length--;
    return length;
}

/* For a value that may be a string, of which `length` bytes are known. */
static bool may_be_other(const struct tagged_value *value, size_t length)
{
    char first = *buffer_text(&value->held);
    unsigned types = length == 0                                      ? TYPE_ANY
                     : first == '['                                   ? TYPE_ARRAY
                     : first == '{'                                   ? TYPE_OBJECT
                     : first == '-' || (first >= '0' && first <= '9') ? TYPE_NUMBER
                     : length <= LONGEST_WORD                         ? TYPE_NULL | TYPE_BOOLEAN
                                                                      : 0;
    return value->types & types & ~(unsigned)TYPE_STRING;
}

static void pass_on(struct tagged_value *value, size_t length, struct buffer *out)
{
    if (!value->is_string)
        buffer_append_byte(out, '"');
    value->is_string = true;
    for (size_t i = 0; i < length; i++)
        literal_write_string_byte(value->held.data[i], out);
    buffer_consume(&value->held, length);
}

void tagged_value_read(struct tagged_value *value, char byte, struct buffer *out)
{
    if (byte && byte == *value->padding_before) {
        value->padding_before++;
        return;
    }
    value->padding_before = "";
    buffer_append_byte(&value->held, byte);
    size_t length = value->held.length - held_padding(value);
    if (value->is_string || (value->types & TYPE_STRING && !may_be_other(value, length)))
        pass_on(value, length, out);
}

/* Where a string is allowed, the text must be exactly a value of another allowed type. */
static bool write_other(const struct tagged_value *value, struct buffer *out)
{
    const struct buffer *held = &value->held;
    size_t length = length_without_white_space(held->data, held->length);
    bool may_be_string = value->types & TYPE_STRING;
    if (length == 0 || (may_be_string && (length < held->length || is_white_space(*held->data))))
        return false;
    struct literal literal = {.quote = ""};
    struct buffer json = {0};
    size_t at = 0;
    while (at < length && literal_read(&literal, held->data[at], &json))
        at++;
    literal_finish(&literal, &json);
    struct error ignored;
    cJSON *parsed =
        at == length && !literal.had_bare_string ? json_parse(json.data, json.length, &ignored) : NULL;
    bool fits = parsed && (!may_be_string || type_of_value(parsed) & value->types & ~(unsigned)TYPE_STRING);
    if (fits)
        buffer_append(out, json.data, json.length);
    cJSON_Delete(parsed);
    buffer_free(&json);
    return fits;
}

void tagged_value_end(struct tagged_value *value, struct buffer *out)
{
    if (held_padding(value) == strspn(value->value_end, WHITE_SPACE))
        buffer_truncate(&value->held, value->held.length - held_padding(value));
    bool is_string =
        value->is_string || (value->types & TYPE_STRING && !may_be_other(value, value->held.length));
    if (!is_string && write_other(value, out))
        return;
    pass_on(value, value->held.length, out);
    buffer_append_byte(out, '"');
}

void tagged_value_describe_others(unsigned types, struct buffer *regex)
{
    static const struct {
        unsigned types;
        const char *regex;
    } forms[] = {
        {TYPE_NULL, "null|None"},
        {TYPE_BOOLEAN, "[tT]rue|[fF]alse"},
        {TYPE_NUMBER, "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+-]?[0-9]+)?"},
        {TYPE_ARRAY, "[\\[(][\\s\\S]*"},
        {TYPE_OBJECT, "\\{[\\s\\S]*"},
    };
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (types & forms[i].types)
            buffer_printf(regex, "%s%s", regex->length > 0 ? "|" : "", forms[i].regex);
}
