/* Attention over one span: scores with vectors across positions, then values with vectors across the head. A
 * position that a query cannot see gets a weight of exactly zero, which leaves its sums as they were.
 *
 * Both products take the span a chunk of pages at a time, which stays in the level 1 cache while all tiles of
 * queries pass it. Meanwhile what the next product takes is fetched, at an even pace: the span's values, and
 * then the next span's keys. Looking a whole span ahead would overflow the level 2 cache with large heads. */
#pragma once

#include "base/types/kv_page.h"
#include "kernels/cpu/simd/lookahead.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/softmax.h"

#define PAGE_VECTORS (KV_PAGE_TOKENS / LANES)
#define CHUNK_PAGES (CHUNK_TOKENS / KV_PAGE_TOKENS)
/* Some of it is fetched after each so many elements of a key, or positions of a value. */
#define TURN_LENGTH 8
/* It is fetched so many bytes at a time, in equal parts from several pages: a core reads memory fastest in a
 * few streams at once. A part divides the bytes of a head's keys, or values, in a page. */
#define FETCH_BYTES 512
#define FETCH_STREAMS 8

INLINE size_t kv_size(enum dtype dtype)
{
    return dtype == DTYPE_FP8 ? 1 : dtype == DTYPE_FLOAT16 ? 2 : 4;
}

INLINE vector load_kv(enum dtype dtype, const char *start, size_t index)
{
    if (dtype == DTYPE_FP8)
        return vector_multiply(vector_load_fp8(start + index), vector_all(FP8_LOAD_DIVISOR));
    return dtype == DTYPE_FLOAT16 ? vector_load_float16((const uint16_t *)start + index)
                                  : vector_load((const float *)start + index);
}

/* The elements of one head's keys in a page. Its values follow them. */
INLINE size_t page_keys(const struct span *span)
{
    return (size_t)KV_PAGE_TOKENS * ROUND_UP((size_t)span->head_size, HEAD_ALIGNMENT);
}

struct fetcher {
    struct span_pages left;
    size_t page_bytes;
    size_t wanted_bytes; /* of each page */
    size_t offset;       /* in the first pages that are left */
    int32_t pace;        /* bytes for each turn */
    int32_t owed;        /* the bytes by which it is behind that pace */
};

static inline void fetch_piece(struct fetcher *fetcher)
{
    if (fetcher->left.count <= 0)
        return;
    UNROLLED
    for (int32_t i = 0; i < FETCH_STREAMS; i++) {
        size_t page = (size_t)fetcher->left.pages[MIN(i, fetcher->left.count - 1)];
        const char *piece = fetcher->left.head + page * fetcher->page_bytes + fetcher->offset;
        UNROLLED
        for (size_t line = 0; line < FETCH_BYTES / FETCH_STREAMS; line += 64)
            __builtin_prefetch(piece + line, 0, 2);
    }
    fetcher->offset += FETCH_BYTES / FETCH_STREAMS;
    if (fetcher->offset == fetcher->wanted_bytes) {
        fetcher->offset = 0;
        fetcher->left.pages += MIN(FETCH_STREAMS, fetcher->left.count);
        fetcher->left.count -= FETCH_STREAMS;
    }
}

/* The keys, or the values, of CHUNK_TOKENS positions. Past the span's last page, that page is repeated. */
struct chunk {
    const char *pages[CHUNK_PAGES];
    int32_t first; /* position */
    struct fetcher *fetcher;
};

/* `owed` is the caller's copy of the fetcher's, which can stay in a register. */
INLINE void fetch_for_turn(struct fetcher *fetcher, int32_t *owed)
{
    for (*owed += fetcher->pace; *owed > 0; *owed -= FETCH_BYTES)
        fetch_piece(fetcher);
}

