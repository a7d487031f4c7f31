/* Guesses a sequence's next tokens: it finds an earlier place at which the sequence's last tokens stood, and
 * reads on from there. It searches the sequence's own prompt and output, and its request's prediction. Each
 * token costs constant time, however long those are. */
#pragma once

#include "coordinator/schedule/sequence.h"

enum {
    LOOKUP_LONGEST_MATCH = 32 /* longer matches count as this long */
};

/* A hash table from a few lengths of n-gram to the latest place of each in one text. An entry may be
 * overwritten or wrong, so what it gives is compared with the text. All zeros is empty. */
struct ngram_index {
    int32_t *ends; /* [mask + 1]: the position after an n-gram; 0 for none */
    uint32_t mask;
    int32_t indexed; /* the n-grams that end before this position have been entered */
};

/* What the choices of one prompt have in common. Both indexes are filled bit by bit as tokens come, so that a
 * long text stalls nobody. */
struct lookup_shared {
    struct ngram_index prompt;
    const int32_t *prediction;
    int32_t prediction_length;
    struct ngram_index predicted;
};

/* Where the guess comes from. */
struct lookup_match {
    bool in_prediction; /* otherwise in the sequence's own tokens */
    int32_t next;       /* the position of the guessed token */
    int32_t length;     /* how many tokens before it equal the sequence's last ones; 0 for no guess */
};

struct lookup {
    struct lookup_shared *shared;
    struct ngram_index output;
    struct lookup_match match;
};

/* `shared` must outlive the lookup. */
struct lookup lookup_create(struct lookup_shared *shared);
void lookup_free(struct lookup *lookup);
void lookup_shared_free(struct lookup_shared *shared);

/* Call it once for each token, after that has been appended to the sequence. */
void lookup_advance(struct lookup *lookup, const struct sequence *sequence);
/* Writes up to `most` tokens from the match on, and returns how many. */
int32_t lookup_guess(const struct lookup *lookup, const struct sequence *sequence, int32_t most,
                     int32_t *tokens);
