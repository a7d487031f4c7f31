/* The responses that later requests may fetch or continue. They live in memory, within a limit of bytes, and
 * those used least recently expire first. Each belongs to the API key that made it. Any thread may call these
 * functions. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"

struct response_store;

struct response_name {
    const char *id;
    size_t owner; /* the number of an API key */
};

enum stored_part {
    STORED_RESPONSE, /* the response's JSON */
    STORED_HISTORY,  /* a JSON list of all items up to and including its output */
    STORED_PART_COUNT,
};

struct response_store *response_store_create(int64_t limit);
/* Accepts NULL. */
void response_store_destroy(struct response_store *store);

/* Copies the parts. A response that is larger than the whole limit expires at once. */
void response_store_add(struct response_store *store, struct response_name name,
                        const struct buffer *const parts[STORED_PART_COUNT]);
/* These two fail, with the same message, for an id that is unknown, expired, deleted or another key's. The
 * first appends the part to `out`. */
bool response_store_read(struct response_store *store, struct response_name name, enum stored_part part,
                         struct buffer *out, struct error *error);
bool response_store_delete(struct response_store *store, struct response_name name, struct error *error);