/* The scores of a tile of queries, for at least the chunk's positions that they see. */
INLINE void score_tile(int rows, enum dtype dtype, const struct span *span, const struct chunk *chunk,
                       int32_t first_query)
{
    size_t size = (size_t)span->head_size;
    int32_t length = MIN(span->lengths[first_query + rows - 1] - chunk->first, CHUNK_TOKENS);
    int32_t owed = chunk->fetcher->owed;
    for (int32_t first = 0; first * LANES < length; first += tile_vectors(rows)) {
        const float *queries = span->queries + first_query * size;
        const char *keys[4];
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++)
            keys[i] = chunk->pages[(first + i) / PAGE_VECTORS] +
                      (size_t)((first + i) % PAGE_VECTORS) * LANES * kv_size(dtype);
        tile sums;
        tile_clear(rows, sums);
        for (size_t element = 0; element < size;) {
            fetch_for_turn(chunk->fetcher, &owed);
            for (size_t end = MIN(element + TURN_LENGTH, size); element < end; element++) {
                vector columns[4];
                UNROLLED
                for (int i = 0; i < tile_vectors(rows); i++)
                    columns[i] = load_kv(dtype, keys[i], element * KV_PAGE_TOKENS);
                tile_accumulate(rows, sums, queries + element, size, columns);
            }
        }
        tile_store(rows, sums,
                   span->scores + (size_t)first_query * SCORES_STRIDE + chunk->first + (size_t)first * LANES,
                   SCORES_STRIDE);
    }
    chunk->fetcher->owed = owed;
}

/* Multiplies the first `length` scores or weights of some queries by one factor for each position. */
static void scale_positions(float *scores, int32_t queries, size_t length, const float *factors)
{
    for (float *own = scores; own < scores + (size_t)queries * SCORES_STRIDE; own += SCORES_STRIDE)
        for (size_t i = 0; i < length; i += LANES)
            vector_store(own + i, vector_multiply(vector_load(own + i), vector_load(factors + i)));
}

/* `scales` is NULL, or has those of an FP8 pool's keys and then of its values, each [SPAN_TOKENS]. */
static void weigh_tile(const struct span *span, struct range queries, const float *scales)
{
    float *scores = span->scores + (size_t)queries.first * SCORES_STRIDE;
    size_t end = ROUND_UP((size_t)span->lengths[queries.first + queries.count - 1], LANES);
    if (scales)
        scale_positions(scores, queries.count, end, scales);
    for (int32_t row = 0; row < queries.count; row++) {
        float *own = scores + (size_t)row * SCORES_STRIDE;
        size_t length = (size_t)span->lengths[queries.first + row];
        if (span->cap > 0)
            cap_row(own, length, span->cap / span->scale);
        hide_scores(own, 0, (size_t)MAX(span->expired[queries.first + row], 0));
        hide_scores(own, length, end);
    }
    weigh_scores(queries.count, scores, SCORES_STRIDE, end, span->scale, span->results.peaks + queries.first,
                 span->results.totals + queries.first);
    if (scales)
        scale_positions(scores, queries.count, end, scales + SPAN_TOKENS);
}

/* Adds the chunk's values, by their weights, to a tile's sums. A tile that would pass the end of the head
 * repeats its last vector. */
INLINE void mix_tile(int rows, enum dtype dtype, const struct span *span, const struct chunk *chunk,
                     int32_t first_query)
{
    size_t size = (size_t)span->padded_size;
    int32_t length = MIN(span->lengths[first_query + rows - 1] - chunk->first, CHUNK_TOKENS);
    const float *weights = span->scores + (size_t)first_query * SCORES_STRIDE + chunk->first;
    float *out = span->results.sums + first_query * size;
    int32_t owed = chunk->fetcher->owed;
    for (size_t first = 0; first < size; first += (size_t)tile_vectors(rows) * LANES) {
        size_t offsets[4];
        tile sums;
        UNROLLED
        for (int i = 0; i < tile_vectors(rows); i++) {
            offsets[i] = MIN(first + (size_t)i * LANES, size - LANES);
            UNROLLED
            for (int row = 0; row < rows; row++)
                sums[row][i] = chunk->first == 0 ? vector_all(0) : vector_load(out + row * size + offsets[i]);
        }
        for (int32_t position = 0; position < length;) {
            fetch_for_turn(chunk->fetcher, &owed);
            const char *values =
                chunk->pages[position / KV_PAGE_TOKENS] + position % KV_PAGE_TOKENS * size * kv_size(dtype);
            for (int32_t end = MIN(position + TURN_LENGTH, length); position < end;
                 position++, values += size * kv_size(dtype)) {
                vector columns[4];
                UNROLLED
                for (int i = 0; i < tile_vectors(rows); i++)
                    columns[i] = load_kv(dtype, values, offsets[i]);
                tile_accumulate(rows, sums, weights + position, SCORES_STRIDE, columns);
            }
        }
        UNROLLED
        for (int row = 0; row < rows; row++) {
            UNROLLED
            for (int i = 0; i < tile_vectors(rows); i++)
                vector_store(out + row * size + offsets[i], sums[row][i]);
        }
    }
    chunk->fetcher->owed = owed;
}

