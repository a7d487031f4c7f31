/* Error reporting. Bad input fills a `struct error` and returns false or NULL; a broken invariant aborts. */
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* One sentence for a person: the value, the rule and the way out. */
struct error {
    char message[1024];
};

void error_format(struct error *error, const char *format, ...) PRINTF_LIKE(2);

/* Puts "CONTEXT: " before the message that `error` already holds. */
void error_prefix(struct error *error, const char *format, ...) PRINTF_LIKE(2);

/* Sets the message and yields false: `return FAIL(error, "...")`. */
#define FAIL(error, ...) (error_format(error, __VA_ARGS__), false)

void error_abort(const char *file, int line, const char *condition) __attribute__((noreturn));

/* Checked in every build type. */
#define CHECK(condition) ((condition) ? (void)0 : error_abort(__FILE__, __LINE__, #condition))
