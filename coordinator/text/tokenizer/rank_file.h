/* A vocabulary in tiktoken's format. Each line is a token's bytes in base64, a space, and the token's rank,
 * which is also its id. */
#pragma once

#include "base/error.h"
#include "coordinator/text/tokenizer/token_table.h"

/* Fills an empty table, which the caller frees whether or not this succeeds. Tokens are spelled in the
 * byte-level alphabet. On success the ranks count from 0 with no gap, and every single byte is a token. */
bool rank_file_read(const char *path, struct token_table *vocabulary, struct error *error);
