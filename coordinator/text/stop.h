/* Stop strings in a text that arrives in pieces. Text that might begin one is held back, so none of a stop
 * string is ever passed on, and the result does not depend on where the pieces were cut. Time is linear in
 * the text. In a reply that reasons, they apply to the answer; only a string that has the reasoning's closing
 * mark in it is looked for earlier. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "coordinator/text/tools/reasoning.h"

struct stop_string {
    char *text;
    size_t length;
    size_t *fallback; /* [length] the longest proper prefix that also ends the first i + 1 bytes */
    bool has_closer;
};

/* All zeros is an empty set. */
struct stop_set {
    ARRAY(struct stop_string) strings;
    bool keep;                         /* the text ends after the string, so nothing is held back */
    struct reasoning_cursor reasoning; /* at the text's start */
};

/* `length` is not 0. */
void stop_set_add(struct stop_set *set, const char *text, size_t length);
void stop_set_free(struct stop_set *set);

struct stop_scanner {
    const struct stop_set *set;
    size_t *matched; /* [strings] how many bytes of each the text ends with */
    struct buffer held;
    struct reasoning_cursor reasoning;
    struct buffer undecided;         /* the text so far, while it may yet turn out to open the reasoning */
    const struct stop_string *found; /* the longest of those that ended the text */
};

/* The set must outlive the scanner. */
void stop_scanner_init(struct stop_scanner *scanner, const struct stop_set *set);
/* Appends to `out` what is safe to pass on. True at the first stop string to end; nothing may be fed after
 * that. */
bool stop_scanner_feed(struct stop_scanner *scanner, const char *text, size_t length, struct buffer *out);
/* Appends text in which no stop string counts. Only before the first piece is fed. */
void stop_scanner_pass(struct stop_scanner *scanner, const char *text, size_t length, struct buffer *out);
/* The text has ended: appends what was held back. True if that had a stop string in it. */
bool stop_scanner_flush(struct stop_scanner *scanner, struct buffer *out);
void stop_scanner_free(struct stop_scanner *scanner);
