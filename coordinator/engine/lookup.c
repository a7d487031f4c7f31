#include "coordinator/engine/lookup.h"

#include <stdlib.h>

enum {
    /* The n-grams that are indexed have 2, 4 and 8 tokens. Each length finds its own latest place, so a long
     * match is not hidden by a later short one. */
    NGRAM_LENGTHS = 3,
    SHORTEST_NGRAM = 2,
    LONGEST_NGRAM = 8,
    /* A match of this length is followed without a search for a longer one. */
    SETTLED_MATCH = 16,
    ENTRIES_PER_TOKEN = 4,
    LEAST_ENTRIES = 256,
    /* Of a text, for each token that is generated. It takes some tens of microseconds. */
    POSITIONS_PER_TOKEN = 2048,
};

struct text {
    const int32_t *tokens;
    int32_t length;
};

struct lookup lookup_create(struct lookup_shared *shared)
{
    /* The output is expected to start as the prediction does. */
    return (struct lookup){shared, .match = {.in_prediction = true,
                                             .length = shared->prediction_length > 0 ? LONGEST_NGRAM : 0}};
}

void lookup_free(struct lookup *lookup)
{
    free(lookup->output.ends);
}

void lookup_shared_free(struct lookup_shared *shared)
{
    free(shared->prompt.ends);
    free(shared->predicted.ends);
}

/* Hashes the n-grams that end just before `end`, of which `available` tokens exist. Returns how many. */
static int32_t hash_ngrams(const int32_t *end, int32_t available, uint32_t hashes[NGRAM_LENGTHS])
{
    uint64_t hash = 0;
    int32_t count = 0;
    for (int32_t back = 1; back <= MIN(available, LONGEST_NGRAM); back++) {
        hash = (hash + (uint32_t)end[-back] + 1) * 0x9e3779b97f4a7c15U;
        if (back == SHORTEST_NGRAM << count)
            hashes[count++] = (uint32_t)(hash >> 32);
    }
    return count;
}

/* An index that its text has outgrown starts again, twice as large. Only n-grams that a token follows are
 * entered. */
static void index_more(struct ngram_index *index, struct text text)
{
    if (text.length <= SHORTEST_NGRAM)
        return;
    if ((size_t)index->mask + 1 < (size_t)text.length * ENTRIES_PER_TOKEN) {
        size_t entries = LEAST_ENTRIES;
        while (entries < (size_t)text.length * ENTRIES_PER_TOKEN)
            entries *= 2;
        free(index->ends);
        *index =
            (struct ngram_index){memory_new(entries, sizeof *index->ends), .mask = (uint32_t)entries - 1};
    }
    for (int32_t last = MIN(index->indexed + POSITIONS_PER_TOKEN, text.length); index->indexed < last;
         index->indexed++) {
        uint32_t hashes[NGRAM_LENGTHS];
        for (int32_t i = hash_ngrams(text.tokens + index->indexed, index->indexed, hashes); i > 0; i--)
            index->ends[hashes[i - 1] & index->mask] = index->indexed;
    }
}

static int32_t length_of(const struct lookup *lookup, const struct sequence *sequence, bool in_prediction)
{
    return in_prediction ? lookup->shared->prediction_length : sequence_token_count(sequence);
}

static int32_t token_at(const struct lookup *lookup, const struct sequence *sequence, bool in_prediction,
                        int32_t position)
{
    return in_prediction ? lookup->shared->prediction[position] : sequence_token(sequence, position);
}

/* Takes the place if its match is longer than the best so far. */
static void consider(struct lookup *lookup, const struct sequence *sequence, bool in_prediction, int32_t next)
{
    int32_t count = sequence_token_count(sequence);
    int32_t most = MIN(MIN(next, count), LOOKUP_LONGEST_MATCH);
    int32_t length = 0;
    while (length < most && token_at(lookup, sequence, in_prediction, next - 1 - length) ==
                                sequence_token(sequence, count - 1 - length))
        length++;
    if (length > lookup->match.length && length >= SHORTEST_NGRAM)
        lookup->match = (struct lookup_match){in_prediction, next, length};
}

/* Among matches of one length, the prediction's comes first, and then the latest. */
static void search(struct lookup *lookup, const struct sequence *sequence)
{
    int32_t count = sequence_token_count(sequence);
    int32_t last[LONGEST_NGRAM];
    int32_t available = MIN(count, LONGEST_NGRAM);
    sequence_copy_tokens(sequence, (struct range){count - available, available}, last);
    uint32_t hashes[NGRAM_LENGTHS];
    int32_t hash_count = hash_ngrams(last + available, available, hashes);

    const struct ngram_index *indexes[] = {&lookup->shared->predicted, &lookup->output,
                                           &lookup->shared->prompt};
    for (size_t i = 0; i < COUNT_OF(indexes); i++) {
        const struct ngram_index *index = indexes[i];
        int32_t offset = index == &lookup->output ? sequence->request.prompt_length : 0;
        for (int32_t ngram = 0; index->ends && ngram < hash_count; ngram++) {
            int32_t end = index->ends[hashes[ngram] & index->mask];
            if (end > 0)
                consider(lookup, sequence, index == &lookup->shared->predicted, offset + end);
        }
    }
}

/* After a wrong guess the place moves on all the same, since an edit often replaces one token by another. */
void lookup_advance(struct lookup *lookup, const struct sequence *sequence)
{
    struct lookup_shared *shared = lookup->shared;
    const struct sequence_progress *progress = &sequence->progress;
    index_more(&shared->prompt, (struct text){sequence->request.prompt, sequence->request.prompt_length});
    index_more(&shared->predicted, (struct text){shared->prediction, shared->prediction_length});
    index_more(&lookup->output, (struct text){progress->output.items, (int32_t)progress->output.count});

    struct lookup_match *match = &lookup->match;
    bool goes_on = match->next + 1 < length_of(lookup, sequence, match->in_prediction);
    bool was_right = goes_on && token_at(lookup, sequence, match->in_prediction, match->next) ==
                                    progress->output.items[progress->output.count - 1];
    match->length = was_right ? MIN(match->length + 1, LOOKUP_LONGEST_MATCH) : 0;
    match->next += goes_on;
    if (match->length < SETTLED_MATCH)
        search(lookup, sequence);
}

int32_t lookup_guess(const struct lookup *lookup, const struct sequence *sequence, int32_t most,
                     int32_t *tokens)
{
    struct lookup_match match = lookup->match;
    int32_t left = length_of(lookup, sequence, match.in_prediction) - match.next;
    int32_t count = match.length == 0 ? 0 : match.in_prediction ? MIN(most, left) : most;
    /* A guess that reaches the sequence's end goes on into itself, and so repeats. */
    for (int32_t i = 0; i < count; i++)
        tokens[i] =
            i < left ? token_at(lookup, sequence, match.in_prediction, match.next + i) : tokens[i - left];
    return count;
}