enum kv_half {
    KEYS,
    VALUES,
};

INLINE void pass_tiles(enum dtype dtype, const struct span *span, struct tiling tiling,
                       const struct chunk *chunk, enum kv_half half)
{
    for (int32_t index = 0; index < tiling.count; index++) {
        struct range rows = tiling_rows(tiling, index);
        if (span->lengths[rows.first + rows.count - 1] <= chunk->first)
            continue;
        if (half == KEYS)
            WITH_CONSTANT_ROWS(rows.count, score_tile, dtype, span, chunk, rows.first)
        else
            WITH_CONSTANT_ROWS(rows.count, mix_tile, dtype, span, chunk, rows.first)
    }
}

static void pass_tiles_float32(const struct span *span, struct tiling tiling, const struct chunk *chunk,
                               enum kv_half half)
{
    pass_tiles(DTYPE_FLOAT32, span, tiling, chunk, half);
}

/* Puts right a page's keys or values that were widened as if all were plain. */
static void apply_forms(float *wide, const uint16_t *halves, const kv_form *forms, size_t size,
                        enum kv_half half)
{
    size_t between_places = half == KEYS ? 1 : size;
    size_t between_elements = half == KEYS ? KV_PAGE_TOKENS : 1;
    for (size_t place = 0; place < KV_PAGE_TOKENS; place++) {
        size_t at = place * between_places;
        for (size_t i = 0; forms[place] != KV_PLAIN && i < size; i++, at += between_elements)
            wide[at] = forms[place] == KV_BFLOAT16 ? kv_load(halves, at, KV_BFLOAT16)
                                                   : wide[at] * kv_form_scale(forms[place]);
    }
}

/* Lays out a page's values, which are the ends of its keys, as stored ones would be. `forms` may be NULL. */
INLINE void widen_values_in_keys(enum dtype dtype, const struct span *span, const char *keys,
                                 const kv_form *forms, float *wide)
{
    size_t first = (size_t)(span->head_size - span->values_in_keys) * KV_PAGE_TOKENS;
    size_t size = (size_t)span->padded_size;
    for (size_t element = 0; element < size; element += HEAD_ALIGNMENT) {
        float square[HEAD_ALIGNMENT * KV_PAGE_TOKENS] = {0};
        size_t count = MIN((size_t)span->values_in_keys - element, (size_t)HEAD_ALIGNMENT);
        size_t start = first + element * KV_PAGE_TOKENS;
        for (size_t i = 0; i < count * KV_PAGE_TOKENS; i += LANES)
            vector_store(square + i, load_kv(dtype, keys, start + i));
        if (forms)
            apply_forms(square, (const uint16_t *)keys + start, forms, count, KEYS);
        for (size_t place = 0; place < KV_PAGE_TOKENS; place++)
            for (size_t i = 0; i < HEAD_ALIGNMENT; i++)
                wide[place * size + element + i] = square[i * KV_PAGE_TOKENS + place];
    }
}

/* Converting takes turns from the multipliers, so with several tiles it is done once, ahead of them; and also
 * where keys or values are not plain. It is exact. */
