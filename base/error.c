#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void error_format(struct error *error, const char *format, ...)
{
    struct error result; /* an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.message, sizeof result.message, format, arguments);
    va_end(arguments);
    memcpy(error->message, result.message, strlen(result.message) + 1);
}

void error_prefix(struct error *error, const char *format, ...)
{
    struct error context;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context.message, sizeof context.message, format, arguments);
    va_end(arguments);
    error_format(error, "%s: %s", context.message, error->message);
}

void error_abort(const char *file, int line, const char *condition)
{
    fprintf(stderr, "trireme: internal error at %s:%d: %s\n", file, line, condition);
    abort();
}
