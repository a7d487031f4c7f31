/* Lines for the operator, on standard error. Each call writes one line in one piece: control characters in
 * the message are escaped, so text from a client or a model file cannot forge another. */
#pragma once

#include <stdint.h>

#include "base/error.h"

void log_info(const char *format, ...) PRINTF_LIKE(1);
void log_warning(const char *format, ...) PRINTF_LIKE(1);
void log_error(const char *format, ...) PRINTF_LIKE(1);

/* A size for people, as in `log_info("%s", size_text(bytes).text)`. */
struct size_text {
    char text[24];
};
struct size_text size_text(uint64_t bytes);
