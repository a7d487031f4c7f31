/* A pattern is the text that a format puts around its values, with holes for the parts that vary. The parser
 * matches patterns, and grammars and past calls are written from them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

#define HOLE_NAME "\1"  /* the tool's name */
#define HOLE_KEY "\2"   /* an argument's name */
#define HOLE_ID "\3"    /* the call's id, which the parser drops */
#define HOLE_INDEX "\4" /* the call's number, which the parser drops */
#define HOLE_TYPE "\5"  /* the JSON type of a value, which the parser drops */
#define HOLE_ANY "\6"   /* anything within a line. Only for patterns that are never written */

#define WHITE_SPACE " \n\t\r"

enum {
    PATTERN_BYTES = 160, /* with the NUL */
    PATTERN_MAX_HOLE_BYTES = 256,
};

static inline bool pattern_is_hole(char byte)
{
    return byte >= *HOLE_NAME && byte <= *HOLE_ANY;
}

static inline bool is_white_space(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

static inline const char *skip_white_space(const char *text)
{
    return text + strspn(text, WHITE_SPACE);
}

/* The length of the text's first `length` bytes without the white space at their end. */
size_t length_without_white_space(const char *text, size_t length);

/* The length of the pattern's first unit: a tag such as <tool_call> or [ARGS], a word, or one other byte. */
size_t pattern_unit(const char *pattern);
bool pattern_starts_with_tag(const char *pattern);
/* Copies the pattern's first tag. Returns false, with `tag` empty, if it has none. */
bool pattern_first_tag(const char *pattern, char tag[PATTERN_BYTES]);

/* Where a hole's text lies, as offsets that the caller gave with its bytes. */
struct hole_text {
    size_t start;
    size_t length;
};

/* A match in progress. Set `pattern` and leave the rest zero. */
struct pattern_match {
    const char *pattern;
    size_t at;
    size_t filled; /* bytes read into the hole at `at` */
    size_t retry;  /* 0, or the place after a HOLE_ANY, from which a mismatch starts again */
    struct hole_text name;
    struct hole_text key;
};

enum match_result {
    MATCH_FAILED,
    MATCH_PARTIAL,
    MATCH_WHOLE,
};

/* Reads the byte at `offset` of the caller's text. White space is free between tags and wherever the pattern
 * has some, and the match is whole at the pattern's last other byte. The pattern must not end in a hole. */
enum match_result pattern_advance(struct pattern_match *match, char byte, size_t offset);

/* Whether a match would read `text` back from the first `hole` of the pattern. */
bool pattern_can_hold(const char *pattern, char hole, const char *text);

/* Texts for the holes. */
struct hole_values {
    const char *name;
    const char *key;
    const char *id;
    const char *type;
    size_t index;
};

void pattern_write(const char *pattern, const struct hole_values *values, struct buffer *out);

/* Searches a text for a mark without holes. Takes how many of the mark's first bytes the text ends with,
 * which must be fewer than all, and returns that number after one more byte. */
size_t mark_advance(const char *mark, size_t matched, char byte);
