/* A growable byte string. It may hold NUL bytes, and a terminating NUL always follows its last byte. */
#pragma once

#include <stddef.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"

/* All zeros is an empty buffer, whose `data` is NULL. */
struct buffer {
    char *data;
    size_t length;
    size_t capacity;
};

/* Makes the buffer `length` bytes longer and returns those bytes for the caller to fill. */
static inline char *buffer_extend(struct buffer *buffer, size_t length)
{
    if (buffer->length + length >= buffer->capacity)
        buffer->data =
            (char *)memory_reserve(buffer->data, &buffer->capacity, buffer->length + length + 1, 1);
    char *added = buffer->data + buffer->length;
    buffer->length += length;
    added[length] = '\0';
    return added;
}

static inline void buffer_append(struct buffer *buffer, const void *bytes, size_t length)
{
    char *added = buffer_extend(buffer, length);
    if (length)
        memcpy(added, bytes, length);
}

static inline void buffer_append_byte(struct buffer *buffer, char byte)
{
    *buffer_extend(buffer, 1) = byte;
}

static inline void buffer_append_string(struct buffer *buffer, const char *text)
{
    buffer_append(buffer, text, strlen(text));
}

/* Like "%zu" for base 10 and "%zx" for base 16, at a small part of `buffer_printf`'s cost. */
void buffer_append_number(struct buffer *buffer, size_t number, unsigned base);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);

/* Keeps the first `length` bytes. */
static inline void buffer_truncate(struct buffer *buffer, size_t length)
{
    CHECK(length <= buffer->length);
    buffer->length = length;
    if (buffer->data)
        buffer->data[length] = '\0';
}

/* Empties a long-lived buffer for its next use. It keeps its memory unless that has grown large. */
void buffer_reuse(struct buffer *buffer);
/* Removes the first `length` bytes. */
void buffer_consume(struct buffer *buffer, size_t length);

/* The contents; never NULL. */
const char *buffer_text(const struct buffer *buffer);
/* Hands the contents to the caller, who frees them, and leaves the buffer empty. Never NULL. */
char *buffer_release(struct buffer *buffer);
void buffer_free(struct buffer *buffer);