INLINE void pass_chunks(enum dtype dtype, const struct span *span, struct tiling tiling, struct chunk chunk,
                        enum kv_half half)
{
    bool has_forms = dtype == DTYPE_FLOAT16 && span->forms;
    bool turns_keys = half == VALUES && span->values_in_keys > 0;
    bool widens = turns_keys || (dtype != DTYPE_FLOAT32 && (tiling.count > 3 || has_forms));
    size_t page_values = half == KEYS ? page_keys(span) : (size_t)KV_PAGE_TOKENS * span->padded_size;
    for (chunk.first = 0; chunk.first < span->own.count * KV_PAGE_TOKENS; chunk.first += CHUNK_TOKENS) {
        for (int32_t i = 0, index = chunk.first / KV_PAGE_TOKENS; i < CHUNK_PAGES; i++, index++) {
            if (i > 0 && index >= span->own.count) {
                chunk.pages[i] = chunk.pages[i - 1];
                continue;
            }
            size_t page = (size_t)span->own.pages[index];
            const char *narrow =
                span->own.head + page * span->page_bytes + half * page_keys(span) * kv_size(dtype);
            float *wide = span->widened + i * page_values;
            chunk.pages[i] = widens ? (const char *)wide : narrow;
            if (turns_keys) {
                widen_values_in_keys(dtype, span, span->own.head + page * span->page_bytes,
                                     has_forms ? span->forms + page * span->page_forms : NULL, wide);
                continue;
            }
            for (size_t value = 0; widens && value < page_values; value += LANES)
                vector_store(wide + value, load_kv(dtype, narrow, value));
            if (has_forms)
                apply_forms(wide, (const uint16_t *)narrow,
                            span->forms + page * span->page_forms + (size_t)half * KV_PAGE_TOKENS,
                            page_values / KV_PAGE_TOKENS, half);
        }
        if (widens || dtype == DTYPE_FLOAT32)
            pass_tiles_float32(span, tiling, &chunk, half);
        else
            pass_tiles(dtype, span, tiling, &chunk, half);
    }
}

/* For `weigh_tile`. */
static void list_scales(const struct span *span, float *scales)
{
    for (size_t page = 0; page < (size_t)span->own.count; page++) {
        const kv_form *forms = span->forms + span->own.pages[page] * span->page_forms;
        for (size_t half = KEYS; half <= VALUES; half++)
            for (size_t i = 0; i < KV_PAGE_TOKENS; i++)
                scales[half * SPAN_TOKENS + page * KV_PAGE_TOKENS + i] =
                    kv_form_scale(forms[(span->values_in_keys ? KEYS : half) * KV_PAGE_TOKENS + i]);
    }
}

/* For the time that the product with `half` takes. */
INLINE struct fetcher fetcher_during(enum dtype dtype, const struct span *span, struct tiling tiling,
                                     enum kv_half half)
{
    size_t key_bytes = page_keys(span) * kv_size(dtype);
    size_t value_bytes = (size_t)KV_PAGE_TOKENS * span->padded_size * kv_size(dtype);
    struct fetcher fetcher = {span->next, span->page_bytes, .wanted_bytes = key_bytes};
    if (half == KEYS && !span->values_in_keys) {
        fetcher.left = span->own;
        fetcher.left.head += key_bytes;
        fetcher.wanted_bytes = value_bytes;
    }
    /* In a turn, a tile takes its vectors' worth of keys or values for each element or position. */
    size_t turn_bytes = (size_t)TURN_LENGTH * tile_vectors(tiling.rows) * LANES * kv_size(dtype);
    size_t taken = (size_t)tiling.count * span->own.count * (half == KEYS ? key_bytes : value_bytes);
    fetcher.pace = (int32_t)DIVIDE_UP(
        turn_bytes * ROUND_UP((size_t)fetcher.left.count, FETCH_STREAMS) * fetcher.wanted_bytes, taken);
    return fetcher;
}

INLINE void attend(enum dtype dtype, const struct span *span)
{
    struct tiling tiling = tiling_of_rows(span->count, TILE_ROWS);
    struct fetcher fetcher;
    struct chunk chunk = {.fetcher = &fetcher};
    float scales[2 * SPAN_TOKENS];
    if (dtype == DTYPE_FP8)
        list_scales(span, scales);

    for (enum kv_half half = KEYS; half <= VALUES; half++) {
        /* Where the values are in the keys, both products fetch the next keys. */
        if (half == KEYS || !span->values_in_keys)
            fetcher = fetcher_during(dtype, span, tiling, half);
        pass_chunks(dtype, span, tiling, chunk, half);
        for (int32_t index = 0; half == KEYS && index < tiling.count; index++)
            weigh_tile(span, tiling_rows(tiling, index), dtype == DTYPE_FP8 ? scales : NULL);
    }
}

static void attend_float32(const struct span *span)
{
    attend(DTYPE_FLOAT32, span);
}

static void attend_float16(const struct span *span)
{
    attend(DTYPE_FLOAT16, span);
}

static void attend_fp8(const struct span *span)
{
    attend(DTYPE_FP8, span);
}
