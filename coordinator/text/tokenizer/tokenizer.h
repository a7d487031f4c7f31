/* Text to token ids and back, as Hugging Face's `tokenizers` library does it for the same tokenizer.json, or
 * as Moonshot's code does for Kimi's tiktoken.model. A loaded tokenizer never changes, so any number of
 * threads may share it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

struct tokenizer;

/* Works with ARRAY_PUSH. All zeros is an empty list; free `items` when done. */
struct token_list {
    int32_t *items;
    size_t count;
    size_t capacity;
};

void token_list_append(struct token_list *out, const struct token_list *tokens);

/* Whether the folder has files that `tokenizer_load` would read. */
bool tokenizer_is_in(const char *folder);
/* Whether the folder names the class of Kimi's tokenizer, whose code also prepares a chat's tools. */
bool tokenizer_has_kimi_class(const char *folder);
/* Reads tokenizer.json, or else BERT's or RoBERTa's older files, or else tiktoken.model; and the end token
 * from tokenizer_config.json or special_tokens_map.json. */
struct tokenizer *tokenizer_load(const char *folder, struct error *error);
/* From now on texts are made lower case first. Only before the tokenizer is shared. */
void tokenizer_lower_case(struct tokenizer *tokenizer);
/* NULL is fine. */
void tokenizer_free(struct tokenizer *tokenizer);

/* Appends ids, or nothing if it fails. The text is UTF-8 and may hold NUL. */
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length,
                      bool add_special_tokens, struct token_list *out, struct error *error);

/* What goes around one or two encoded texts, and how they are cut to fit. */
struct framing {
    size_t limit; /* special tokens included. Of a pair, the longer text is cut first */
    bool cuts_left;
    bool add_special_tokens;
};

struct framed {
    struct token_list tokens; /* the caller frees them */
    size_t second_type_from;  /* the first token of type 1, or `tokens.count` */
    size_t dropped;
};

/* The texts were encoded without special tokens. `second` may be NULL. */
bool tokenizer_frame(const struct tokenizer *tokenizer, const struct token_list *first,
                     const struct token_list *second, struct framing framing, struct framed *out,
                     struct error *error);

/* The id of the token with this spelling in the vocabulary, or -1. */
int32_t tokenizer_find(const struct tokenizer *tokenizer, const char *name);
/* The largest id plus one. */
int32_t tokenizer_size(const struct tokenizer *tokenizer);
/* The id of `eos_token`, or -1. */
int32_t tokenizer_end_token(const struct tokenizer *tokenizer);
bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t token);

/* Models pad their vocabulary, so these two append nothing for an id that the tokenizer lacks. */

/* The raw bytes that the token adds in the middle of a text. They may be part of a character. */
void tokenizer_token_bytes(const struct tokenizer *tokenizer, int32_t token, struct buffer *out);
/* The token's spelling in the vocabulary. */
void tokenizer_token_name(const struct tokenizer *tokenizer, int32_t token, struct buffer *out);

/* Decodes one token at a time. It appends only whole characters, with U+FFFD for invalid bytes, and what it
 * appends joins up to the library's `decode`. It may be moved, and must not outlive its tokenizer. */
struct detokenizer {
    const struct tokenizer *tokenizer;
    bool skip_special_tokens;
    struct decode_state *states; /* one for each step of the tokenizer's decoder */
};

/* With `continues_text` the tokens follow a prompt, so no leading space is stripped. */
void detokenizer_init(struct detokenizer *detokenizer, const struct tokenizer *tokenizer,
                      bool skip_special_tokens, bool continues_text);
void detokenizer_push(struct detokenizer *detokenizer, int32_t token, struct buffer *out);
/* These two prefetch the memory that `detokenizer_push` will use. `token` may be any number. */
void tokenizer_prefetch_token(const struct tokenizer *tokenizer, int32_t token);
void detokenizer_prefetch(const struct detokenizer *detokenizer);
/* Appends what was held back. */
void detokenizer_finish(struct detokenizer *detokenizer, struct buffer *out);
/* All zeros is fine, and so is a second call. */
void detokenizer_free(struct detokenizer *detokenizer);
