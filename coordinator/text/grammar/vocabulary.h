/* The tokens that a grammar can choose among, in two tries. Nearly all tokens are "plain": short, and made of
 * characters that have no special meaning in a JSON string or in free text. Where a grammar accepts any such
 * characters, one precomputed mask covers all plain tokens, and only the other trie is walked.
 *
 * A special token is stored as its text between two SPECIAL_MARK bytes, which never occur in UTF-8, so it
 * matches only where a grammar asks for it. */
#pragma once

#include "coordinator/text/grammar/interner.h"
#include "coordinator/text/tokenizer/tokenizer.h"

#define SPECIAL_MARK "\xFF"

enum {
    MAX_TOKEN_BYTES = 1024,
    MAX_PLAIN_CHARACTERS = 32,
};

/* Nodes are stored in preorder, so a subtree is contiguous. An extra node ends the list. */
struct trie_node {
    uint32_t after;       /* the index of the first node after this one's subtree */
    uint32_t first_token; /* the tokens that end here run from this index to the next node's */
    uint16_t depth;       /* the number of bytes before this node's */
    uint8_t byte;
};

struct trie {
    ARRAY(struct trie_node) nodes;
    struct id_list tokens;
};

struct vocabulary {
    int32_t size;
    size_t mask_words;
    struct id_list end_tokens;
    struct buffer bytes;
    uint32_t *offsets; /* [size + 1] into `bytes`; a token that no grammar allows has none */
    /* The bytes that are tokens by themselves. Tokens that contain other bytes are left out, so any text that
     * a token begins can be finished. */
    bool usable[256];
    struct trie plain;
    struct trie others;
    uint32_t specials; /* the node of `others` under which the special tokens lie, if there are any */
    struct id_list with_comma;
    struct id_list with_later_name; /* the tokens that have a comma, and two quotes after it */
    /* [MAX_PLAIN_CHARACTERS + 1, mask_words] Mask n has the plain tokens of up to n characters. */
    uint32_t *plain_masks;
};

/* `size` and `end_tokens` must be set; this fills in the rest. */
void vocabulary_index(struct vocabulary *vocabulary, const struct tokenizer *tokenizer);
void vocabulary_free(struct vocabulary *vocabulary);

bool vocabulary_is_end_token(const struct vocabulary *vocabulary, int32_t token);
/* The length of the longest special token that the text starts with, or 0. */
size_t vocabulary_special_at(const struct vocabulary *vocabulary, const char *text, size_t length);

/* `<` is not plain, because it begins the marks that end free text. */
static inline bool is_plain_ascii(int byte)
{
    return byte >= 0x20 && byte != '"' && byte != '\\' && byte != '<';
}

static inline void mask_allow(uint32_t *mask, uint32_t token)
{
    mask[token / 32] |= 1U << token % 32;
}

static inline void mask_bar(uint32_t *mask, uint32_t token)
{
    mask[token / 32] &= ~(1U << token % 32);
}

static inline bool mask_has(const uint32_t *mask, uint32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}
