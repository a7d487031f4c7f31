#include "base/log_format.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/json.h"

static _Atomic int chosen = LOG_AUTO;

static bool variable_is(const char *word)
{
    const char *value = getenv(LOG_FORMAT_VARIABLE);
    return strcmp(value ? value : "", word) == 0;
}

bool log_format_choose(enum log_format format, struct error *error)
{
    chosen = format;
    if (format != LOG_AUTO)
        setenv(LOG_FORMAT_VARIABLE, format == LOG_JSON ? "json" : "text", 1);
    return variable_is("") || variable_is("text") || variable_is("json") ||
           FAIL(error, LOG_FORMAT_VARIABLE " is \"%s\"; it must be text or json",
                getenv(LOG_FORMAT_VARIABLE));
}

bool log_format_is_json(void)
{
    if (chosen == LOG_AUTO)
        chosen = variable_is("json") ? LOG_JSON : LOG_TEXT;
    return chosen == LOG_JSON;
}

struct buffer *log_field(struct buffer *fields, const char *name)
{
    buffer_printf(fields, log_format_is_json() ? ",\"%s\":" : " %s=", name);
    return fields;
}

void log_field_text(struct buffer *fields, const char *name, const char *text)
{
    json_write_string(log_field(fields, name), text);
}

void log_field_word(struct buffer *fields, const char *name, const char *word)
{
    if (log_format_is_json())
        log_field_text(fields, name, word);
    else
        buffer_append_string(log_field(fields, name), word);
}

void log_field_integer(struct buffer *fields, const char *name, int64_t value)
{
    buffer_printf(log_field(fields, name), "%" PRId64, value);
}

void log_field_seconds(struct buffer *fields, const char *name, double seconds)
{
    buffer_printf(log_field(fields, name), "%.3f", seconds);
}

void log_field_true(struct buffer *fields, const char *name)
{
    buffer_append_string(log_field(fields, name), "true");
}
