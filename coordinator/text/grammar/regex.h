/* Regular expressions, in the syntax that ECMAScript and Python share. */
#pragma once

#include "coordinator/text/grammar/dfa.h"

/* ECMAScript and Python disagree on \d, \s, \w, `.` and `$`, mostly beyond ASCII. A reply must pass a later
 * check in either language, so a pattern is read in the way that is safe for its use. */
enum regex_reading {
    REGEX_NARROW, /* texts that match in both */
    REGEX_WIDE,   /* texts that match in either; for patterns that must not match */
};

enum regex_extent {
    REGEX_WHOLE,    /* the whole text matches */
    REGEX_ANYWHERE, /* some part of the text matches, as for JSON Schema's `pattern` */
};

/* `pattern` is packed like a cJSON string; see base/json.h. */
bool regex_compile(struct dfa *dfa, const char *pattern, enum regex_extent extent, enum regex_reading reading,
                   struct budget *budget);
