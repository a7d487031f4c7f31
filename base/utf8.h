/* Strict UTF-8: no overlong forms, no surrogates, nothing past U+10FFFF. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"

enum {
    UTF8_INVALID = -1,    /* no later byte can make these a character */
    UTF8_INCOMPLETE = -2, /* the text ends inside a character */
    UTF8_REPLACEMENT = 0xFFFD,
};

/* Reads the first character of a non-empty text and returns its length in bytes. `*code` is the code point,
 * UTF8_INVALID or UTF8_INCOMPLETE. For those two, the length is that of the longest prefix that could begin a
 * character. */
size_t utf8_next(const char *text, size_t length, int32_t *code);

/* The length of the longest prefix that is whole characters; `length` if all of it is. */
size_t utf8_valid_prefix(const char *text, size_t length);

void utf8_append(struct buffer *out, int32_t code);

/* Appends `text` with U+FFFD for each invalid run, as Python's errors="replace" does. */
void utf8_append_lossy(struct buffer *out, const char *text, size_t length);
