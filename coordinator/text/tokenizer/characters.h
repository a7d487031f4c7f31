/* Slices of UTF-8, the character classes that the `tokenizers` library takes from Rust, Unicode's normal
 * forms, and the printable alphabet in which byte-level vocabularies spell bytes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/buffer.h"
#include "base/utf8.h"

/* Borrowed bytes. `data` is never NULL. */
struct slice {
    const char *data;
    size_t length;
};

static inline struct slice slice_of(const struct buffer *buffer)
{
    return (struct slice){buffer->data ? buffer->data : "", buffer->length};
}

static inline struct slice slice_part(struct slice text, size_t start, size_t end)
{
    return (struct slice){text.data + start, end - start};
}

static inline bool slice_starts_with(struct slice text, struct slice prefix)
{
    return text.length >= prefix.length && memcmp(text.data, prefix.data, prefix.length) == 0;
}

static inline void slice_append(struct buffer *out, struct slice text)
{
    buffer_append(out, text.data, text.length);
}

/* Returns the character at `*at`, which is before the end, and steps past it. */
static inline int32_t slice_next(struct slice text, size_t *at)
{
    int32_t code = (unsigned char)text.data[*at];
    *at += code < 0x80 ? 1 : utf8_next(text.data + *at, text.length - *at, &code);
    return code;
}

/* Returns the character before `*at`, which is not 0, and steps back over it. */
static inline int32_t slice_previous(struct slice text, size_t *at)
{
    do
        --*at;
    while (*at > 0 && (text.data[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return slice_next(text, &start);
}

/* Appends `text` with every `from`, which is not empty, turned into `to`. */
void slice_replace(struct slice text, struct slice from, struct slice to, struct buffer *out);

/* Where the white space that starts at `at` ends. */
size_t slice_skip_spaces(struct slice text, size_t at);
/* Where the white space that ends at `at` starts, looking back no further than `lowest`. */
size_t slice_skip_spaces_back(struct slice text, size_t at, size_t lowest);

bool character_is_space(int32_t code);
bool character_is_number(int32_t code);
bool character_is_mark(int32_t code);
/* Unicode's punctuation, and all of ASCII's symbols. */
bool character_is_punctuation(int32_t code);
/* What \w matches in Rust. */
bool character_is_word(int32_t code);

/* Appends NFD, or with `compose` NFC; with `compatible`, NFKD or NFKC. */
void characters_normalize(struct slice text, bool compose, bool compatible, struct buffer *out);

/* Appends one character of the byte-level alphabet for each byte. */
void characters_spell_bytes(struct slice bytes, struct buffer *out);
/* The reverse. A text with any other character stands for its own bytes. */
void characters_read_bytes(struct slice text, struct buffer *out);
