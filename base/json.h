/* JSON through cJSON, without its surprises. Parse with these functions, never with cJSON_Parse:
 *
 * - Invalid UTF-8, trailing text and nesting past JSON_MAX_DEPTH are errors that say where.
 * - A string keeps its U+0000. In `valuestring` and `string` it is the two bytes C0 80; json_unpack_text
 *   gives the real bytes.
 * - 1.0 differs from 1, and integers keep all 64 bits.
 * - Infinity, -Infinity and NaN, which Python writes, are numbers.
 * - Keys are case-sensitive, and the last of two equal keys counts. */
#pragma once

#include <cJSON.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

enum {
    JSON_MAX_DEPTH = 128
};

/* An operator's limits on a request. Each value takes about 80 bytes once parsed. */
struct json_limits {
    int32_t depth;
    int32_t values;
    int64_t values_seen; /* by all parses so far that were given this struct */
};

/* Free the result with cJSON_Delete. */
cJSON *json_parse(const char *text, size_t length, struct error *error);
/* An error that a limit causes names its flag. */
cJSON *json_parse_within(const char *text, size_t length, struct json_limits *limits, struct error *error);
cJSON *json_parse_file(const char *folder, const char *name, struct error *error);
/* A file that is not there gives NULL, and true. */
bool json_parse_optional_file(const char *folder, const char *name, cJSON **root, struct error *error);

/* Takes ownership of `value`. An existing member keeps its position, since a template's `tojson` shows the
 * order. */
void json_set(cJSON *object, const char *key, cJSON *value);
/* Copies the members of `changes` into `object`, where they take the place of those with the same key. */
void json_merge(cJSON *object, const cJSON *changes);

/* The member, or NULL if it is absent or null, or if `object` is NULL or no object. */
cJSON *json_get(const cJSON *object, const char *key);
/* The member if it is a string, else NULL. */
const char *json_get_string(const cJSON *object, const char *key);

/* Whether `item` is a number written with no fraction or exponent. */
bool json_is_integer(const cJSON *item);
/* True if `item` is a whole number (2.0 counts) that fits. */
bool json_to_integer(const cJSON *item, int64_t *value);

/* Appends the real bytes of a node's `valuestring` or `string`. */
void json_unpack_text(struct buffer *out, const char *packed);

/* Typed members. An absent or null one leaves `*value` alone; a wrong one is an error that names the key. */
bool json_read_bool(const cJSON *object, const char *key, bool *value, struct error *error);
bool json_read_int64(const cJSON *object, const char *key, int64_t lowest, int64_t highest, int64_t *value,
                     struct error *error);
bool json_read_int32(const cJSON *object, const char *key, int32_t lowest, int32_t highest, int32_t *value,
                     struct error *error);
bool json_read_number(const cJSON *object, const char *key, double lowest, double highest, double *value,
                      struct error *error);
bool json_read_string(const cJSON *object, const char *key, const char **value, struct error *error);

/* Replies are written straight into a buffer. Any bytes give valid JSON: invalid UTF-8 becomes U+FFFD. */
void json_write_bytes(struct buffer *out, const char *text, size_t length);
void json_write_string(struct buffer *out, const char *text);
/* Enough digits to read back the same float; null for an infinity or NaN. */
void json_write_float(struct buffer *out, float value);
/* A whole tree on one line. Parsed strings and numbers come out as they went in. */
void json_write_value(struct buffer *out, const cJSON *item);
