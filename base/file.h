/* Paths and whole files. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* "folder/name"; the caller frees it. */
char *file_join(const char *folder, const char *name);
bool file_exists(const char *folder, const char *name);
bool file_is_folder(const char *path);

/* A hash of the file's text; 0 if it cannot be read. */
uint64_t file_hash(const char *folder, const char *name);

/* Appends the file's text to `out`, without the byte order mark that some editors put first. */
bool file_read_text(const char *path, struct buffer *out, struct error *error);
