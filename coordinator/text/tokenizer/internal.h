/* What a loaded tokenizer is made of, shared by the encoding half and the decoding half. */
#pragma once

#include "coordinator/text/tokenizer/added_tokens.h"
#include "coordinator/text/tokenizer/chunks.h"
#include "coordinator/text/tokenizer/post_processor.h"
#include "coordinator/text/tokenizer/pre_tokenizer.h"
#include "coordinator/text/tokenizer/word_model.h"

/* The `decoder` section of tokenizer.json. */
struct token_decoder {
    ARRAY(struct decode_step) steps;
};

/* The caller frees the decoder whether or not this succeeds. */
bool token_decoder_read(struct token_decoder *decoder, const cJSON *root, struct error *error);
void token_decoder_free(struct token_decoder *decoder);

struct tokenizer {
    struct added_tokens added;
    struct normalizer normalizer;
    struct chunk_limits chunk_limits;
    struct pre_tokenizer pre_tokenizer;
    struct word_model model;
    struct post_processor post_processor;
    struct token_decoder decoder;
    int32_t end_token;
};
