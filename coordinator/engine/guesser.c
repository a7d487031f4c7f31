#include "coordinator/engine/guesser.h"

#include <stdlib.h>
#include <string.h>

#include "base/mask_scan.h"
#include "base/prefetch.h"
#include "coordinator/engine/constraint.h"
#include "coordinator/schedule/odds.h"

/* A draft ends where its chance falls below this. */
#define LEAST_CHANCE 0.08F

enum {
    NO_GUESS = -1,
    /* A mask with more tokens than this is taken to leave a choice of text. */
    MOST_FORCED_TOKENS = 48,
};

/* Guesses of one kind are about equally likely to be right. */
enum guess_kind {
    MATCH_OF_1,
    MATCH_OF_2,
    MATCH_OF_3,
    MATCH_UP_TO_5,
    MATCH_UP_TO_7,
    MATCH_UP_TO_15,
    MATCH_UP_TO_31,
    LONGEST_MATCH,
    FORCED_TEXT,  /* the grammar fixes the text, but not how it is cut into tokens */
    FORCED_TOKEN, /* it allows no other token */
    GUESS_KINDS,
};

static const float usual_chances[GUESS_KINDS] = {0.15F, 0.2F,  0.3F,  0.45F, 0.6F,
                                                 0.75F, 0.88F, 0.95F, 0.7F,  1};

struct guess {
    int32_t token; /* or NO_GUESS */
    enum guess_kind kind;
};

struct guesser {
    struct generation *generation;
    struct lookup lookup;
    struct guess forced; /* at the next token */
    struct odds odds[GUESS_KINDS];
};

static struct sequence_masks *look_ahead(struct sequence *sequence, int32_t index)
{
    const struct generation *generation = sequence->owner;
    return constraint_look_ahead(generation->constraint, &generation->shared->scout, index,
                                 sequence->draft.tokens[index]);
}

struct guesser *guesser_create(struct generation *generation, struct lookup_shared *shared)
{
    if (generation->shared->speculation.depth == 0 || generation->beams)
        return NULL;
    struct guesser *guesser = memory_new(1, sizeof *guesser);
    *guesser = (struct guesser){generation, lookup_create(shared), .forced.token = NO_GUESS};
    generation->sequence.draft.look_ahead = look_ahead;
    return guesser;
}

void guesser_destroy(struct guesser *guesser)
{
    if (guesser)
        lookup_free(&guesser->lookup);
    free(guesser);
}

void guesser_prefetch(const struct guesser *guesser)
{
    PREFETCH(guesser);
}

static enum guess_kind kind_of_match(int32_t length)
{
    static const int32_t longest[] = {1, 2, 3, 5, 7, 15, LOOKUP_LONGEST_MATCH - 1};
    size_t kind = 0;
    while (kind < COUNT_OF(longest) && length > longest[kind])
        kind++;
    return (enum guess_kind)kind;
}

static float chance_of(const struct guesser *guesser, struct guess guess)
{
    return guess.token == NO_GUESS ? 0 : odds_chance(guesser->odds[guess.kind], usual_chances[guess.kind]);
}

/* Returns 0 if the mask allows more than MOST_FORCED_TOKENS. */
static int32_t list_allowed(const uint32_t *mask, int32_t words, int32_t *tokens)
{
    int32_t count = 0;
    for (int32_t word = 0; (word = mask_next_word(mask, word, words)) < words; word++) {
        for (uint32_t bits = mask[word]; bits; bits &= bits - 1) {
            if (count == MOST_FORCED_TOKENS)
                return 0;
            tokens[count++] = word * MASK_WORD_BITS + __builtin_ctz(bits);
        }
    }
    return count;
}

/* The longest allowed token with whose bytes every allowed token agrees, as far as both go. Models mostly cut
 * a text into its longest tokens. */
static struct guess forced_by(struct generation_shared *shared, const uint32_t *mask)
{
    int32_t tokens[MOST_FORCED_TOKENS];
    int32_t count = mask ? list_allowed(mask, mask_words(shared->vocabulary_size), tokens) : 0;
    if (count == 1)
        return (struct guess){tokens[0], FORCED_TOKEN};
    struct guess guess = {NO_GUESS, FORCED_TEXT};
    if (count == 0 || !shared->tokenizer)
        return guess;

    struct buffer *bytes = &shared->decoded;
    size_t starts[MOST_FORCED_TOKENS + 1] = {0};
    buffer_truncate(bytes, 0);
    for (int32_t i = 0; i < count; i++) {
        tokenizer_token_bytes(shared->tokenizer, tokens[i], bytes);
        starts[i + 1] = bytes->length;
    }
    size_t longest = 0;
    for (int32_t i = 0; i < count; i++) {
        size_t length = starts[i + 1] - starts[i];
        bool agrees = length > longest;
        for (int32_t other = 0; agrees && other < count; other++)
            agrees = memcmp(bytes->data + starts[i], bytes->data + starts[other],
                            MIN(length, starts[other + 1] - starts[other])) == 0;
        longest = agrees ? length : longest;
        guess.token = agrees ? tokens[i] : guess.token;
    }
    return guess;
}

/* Each place takes the likelier of the two guesses. The lookup's hold only while the draft has followed them.
 */
static void write_draft(struct guesser *guesser)
{
    struct generation *generation = guesser->generation;
    struct sequence *sequence = &generation->sequence;
    struct sequence_draft *draft = &sequence->draft;
    const struct speculation_options *options = &generation->shared->speculation;
    int32_t matched = guesser->lookup.match.length;
    int32_t copies[SAMPLING_MAX_PROPOSALS];
    int32_t copy_count = matched >= options->least_match
                             ? lookup_guess(&guesser->lookup, sequence, options->depth, copies)
                             : 0;
    bool is_steered = sequence->request.steering == STEER_MASKS;
    struct guess forced = guesser->forced;
    for (float chance = 1; draft->count < options->depth; draft->count++) {
        int32_t index = draft->count;
        struct guess copy = {index < copy_count ? copies[index] : NO_GUESS, kind_of_match(matched + index)};
        struct guess best = chance_of(guesser, forced) > chance_of(guesser, copy) ? forced : copy;
        copy_count = best.token == copy.token ? copy_count : 0;
        draft->tokens[index] = best.token;
        draft->chances[index] = chance *= chance_of(guesser, best);
        if (chance < LEAST_CHANCE || token_list_has(&generation->end_tokens, best.token))
            return;
        if (!is_steered)
            continue;
        const struct sequence_masks *masks = look_ahead(sequence, index);
        if (!masks)
            return;
        forced = forced_by(generation->shared, masks->usual);
    }
}

void guesser_advance(struct guesser *guesser, int32_t token)
{
    struct generation *generation = guesser->generation;
    const struct sequence *sequence = &generation->sequence;
    /* The sequence already has the token, so the guess at it is read from where the match stood. */
    struct guess copy = {.kind = kind_of_match(guesser->lookup.match.length)};
    if (lookup_guess(&guesser->lookup, sequence, 1, &copy.token) > 0)
        odds_note(&guesser->odds[copy.kind], copy.token == token);
    if (guesser->forced.token != NO_GUESS)
        odds_note(&guesser->odds[guesser->forced.kind], guesser->forced.token == token);

    lookup_advance(&guesser->lookup, sequence);
    if (sequence->request.steering == STEER_MASKS)
        guesser->forced = forced_by(generation->shared, sequence->request.masks.usual);
    if (sequence->progress.verifies_from == 0)
        write_draft(guesser);
}
