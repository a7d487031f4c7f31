#include "coordinator/text/tools/pattern.h"

#include <ctype.h>
#include <stdio.h>

size_t length_without_white_space(const char *text, size_t length)
{
    while (length > 0 && is_white_space(text[length - 1]))
        length--;
    return length;
}

static bool is_in_word(char byte)
{
    return isalnum((unsigned char)byte) || (unsigned char)byte >= 0x80 || (byte && strchr("_=.:", byte));
}

size_t pattern_unit(const char *pattern)
{
    size_t length = 0;
    if (*pattern == '<') {
        do
            length++;
        while ((unsigned char)pattern[length] > ' ' && !strchr("<>", pattern[length]));
        return length + (pattern[length] == '>');
    }
    if (*pattern == '[') {
        length = 1 + strspn(pattern + 1, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_/ ");
        return length > 2 && pattern[length] == ']' ? length + 1 : 1;
    }
    while (is_in_word(pattern[length]))
        length++;
    return length > 0 ? length : *pattern != '\0';
}

bool pattern_starts_with_tag(const char *pattern)
{
    return (*pattern == '<' || *pattern == '[') && pattern_unit(pattern) > 1;
}

bool pattern_first_tag(const char *pattern, char tag[PATTERN_BYTES])
{
    while (*pattern && !pattern_starts_with_tag(pattern))
        pattern += pattern_unit(pattern);
    snprintf(tag, PATTERN_BYTES, "%.*s", (int)pattern_unit(pattern), pattern);
    return *tag;
}

/* `hole` points into a pattern. A hole ends before the byte that the pattern goes on with. */
static bool fits_hole(const char *hole, char byte)
{
    if ((unsigned char)byte < ' ' || byte == *skip_white_space(hole + 1))
        return false;
    if (*hole == *HOLE_INDEX)
        return isdigit((unsigned char)byte);
    return !strchr(*hole == *HOLE_KEY ? "<>\"(){}" : " <>\"'()[]{},=", byte);
}

/* Never inside a tag, so that a grammar which keeps a tag out of free text also keeps the parser from finding
 * a call there. */
static bool allows_white_space(const struct pattern_match *match)
{
    const char *next = match->pattern + match->at;
    return match->at == 0 || is_white_space(*next) || is_white_space(next[-1]) || *next == '<' ||
           pattern_is_hole(next[-1]) || next[-1] == '>' ||
           (strchr("]),;[({:", next[-1]) && !is_in_word(*next));
}

static enum match_result fill_hole(struct pattern_match *match, size_t offset)
{
    char hole = match->pattern[match->at];
    struct hole_text *text = hole == *HOLE_NAME ? &match->name : hole == *HOLE_KEY ? &match->key : NULL;
    match->filled++;
    if (text)
        *text = (struct hole_text){offset + 1 - match->filled, match->filled};
    return match->filled <= PATTERN_MAX_HOLE_BYTES ? MATCH_PARTIAL : MATCH_FAILED;
}

enum match_result pattern_advance(struct pattern_match *match, char byte, size_t offset)
{
    const char *pattern = match->pattern;
    if (match->filled > 0) {
        if (fits_hole(pattern + match->at, byte))
            return fill_hole(match, offset);
        match->filled = 0;
        match->at++;
    }
    if (pattern[match->at] == *HOLE_ANY)
        match->retry = ++match->at;
    if (is_white_space(byte) && allows_white_space(match))
        return MATCH_PARTIAL;

    match->at = (size_t)(skip_white_space(pattern + match->at) - pattern);
    if (pattern_is_hole(pattern[match->at]))
        return fits_hole(pattern + match->at, byte) ? fill_hole(match, offset) : MATCH_FAILED;
    if (byte && byte == pattern[match->at])
        return *skip_white_space(pattern + ++match->at) ? MATCH_PARTIAL : MATCH_WHOLE;
    if (!match->retry || byte == '\n')
        return MATCH_FAILED;
    match->at = match->retry + (byte == pattern[match->retry]);
    return MATCH_PARTIAL;
}

bool pattern_can_hold(const char *pattern, char hole, const char *text)
{
    const char *place = strchr(pattern, hole);
    size_t length = 0;
    while (place && text[length] && fits_hole(place, text[length]))
        length++;
    return length > 0 && length <= PATTERN_MAX_HOLE_BYTES && !text[length] && *text != ' ' &&
           text[length - 1] != ' ';
}

void pattern_write(const char *pattern, const struct hole_values *values, struct buffer *out)
{
    for (; *pattern; pattern++) {
        if (!pattern_is_hole(*pattern))
            buffer_append_byte(out, *pattern);
        else if (*pattern == *HOLE_INDEX)
            buffer_append_number(out, values->index, 10);
        else
            buffer_append_string(out, *pattern == *HOLE_NAME  ? values->name
                                      : *pattern == *HOLE_KEY ? values->key
                                      : *pattern == *HOLE_ID  ? values->id
                                                              : values->type);
    }
}

size_t mark_advance(const char *mark, size_t matched, char byte)
{
    for (size_t kept = matched + 1; kept-- > 0;)
        if (mark[kept] == byte && (kept == matched || memcmp(mark, mark + matched - kept, kept) == 0))
            return kept + 1;
    return 0;
}
