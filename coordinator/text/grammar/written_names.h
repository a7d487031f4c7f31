/* Follows JSON text byte by byte, and remembers the property names of each object that is still open. Names
 * are compared with their escapes decoded. In a "set", an array whose items must differ, the strings,
 * numbers and words count as names. The text is known to be JSON, so nothing else is checked. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/memory.h"

/* An open object or array, or one byte of a name. An object is the root of a trie of its names. */
struct name_node {
    uint32_t parent; /* for an object or array, the one around it */
    uint32_t first_child;
    uint32_t sibling;
    uint32_t symbol;
    /* Left by a search: in this state of the machine and this version of the names, every name that starts
     * like this has been written. */
    uint32_t spent_state;
    uint32_t spent_version;
};

enum text_place {
    PLACE_OUTSIDE,     /* of all objects and arrays */
    PLACE_BETWEEN,     /* outside strings, where no name comes next */
    PLACE_BEFORE_NAME, /* after an object's opening brace or one of its commas */
    PLACE_IN_NAME,
    PLACE_IN_STRING,
    PLACE_BEFORE_ITEM, /* after a set's opening bracket or one of its commas */
    PLACE_IN_WORD,     /* in an item of a set that is no string */
};

struct name_cursor {
    enum text_place place;
    uint32_t container; /* the innermost open object or array */
    uint32_t node;      /* the part of a name that has been read */
    uint32_t version;   /* each set of whole names has its own */
    uint32_t escape;    /* 0, or the characters of an escape that have been read */
    uint32_t code;      /* the digits of a \u escape so far, after those of a leading surrogate */
    size_t node_count;  /* the nodes that belong to the text up to here */
};

/* All zeros is the start of a text. */
struct written_names {
    ARRAY(struct name_node) nodes; /* node 0 stands for none */
    struct name_cursor cursor;
    uint32_t versions; /* given out so far */
};

struct written_names written_names_copy(const struct written_names *names);
void written_names_free(struct written_names *names);

/* Reads a byte that `written_names_rewind` can take back. Returns false if the byte ends a name that its
 * object already has. With `opens_set`, an array that the byte opens is a set. */
bool written_names_try(struct written_names *names, uint8_t byte, bool opens_set);
/* Returns to an earlier copy of the cursor. */
void written_names_rewind(struct written_names *names, struct name_cursor earlier);
/* Reads a byte for good, and drops the names of an object that it ends. */
void written_names_take(struct written_names *names, uint8_t byte, bool opens_set);
/* The text has left JSON, perhaps before its end. `written_names_rewind` can take this back. */
void written_names_leave(struct written_names *names);

/* Whether the name that is being read, or that comes next, can still turn out to be a repeat. */
static inline bool written_names_may_repeat(const struct written_names *names)
{
    const struct name_cursor *cursor = &names->cursor;
    return cursor->place != PLACE_OUTSIDE && cursor->place != PLACE_BETWEEN &&
           cursor->place != PLACE_IN_STRING && names->nodes.items[cursor->node].first_child != 0;
}
