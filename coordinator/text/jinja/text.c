/* Building, scanning and searching strings. Each function charges the context for the bytes that it reads. */
#include "coordinator/text/jinja/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

#include "base/utf8.h"

static char *extend(struct context *context, struct text *text, size_t added)
{
    char *bytes = jinja_extend(context, text->bytes, text->length, added, &text->room);
    text->bytes = bytes;
    text->length += added;
    return bytes + text->length - added;
}

void jinja_append(struct context *context, struct text *text, struct text more)
{
    if (more.length)
        memcpy(extend(context, text, more.length), more.bytes, more.length);
}

void jinja_append_repeated(struct context *context, struct text *text, struct text more, int64_t times)
{
    size_t total;
    if (times <= 0 || more.length == 0)
        return;
    if (__builtin_mul_overflow(more.length, times, &total))
        total = SIZE_MAX;
    char *added = extend(context, text, total);
    for (size_t at = 0; at < total; at += more.length)
        memcpy(added + at, more.bytes, more.length);
}

void jinja_append_code(struct context *context, struct text *text, int32_t code)
{
    if (!utf8proc_codepoint_valid(code))
        jinja_fail(context, "U+%04X is not a character that UTF-8 can hold", (unsigned)code);
    utf8proc_uint8_t bytes[4];
    size_t length = (size_t)utf8proc_encode_char(code, bytes);
    jinja_append(context, text, (struct text){(const char *)bytes, length, NULL});
}

void jinja_printf(struct context *context, struct text *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    CHECK(length >= 0);
    jinja_spend(context, 10 + (size_t)length);
    char *printed = jinja_allocate(context, (size_t)length + 1);
    va_start(arguments, format);
    vsnprintf(printed, (size_t)length + 1, format, arguments);
    va_end(arguments);
    jinja_append(context, text, (struct text){printed, (size_t)length, NULL});
}

const char *jinja_c_string(struct context *context, struct text text)
{
    return memcpy(jinja_allocate(context, text.length + 1), text.bytes, text.length);
}

int32_t jinja_next_code(struct text text, size_t *at)
{
    int32_t code = (unsigned char)text.bytes[*at];
    *at += code < 0x80 ? 1 : utf8_next(text.bytes + *at, text.length - *at, &code);
    return code < 0 ? UTF8_REPLACEMENT : code;
}

static bool is_continuation(char byte)
{
    return ((unsigned char)byte & 0xC0) == 0x80;
}

int32_t jinja_previous_code(struct text text, size_t *at)
{
    do
        --*at;
    while (*at > 0 && is_continuation(text.bytes[*at]));
    size_t start = *at;
    return jinja_next_code(text, &start);
}

size_t jinja_count_characters(struct context *context, struct text text)
{
    jinja_spend_bytes(context, text.length);
    size_t count = 0;
    for (size_t at = 0; at < text.length; at++)
        count += !is_continuation(text.bytes[at]);
    return count;
}

size_t jinja_character_offset(struct context *context, struct text text, int64_t index)
{
    if (index >= (int64_t)text.length)
        return text.length;
    size_t start = index < 0 ? text.length : 0;
    size_t at = start;
    for (; index > 0 && at < text.length; index--)
        jinja_next_code(text, &at);
    for (; index < 0 && at > 0; index++)
        jinja_previous_code(text, &at);
    jinja_spend_bytes(context, at > start ? at - start : start - at);
    return at;
}

size_t jinja_find(struct context *context, struct text text, struct text part)
{
    const char *found = memmem(text.bytes, text.length, part.bytes, part.length);
    jinja_spend_bytes(context, found ? (size_t)(found - text.bytes) + part.length : text.length);
    return found ? (size_t)(found - text.bytes) : NOT_FOUND;
}

size_t jinja_find_last(struct context *context, struct text text, struct text part)
{
    for (size_t end = text.length + 1; end-- > part.length;) {
        jinja_spend_bytes(context, part.length / 8);
        if (text_ends_with(text_part(text, 0, end), part))
            return end - part.length;
    }
    return NOT_FOUND;
}

static bool is_line_break(int32_t code)
{
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

bool jinja_is_space(int32_t code)
{
    return code == ' ' || code == '\t' || code == 0x1F || is_line_break(code) ||
           (code > 0x7F && utf8proc_category(code) == UTF8PROC_CATEGORY_ZS);
}

static bool is_stripped(struct context *context, struct text character, const struct text *characters)
{
    size_t at = 0;
    jinja_spend(context, 1);
    return characters ? jinja_find(context, *characters, character) != NOT_FOUND
                      : jinja_is_space(jinja_next_code(character, &at));
}

struct text jinja_strip(struct context *context, struct text text, const struct text *characters,
                        enum side side)
{
    while ((side & SIDE_LEFT) && text.length) {
        size_t at = 0;
        jinja_next_code(text, &at);
        if (!is_stripped(context, text_part(text, 0, at), characters))
            break;
        text = text_from(text, at);
    }
    while ((side & SIDE_RIGHT) && text.length) {
        size_t at = text.length;
        jinja_previous_code(text, &at);
        if (!is_stripped(context, text_from(text, at), characters))
            break;
        text.length = at;
    }
    return text;
}

struct text jinja_pad(struct context *context, struct text text, int64_t width, struct text fill,
                      enum side side)
{
    int64_t count = (int64_t)jinja_count_characters(context, text);
    if (width <= count)
        return text;
    int64_t missing = width - count;
    int64_t left = side == SIDE_LEFT ? missing : side == SIDE_RIGHT ? 0 : missing / 2 + (missing & width & 1);
    struct text padded = TEXT("");
    jinja_append_repeated(context, &padded, fill, left);
    jinja_append(context, &padded, text);
    jinja_append_repeated(context, &padded, fill, missing - left);
    return padded;
}

struct text jinja_replace(struct context *context, struct text text, struct text old, struct text new,
                          int64_t limit)
{
    struct text result = TEXT("");
    int64_t done = 0;
    for (size_t at; done != limit && (at = jinja_find(context, text, old)) != NOT_FOUND; done++) {
        /* The empty string is found once before each character, and once at the end. */
        if (old.length == 0 && done > 0) {
            if (text.length == 0)
                break;
            jinja_next_code(text, &at);
        }
        jinja_append(context, &result, text_part(text, 0, at));
        jinja_append(context, &result, new);
        text = text_from(text, at + old.length);
    }
    if (done == 0)
        return text;
    jinja_append(context, &result, text);
    return result;
}

struct text jinja_take_line(struct context *context, struct text *rest, bool keep_end)
{
    size_t end = 0;
    size_t next = 0;
    while (next < rest->length && !is_line_break(jinja_next_code(*rest, &next)))
        end = next;
    if (text_starts_with(text_from(*rest, end), TEXT("\r\n")))
        next++;
    jinja_spend_bytes(context, next);
    struct text line = text_part(*rest, 0, keep_end ? next : end);
    *rest = text_from(*rest, next);
    return line;
}

struct text jinja_escape_html(struct context *context, struct text text)
{
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    for (size_t i = 0; i < sizeof entities / sizeof *entities; i++)
        text = jinja_replace(context, text, text_of(entities[i][0]), text_of(entities[i][1]), -1);
    return text;
}
