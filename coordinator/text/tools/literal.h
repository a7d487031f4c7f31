/* Turns a value that a model wrote in a relative of JSON into JSON, byte by byte. It reads JSON itself,
 * Python's literals (True, None, single quotes, tuples), and Gemma's form, where a mark stands around strings
 * that have no escapes. Other bare words, such as Gemma's keys, become strings. Brackets that do not pair up
 * give text that is not JSON. */
#pragma once

#include <stdint.h>

#include "coordinator/text/tools/pattern.h"

/* Set `quote` to the mark around strings, or to "", and leave the rest zero. */
struct literal {
    const char *quote;
    enum {
        LITERAL_BETWEEN,
        LITERAL_IN_WORD,
        LITERAL_IN_QUOTES,
        LITERAL_IN_MARKS,
    } place;
    char closing_quote;
    size_t matched;     /* bytes of `quote` that have been read */
    struct buffer word; /* a bare word, or the escape that is being read */
    size_t depth;
    bool owes_comma; /* a comma is written only once another item follows it */
    bool is_complete;
    bool had_bare_string;
};

/* Returns false, without taking the byte, if the value has ended before it. */
bool literal_read(struct literal *literal, char byte, struct buffer *out);
/* Call at the end of the text, or after `literal_read` has returned false. Frees what the literal holds. */
void literal_finish(struct literal *literal, struct buffer *out);

/* Appends a byte as it is written inside a JSON string. */
void literal_write_string_byte(char byte, struct buffer *out);
