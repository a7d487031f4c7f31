/* Finds stop strings in a text that arrives in pieces. Text that might begin one is held back, so no part of
 * a stop string is ever passed on, and the result does not depend on where the pieces were split. Time is
 * linear in the text.
 *
 * In a reply with reasoning, stop strings apply to the answer; only a string that contains the reasoning's
 * closing mark is looked for earlier. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "coordinator/text/tools/reasoning.h"

struct stop_string {
    char *text;
    size_t length;
    size_t *fallback; /* [length] the longest proper prefix that is also a suffix of the first i + 1 bytes */
    bool has_closer;
};

/* All zeros is an empty set. */
struct stop_set {
    ARRAY(struct stop_string) strings;
    bool keep;                         /* the output includes the stop string, so nothing is held back */
    struct reasoning_cursor reasoning; /* the state at the start of the text */
};

/* `length` must not be 0. */
void stop_set_add(struct stop_set *set, const char *text, size_t length);
/* Sets the state at the start of the text, and with it the marks of the reasoning. */
void stop_set_start_in(struct stop_set *set, struct reasoning_cursor reasoning);
void stop_set_free(struct stop_set *set);

struct stop_scanner {
    const struct stop_set *set;
    size_t *matched; /* [strings] how many leading bytes of each string the text ends with; or NULL */
    struct buffer held;
    struct reasoning_cursor reasoning;
    struct buffer undecided;         /* the text so far, while it may yet turn out to open the reasoning */
    const struct stop_string *found; /* the longest of the stop strings that ended the text */
};

/* The set must outlive the scanner. */
void stop_scanner_init(struct stop_scanner *scanner, const struct stop_set *set);
/* Appends to `out` what is safe to pass on. Returns true when the first stop string is complete; nothing may
 * be fed after that. */
bool stop_scanner_feed(struct stop_scanner *scanner, const char *text, size_t length, struct buffer *out);
/* Appends text without looking for stop strings in it. Allowed only before the first `stop_scanner_feed`. */
void stop_scanner_pass(struct stop_scanner *scanner, const char *text, size_t length, struct buffer *out);
/* Call when the text has ended: appends what was held back. Returns true if that contained a stop string. */
bool stop_scanner_flush(struct stop_scanner *scanner, struct buffer *out);
void stop_scanner_free(struct stop_scanner *scanner);
