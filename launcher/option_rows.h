/* Shorthand for the rows of the option tables. */
#pragma once

#include "launcher/options.h"

#define AT(member) offsetof(struct options, member)
#define RANGE(least, most) .lowest = (least), .highest = (most)
#define CHANGES(replies) .changes = CHANGES_##replies##_REPLIES
#define ONLY(mask) .commands = (mask)
#define IGNORED(flag, value, kind, ...) \
    OPTION(flag, value, kind, AT(ignored), NULL, __VA_ARGS__, .ignored = true)
#define OPTION(flag, value, kind, place, initial, ...)                                  \
    {                                                                                   \
        .name = (flag), .value_name = (value), .type = OPTION_##kind, .field = (place), \
        .fallback = (initial), .help = __VA_ARGS__                                      \
    }
