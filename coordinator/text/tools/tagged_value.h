/* Turns a value that stands between tags into JSON. A string is passed on as it comes. Text that may turn out
 * to be of another type is held until its end, and is a string after all if it is no such value. */
#pragma once

#include "coordinator/text/tools/argument_types.h"
#include "coordinator/text/tools/pattern.h"

struct tagged_value {
    unsigned types;
    /* The white space that the format itself puts after the opening tag, and before the closing one. */
    const char *padding_before;
    const char *value_end;
    bool is_string; /* its opening quote has been written */
    struct buffer held;
};

/* `key` and `value_end` are the format's patterns around the value, and must outlive it. */
void tagged_value_begin(struct tagged_value *value, unsigned types, const char *key, const char *value_end);
void tagged_value_read(struct tagged_value *value, char byte, struct buffer *out);
void tagged_value_end(struct tagged_value *value, struct buffer *out);
void tagged_value_free(struct tagged_value *value);

/* Appends a regular expression that matches every text which, under these types, is not read as a string. It
 * appends nothing if all texts are. */
void tagged_value_describe_others(unsigned types, struct buffer *regex);
