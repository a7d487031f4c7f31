/* SentencePiece's precompiled normalization rules: a double-array trie of strings and their replacements. */
#pragma once

#include "base/error.h"
#include "coordinator/text/tokenizer/characters.h"

/* All zeros is a map that changes nothing. Free `bytes` when done. */
struct charsmap {
    struct buffer bytes; /* a 32-bit size, that many bytes of trie, then NUL-terminated replacements */
    size_t unit_count;   /* of the trie */
};

bool charsmap_read(struct charsmap *map, const char *base64, struct error *error);
void charsmap_apply(const struct charsmap *map, struct slice text, struct buffer *out);
