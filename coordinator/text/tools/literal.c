#include "coordinator/text/tools/literal.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"

#define DIGITS "0123456789"

void literal_write_string_byte(char byte, struct buffer *out)
{
    static const char escaped[] = "\"\\\n\r\t";
    const char *found = byte ? strchr(escaped, byte) : NULL;
    if (found)
        buffer_append(out, (char[]){'\\', "\"\\nrt"[found - escaped]}, 2);
    else if ((unsigned char)byte < ' ')
        buffer_printf(out, "\\u%04x", (unsigned)byte);
    else
        buffer_append_byte(out, byte);
}

static void write_string_bytes(const char *bytes, size_t length, struct buffer *out)
{
    for (size_t i = 0; i < length; i++)
        literal_write_string_byte(bytes[i], out);
}

/* Returns the place after at least one digit, or NULL. */
static const char *skip_digits(const char *text)
{
    return isdigit((unsigned char)*text) ? text + strspn(text, DIGITS) : NULL;
}

static bool is_json_number(const char *text, size_t length)
{
    const char *at = text + (*text == '-');
    at = *at == '0' ? at + 1 : skip_digits(at);
    if (at && *at == '.')
        at = skip_digits(at + 1);
    if (at && (*at == 'e' || *at == 'E'))
        at = skip_digits(at + 1 + (at[1] == '+' || at[1] == '-'));
    return at == text + length;
}

static void end_item(struct literal *literal)
{
    literal->place = LITERAL_BETWEEN;
    literal->is_complete = literal->depth == 0;
}

/* A word before a colon is a key, and so a string whatever it looks like. */
static void end_word(struct literal *literal, bool is_key, struct buffer *out)
{
    static const char *const words[][2] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    struct buffer *word = &literal->word;
    buffer_truncate(word, length_without_white_space(word->data, word->length));
    const char *json = is_json_number(word->data, word->length) ? word->data : NULL;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (strcmp(word->data, words[i][0]) == 0 || strcmp(word->data, words[i][1]) == 0)
            json = words[i][0];
    if (json && !is_key) {
        buffer_append_string(out, json);
    } else {
        buffer_append_byte(out, '"');
        write_string_bytes(word->data, word->length, out);
        buffer_append_byte(out, '"');
        literal->had_bare_string = true;
    }
    buffer_truncate(word, 0);
    end_item(literal);
}

/* `word` has an escape's backslash and what has followed it. Python keeps an unknown escape as it is. */
static void read_escape(struct literal *literal, struct buffer *out)
{
    struct buffer *escape = &literal->word;
    char kind = escape->data[1];
    size_t digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
    if (escape->length < 2 + digits)
        return;
    long code = digits > 0 ? strtol(escape->data + 2, NULL, 16) : 0;
    if (kind && strchr("\"\\/bfnrtu", kind))
        buffer_append(out, escape->data, escape->length);
    else if (kind == '\'')
        buffer_append_byte(out, kind);
    else if (kind == 'x' || (kind == 'U' && code <= 0xFFFF))
        buffer_printf(out, "\\u%04lx", code);
    else if (kind == 'U' && code <= 0x10FFFF)
        utf8_append(out, (int32_t)code);
    else if (kind != '\n')
        write_string_bytes(escape->data, escape->length, out);
    buffer_truncate(escape, 0);
}

static void read_in_quotes(struct literal *literal, char byte, struct buffer *out)
{
    if (literal->word.length > 1 && !isxdigit((unsigned char)byte)) {
        write_string_bytes(literal->word.data, literal->word.length, out);
        buffer_truncate(&literal->word, 0);
    }
    if (literal->word.length > 0 || byte == '\\') {
        buffer_append_byte(&literal->word, byte);
        if (literal->word.length > 1)
            read_escape(literal, out);
    } else if (byte == literal->closing_quote) {
        buffer_append_byte(out, '"');
        end_item(literal);
    } else {
        literal_write_string_byte(byte, out);
    }
}

static void read_in_marks(struct literal *literal, char byte, struct buffer *out)
{
    size_t before = literal->matched;
    literal->matched = mark_advance(literal->quote, before, byte);
    /* What can no longer be a part of the mark is text. */
    write_string_bytes(literal->quote, literal->matched > 0 ? before + 1 - literal->matched : before, out);
    if (literal->matched == 0) {
        literal_write_string_byte(byte, out);
    } else if (!literal->quote[literal->matched]) {
        literal->matched = 0;
        buffer_append_byte(out, '"');
        end_item(literal);
    }
}

static bool ends_word(const struct literal *literal, char byte)
{
    return byte && strchr(literal->depth > 0 ? ",:]})" : ",]})" WHITE_SPACE, byte);
}

static void extend_word(struct literal *literal, char byte, struct buffer *out)
{
    buffer_append_byte(&literal->word, byte);
    literal->place = LITERAL_IN_WORD;
    if (*literal->quote && literal->word.length == strlen(literal->quote) &&
        strcmp(literal->word.data, literal->quote) == 0) {
        buffer_truncate(&literal->word, 0);
        buffer_append_byte(out, '"');
        literal->place = LITERAL_IN_MARKS;
    }
}

static bool read_between(struct literal *literal, char byte, struct buffer *out)
{
    bool closes = byte == ']' || byte == '}' || byte == ')';
    if (literal->is_complete || (literal->depth == 0 && (closes || byte == ',')))
        return false;
    if (is_white_space(byte))
        return true;
    if (literal->owes_comma && !closes)
        buffer_append_string(out, ", ");
    literal->owes_comma = byte == ',';
    if (closes) {
        buffer_append_byte(out, byte == '}' ? '}' : ']');
        literal->depth--;
        end_item(literal);
    } else if (byte == '[' || byte == '{' || byte == '(') {
        buffer_append_byte(out, byte == '{' ? '{' : '[');
        literal->depth++;
    } else if (byte == '"' || byte == '\'') {
        buffer_append_byte(out, '"');
        literal->closing_quote = byte;
        literal->place = LITERAL_IN_QUOTES;
    } else if (byte == ':' && literal->depth > 0) {
        buffer_append_string(out, ": ");
    } else if (byte != ',') {
        extend_word(literal, byte, out);
    }
    return true;
}

bool literal_read(struct literal *literal, char byte, struct buffer *out)
{
    if (literal->place == LITERAL_IN_WORD && ends_word(literal, byte))
        end_word(literal, byte == ':', out);
    if (literal->place == LITERAL_BETWEEN)
        return read_between(literal, byte, out);
    if (literal->place == LITERAL_IN_WORD)
        extend_word(literal, byte, out);
    else if (literal->place == LITERAL_IN_QUOTES)
        read_in_quotes(literal, byte, out);
    else
        read_in_marks(literal, byte, out);
    return true;
}

void literal_finish(struct literal *literal, struct buffer *out)
{
    if (literal->place == LITERAL_IN_WORD)
        end_word(literal, false, out);
    buffer_free(&literal->word);
}
