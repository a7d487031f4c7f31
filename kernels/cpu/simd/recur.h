/* The convolution and the scan of a recurrent layer.
 *
 * The columns of a head's state do not affect one another. So the state is kept in strips of a few vectors,
 * each [key size, its columns], and a strip stays in the level 1 cache while all of a run's tokens pass it.
 * Meanwhile the memory after it is fetched, which is the next strip or the next head. */
#pragma once

#include "kernels/cpu/simd/vector_math.h"

#define STRIP_VECTORS 4
#define STRIP_STREAMS 4
#define TOKENS_AHEAD 3

static void convolve(const struct convolution *convolution)
{
    size_t count = convolution->count;
    for (size_t i = 0; i < count; i += LANES) {
        vector sum =
            convolution->biases ? vector_load_some(convolution->biases + i, count - i, 0) : vector_all(0);
        for (int32_t tap = 0; tap < convolution->tap_count; tap++)
            sum = vector_fma(
                vector_load_some(convolution->taps + tap * convolution->tap_stride + i, count - i, 0),
                vector_load_some(convolution->inputs[tap] + i, count - i, 0), sum);
        vector_store_some(convolution->out + i, count - i, sum);
    }
}

/* What is being fetched: STRIP_STREAMS equal parts side by side, since a core reads memory fastest that way.
 */
struct fetched {
    const char *next;
    size_t part_bytes;
};

/* Fetches `bytes` more, or a little more than that. */
INLINE void fetch_on(struct fetched *fetched, size_t bytes, size_t row)
{
    size_t lines = DIVIDE_UP(bytes, 64);
    UNROLLED
    for (size_t line = 0; line < lines; line++)
        __builtin_prefetch(fetched->next + (row * lines + line) % STRIP_STREAMS * fetched->part_bytes, 0, 2);
    fetched->next += bytes / STRIP_STREAMS;
}

/* recalled = state^T key */
INLINE void recall(int vectors, const struct head_scan *scan, const float *state, struct fetched *ahead,
                   vector *recalled)
{
    for (size_t row = 0; row < scan->key_size; row++, state += (size_t)vectors * LANES) {
        vector key = vector_all(scan->keys[row]);
        fetch_on(ahead, vectors * sizeof(vector) / 2, row);
        UNROLLED
        for (int i = 0; i < vectors; i++)
            recalled[i] = vector_fma(vector_load(state + (size_t)i * LANES), key, recalled[i]);
    }
}

/* Where a token is in a strip. */
struct strip {
    const float *source;
    float *target;
    size_t first; /* column */
    struct fetched ahead;
};

/* Writes one token into the strip, and gives its output. With `recalls_next` it also does the next token's
 * `recall`, in the same order. `fetched` is the share of the next strip to fetch, in halves. */
INLINE void write_token(int vectors, bool recalls_next, int fetched, const struct head_scan *scan,
                        struct strip *strip, size_t token, vector *recalled)
{
    struct head_rates rates = scan->rates[token * scan->rate_stride];
    const float *keys = scan->keys + token * scan->stride;
    const float *queries = scan->queries + token * scan->stride;
    vector decay = vector_all(rates.decay);
    vector written[STRIP_VECTORS];
    vector outputs[STRIP_VECTORS];
    UNROLLED
    for (int i = 0; i < vectors; i++) {
        size_t column = strip->first + (size_t)i * LANES;
        vector value =
            vector_load_some(scan->values + token * scan->stride + column, scan->value_size - column, 0);
        written[i] = vector_multiply(vector_subtract(value, vector_multiply(recalled[i], decay)),
                                     vector_all(rates.strength));
        outputs[i] = vector_multiply(value, vector_all(scan->skip));
        recalled[i] = vector_all(0);
    }
    /* Tokens lie too far apart for the hardware to fetch them ahead. */
    if (token + TOKENS_AHEAD < (size_t)scan->tokens) {
        size_t ahead = TOKENS_AHEAD * scan->stride;
        fetch_floats(keys + ahead, scan->key_size);
        fetch_floats(queries + ahead, scan->key_size);
        fetch_floats(scan->values + token * scan->stride + ahead + strip->first, (size_t)vectors * LANES);
        fetch_floats(scan->out + (token + TOKENS_AHEAD) * scan->out_stride + strip->first,
                     (size_t)vectors * LANES);
    }
    const float *source = strip->source;
    float *target = strip->target;
    struct fetched ahead = strip->ahead;
    for (size_t row = 0, rows = scan->key_size, stride = scan->stride; row < rows; row++) {
        vector key = vector_all(keys[row]);
        vector query = vector_all(queries[row]);
        vector next_key = vector_all(recalls_next ? keys[stride + row] : 0);
        fetch_on(&ahead, (size_t)fetched * vectors * sizeof(vector) / 2, row);
        UNROLLED
        for (int i = 0; i < vectors; i++, source += LANES, target += LANES) {
            vector state = vector_fma(key, written[i], vector_multiply(vector_load(source), decay));
            vector_store(target, state);
            outputs[i] = vector_fma(state, query, outputs[i]);
            if (recalls_next)
                recalled[i] = vector_fma(state, next_key, recalled[i]);
        }
    }
    strip->source = strip->target;
    UNROLLED
    for (int i = 0; i < vectors; i++) {
        size_t column = strip->first + (size_t)i * LANES;
        vector_store_some(scan->out + token * scan->out_stride + column, scan->value_size - column,
                          outputs[i]);
    }
}

INLINE void scan_strip(int vectors, const struct head_scan *scan, size_t first)
{
    size_t start = first * scan->key_size;
    size_t floats = scan->key_size * vectors * LANES;
    size_t last = (size_t)scan->tokens - 1;
    struct strip strip = {
        scan->source + start,
        scan->target + start,
        first,
        {(const char *)(scan->source + start + floats), floats * sizeof(float) / STRIP_STREAMS}};
    vector recalled[STRIP_VECTORS];
    UNROLLED
    for (int i = 0; i < vectors; i++)
        recalled[i] = vector_all(0);
    if (scan->corrects) {
        recall(vectors, scan, strip.source, &strip.ahead, recalled);
        for (size_t token = 0; token < last; token++)
            write_token(vectors, true, 0, scan, &strip, token, recalled);
        write_token(vectors, false, 1, scan, &strip, last, recalled);
        return;
    }
    for (size_t token = 0; token < last; token++)
        write_token(vectors, false, 0, scan, &strip, token, recalled);
    write_token(vectors, false, 2, scan, &strip, last, recalled);
}

static void scan_head(const struct head_scan *scan)
{
    size_t first = 0;
    for (; first + (size_t)STRIP_VECTORS * LANES <= scan->value_size; first += (size_t)STRIP_VECTORS * LANES)
        scan_strip(STRIP_VECTORS, scan, first);
    for (; first < scan->value_size; first += LANES)
        scan_strip(1, scan, first);
}
