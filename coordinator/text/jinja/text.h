/* Immutable UTF-8 strings, with Python's definitions of characters, white space and case. A text has no
 * terminator and may contain NUL bytes; a slice shares its bytes. */
#pragma once

#include <string.h>

#include "coordinator/text/jinja/context.h"

struct text {
    const char *bytes; /* never NULL */
    size_t length;
    struct room *room;
};

#define TEXT(literal) ((struct text){literal, sizeof(literal) - 1, NULL})
/* The arguments for "%.*s" in an error. */
#define SHOW(text) (int)((text).length < 900 ? (text).length : 900), (text).bytes
#define NOT_FOUND SIZE_MAX

static inline struct text text_of(const char *string)
{
    return (struct text){string, strlen(string), NULL};
}

/* The bytes from `start` up to `end`. */
static inline struct text text_part(struct text text, size_t start, size_t end)
{
    return (struct text){text.bytes + start, end - start, text.room};
}

static inline struct text text_from(struct text text, size_t start)
{
    return text_part(text, start, text.length);
}

static inline bool text_equal(struct text left, struct text right)
{
    return left.length == right.length && memcmp(left.bytes, right.bytes, left.length) == 0;
}

static inline bool text_is(struct text text, const char *word)
{
    return (text.length == 0 || text.bytes[0] == word[0]) && text_equal(text, text_of(word));
}

static inline bool text_starts_with(struct text text, struct text prefix)
{
    return text.length >= prefix.length && memcmp(text.bytes, prefix.bytes, prefix.length) == 0;
}

static inline bool text_ends_with(struct text text, struct text suffix)
{
    return text.length >= suffix.length && text_equal(text_from(text, text.length - suffix.length), suffix);
}

void jinja_append(struct context *context, struct text *text, struct text more);
void jinja_append_repeated(struct context *context, struct text *text, struct text more, int64_t times);
void jinja_append_code(struct context *context, struct text *text, int32_t code);
void jinja_printf(struct context *context, struct text *text, const char *format, ...) PRINTF_LIKE(3);
/* A copy with a terminator. */
const char *jinja_c_string(struct context *context, struct text text);

/* Each returns one character and moves the byte offset `*at` past it. */
int32_t jinja_next_code(struct text text, size_t *at);
int32_t jinja_previous_code(struct text text, size_t *at);

size_t jinja_count_characters(struct context *context, struct text text);
/* The byte offset of a character, counted from the end if `index` is negative; clamped to the text. */
size_t jinja_character_offset(struct context *context, struct text text, int64_t index);

/* Byte offsets, or NOT_FOUND. */
size_t jinja_find(struct context *context, struct text text, struct text part);
size_t jinja_find_last(struct context *context, struct text text, struct text part);

enum side {
    SIDE_LEFT = 1,
    SIDE_RIGHT = 2,
    SIDE_BOTH = 3,
};

bool jinja_is_space(int32_t code);
/* Strips `characters`, or white space if that is NULL. */
struct text jinja_strip(struct context *context, struct text text, const struct text *characters,
                        enum side side);
/* Fills `side` up to `width` characters, as rjust, ljust and center do. */
struct text jinja_pad(struct context *context, struct text text, int64_t width, struct text fill,
                      enum side side);
/* A negative `limit` replaces every occurrence. */
struct text jinja_replace(struct context *context, struct text text, struct text old, struct text new,
                          int64_t limit);
/* Takes the first line off a non-empty `*rest`, as splitlines would. */
struct text jinja_take_line(struct context *context, struct text *rest, bool keep_end);
struct text jinja_escape_html(struct context *context, struct text text);

enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZE,
    CASE_TITLE,
    CASE_SWAP,
    CASE_FOLD,
};

struct text jinja_change_case(struct context *context, struct text text, enum letter_case target);
/* Python's islower and isupper. */
bool jinja_has_case(struct context *context, struct text text, enum letter_case wanted);
bool jinja_is_letter(int32_t code);
bool jinja_is_decimal(int32_t code);
bool jinja_is_digit(int32_t code);
bool jinja_is_alphanumeric(int32_t code);
bool jinja_is_printable(int32_t code);
