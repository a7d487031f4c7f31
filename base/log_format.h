/* The two forms of the log, and lines that have named fields. Choose the form before any field is written. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"

/* It carries the form to the shards, and to a plug-in, which has a copy of the log's code. */
#define LOG_FORMAT_VARIABLE "TRIREME_LOG_FORMAT"

enum log_format {
    LOG_AUTO, /* as the variable says, or else text */
    LOG_TEXT,
    LOG_JSON,
};

/* Sets the variable, so call it before any thread starts. False if the variable decides and names no form. */
bool log_format_choose(enum log_format format, struct error *error);
bool log_format_is_json(void);

/* Each appends one field to `fields`: ` name=value` in text, and a member in JSON. */
void log_field_text(struct buffer *fields, const char *name, const char *text);
/* Text shows it without quotes, so it must have no space or quote. */
void log_field_word(struct buffer *fields, const char *name, const char *word);
void log_field_integer(struct buffer *fields, const char *name, int64_t value);
void log_field_seconds(struct buffer *fields, const char *name, double seconds);
void log_field_true(struct buffer *fields, const char *name);
/* Starts a field. The caller appends its value as JSON. */
struct buffer *log_field(struct buffer *fields, const char *name);

/* Like `log_info`. */
void log_info_with_fields(const char *message, const struct buffer *fields);
