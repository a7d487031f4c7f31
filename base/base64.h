/* Base64, as defined by RFC 4648. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

/* Appends the bytes. Takes either alphabet, with or without padding, and skips white space. False at any
 * other character, with part of the bytes appended. */
bool base64_decode(const char *text, struct buffer *out);
