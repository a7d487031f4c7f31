/* Reading what the sections of tokenizer.json have in common. */
#pragma once

#include "base/json.h"
#include "coordinator/text/tokenizer/characters.h"

enum {
    /* Bounds the depth of the calls that carry a text through a sequence. */
    COMPONENT_MAX_STEPS = 256,
    /* Bounds the tables that are indexed by id. */
    COMPONENT_MAX_ID = (1 << 24) - 1,
};

typedef bool component_reader(void *target, const char *type, const cJSON *json, struct error *error);

/* Calls `read` on the section `key` of `root`, or on each member if it is a Sequence, whose list is called
 * `list_key`. An absent section is fine. Errors get the section's name in front. */
bool component_read_all(const cJSON *root, const char *key, const char *list_key, component_reader *read,
                        void *target, struct error *error);

/* Sets the error for a type that has no reader, and returns false. */
bool component_refuse(const char *supported, struct error *error);

/* Appends the real bytes of a string member. It is required if `fallback` is NULL. */
bool component_read_text(const cJSON *json, const char *key, const char *fallback, struct buffer *out,
                         struct error *error);
/* The same for a required member that is one character long. */
bool component_read_character(const cJSON *json, const char *key, struct buffer *out, struct error *error);
bool component_read_id(const cJSON *item, int32_t *id, struct error *error);

/* The real bytes of a string from cJSON, which last until `scratch` next changes. */
struct slice component_unpack(const char *packed, struct buffer *scratch);

/* Which pieces of a text get a space put before them. */
enum prepend_scheme {
    PREPEND_ALWAYS,
    PREPEND_FIRST,
    PREPEND_NEVER,
};

bool component_read_prepend_scheme(const cJSON *json, enum prepend_scheme *scheme, struct error *error);
