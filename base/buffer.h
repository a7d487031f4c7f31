/* A growable byte string. It may hold NUL bytes, and a terminating NUL always follows its last byte. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* All zeros is an empty buffer, whose `data` is NULL. */
struct buffer {
    char *data;
    size_t length;
    size_t capacity;
};

/* Makes the buffer `length` bytes longer and returns those bytes for the caller to fill. */
char *buffer_extend(struct buffer *buffer, size_t length);
void buffer_append(struct buffer *buffer, const void *bytes, size_t length);
void buffer_append_byte(struct buffer *buffer, char byte);
void buffer_append_string(struct buffer *buffer, const char *text);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);

/* Keeps the first `length` bytes. */
void buffer_truncate(struct buffer *buffer, size_t length);
/* Removes the first `length` bytes. */
void buffer_consume(struct buffer *buffer, size_t length);

/* The contents; never NULL. */
const char *buffer_text(const struct buffer *buffer);
/* Hands the contents to the caller, who frees them, and leaves the buffer empty. Never NULL. */
char *buffer_release(struct buffer *buffer);
void buffer_free(struct buffer *buffer);
