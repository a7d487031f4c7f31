/* The `model` section of tokenizer.json: a vocabulary, and one of three ways to cut a word into its
 * tokens. */
#pragma once

#include "base/json.h"
#include "coordinator/text/tokenizer/pair_map.h"
#include "coordinator/text/tokenizer/token_table.h"
#include "coordinator/text/tokenizer/tokenizer.h"

enum {
    /* Covers the byte-level alphabet. */
    WORD_MODEL_COMMON_CHARACTERS = 0x144
};

/* Memory that one thread reuses from word to word. All zeros is empty. */
struct word_scratch {
    struct buffer spelling;
    ARRAY(struct bpe_symbol) symbols;
    ARRAY(uint64_t) candidates; /* a heap of merges, each rank << 32 | position */
    ARRAY(struct unigram_node) lattice;
};

struct word_model {
    /* Appends the ids of a word that is not empty. */
    bool (*encode)(const struct word_model *model, struct slice word, struct word_scratch *scratch,
                   struct token_list *out, struct error *error);
    struct token_table vocabulary;
    int32_t unknown;          /* or -1 */
    bool byte_fallback;       /* spell an unknown character with the tokens <0x00> to <0xFF> */
    int32_t byte_tokens[256]; /* each an id or -1 */
    struct buffer prefix;     /* marks a token that does not start its word */

    struct {
        struct pair_map merges; /* (left id, right id) to (rank, merged id) */
        struct buffer suffix;   /* marks a token that ends its word */
        int32_t character_tokens[WORD_MODEL_COMMON_CHARACTERS];
        bool drop_unknown;
        bool fuse_unknown;
        bool ignore_merges;
        bool by_rank; /* there is no list of merges; see bpe_use_ranks */
    } bpe;
    struct {
        struct pair_map pieces; /* a trie of ids */
        ARRAY(double) scores;   /* by id */
        double unknown_score;
    } unigram;
    struct {
        int32_t longest_word; /* in characters */
    } wordpiece;
};

/* `model` starts as all zeros, and is freed whether or not this succeeds. */
bool word_model_read(struct word_model *model, const cJSON *root, struct error *error);
void word_model_free(struct word_model *model);
void word_scratch_free(struct word_scratch *scratch);

/* The rest is for the three kinds of model. */

bool bpe_read(struct word_model *model, const cJSON *json, struct error *error);
/* Makes a model of a vocabulary from rank_file.h, as tiktoken does. A word that is a token stays whole. In
 * any other, two neighbours merge if their joined bytes are a token, and that token's id is the merge's rank.
 */
void bpe_use_ranks(struct word_model *model);
bool unigram_read(struct word_model *model, const cJSON *json, struct error *error);
bool wordpiece_read(struct word_model *model, const cJSON *json, struct error *error);

/* Reads a `vocab` that maps spellings to ids, and `unk_token`. */
bool word_model_read_vocabulary(struct word_model *model, const cJSON *json, struct error *error);
/* Whether byte fallback can spell all of `text`. */
bool word_model_has_bytes(const struct word_model *model, struct slice text);
/* Fails, naming `text`, if the model has no token for what is not in its vocabulary. */
bool word_model_require_unknown(const struct word_model *model, struct slice text, struct error *error);
