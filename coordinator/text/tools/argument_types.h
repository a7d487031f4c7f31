/* The JSON types that a tool's schema allows for each argument. A tagged value has no quotes, so only these
 * tell the string "42" from the number. The parser and the grammar read the same table. */
#pragma once

#include "base/json.h"

enum value_type {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

unsigned type_of_value(const cJSON *value);
/* The types that a name such as "number" stands for in a schema; 0 if it is no such name. */
unsigned type_named(const cJSON *name);
/* A schema's name for one type. */
const char *type_name(unsigned type);

/* Gives the tool, an object, a member `types` that holds the table for its schema, which may be NULL. Any
 * schema is accepted: the table has at least the types that it allows, and all types where it is unclear. */
void argument_types_add(cJSON *tool, const cJSON *schema);
/* `tool` may be NULL, or lack a table. */
unsigned argument_types_of(const cJSON *tool, const char *key);
/* The types of an argument whose name is not known in advance: it may be any that the table has. */
unsigned argument_types_of_unlisted(const cJSON *tool);
