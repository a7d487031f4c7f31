/* What a back end is told of attention over a KV cache. Pointers to numbers are device memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/numbers.h"
#include "base/types/heads.h"
#include "base/types/team.h"

/* What selects the kernels. The layers of one model may differ in all of it. */
struct attention_shape {
    struct head_layout heads;
    int32_t unrotated;   /* the elements at the end of a head that RoPE leaves alone; even */
    bool has_windows;    /* some `attention_rule` that is used with it has one */
    bool caps_scores;    /* likewise */
    bool has_sinks;      /* likewise */
    bool has_chunks;     /* likewise */
    bool adjacent_pairs; /* RoPE turns elements 2i and 2i + 1, and not i and i + R / 2 */
    /* Above 0 the heads have no values of their own, and so many elements at the end of a key are its value.
     * Only a back end asks this of itself, for latent attention. */
    int32_t values_in_keys;
    /* If it divides the cache, `attention` is collective and has no window, and `heads.kv` are those of the
     * whole team. Some of them may then serve none of this shard's queries. */
    struct team team;
};

static inline int32_t attention_rotated(const struct attention_shape *shape)
{
    return shape->heads.head_size - shape->unrotated;
}

/* The elements of one head's result. */
static inline int32_t attention_result_size(const struct attention_shape *shape)
{
    return shape->values_in_keys > 0 ? shape->values_in_keys : head_value_size(&shape->heads);
}

/* A checkpoint's scales for an FP8 pool, which then holds keys / `key` and values / `value`. Each is NULL or
 * one number, and both are NULL for any other pool.
 *
 * With or without these, an FP8 pool gives each head's key and value a power of two as a scale of its own,
 * `fp8_kv_exponent`, so nothing is clamped. */
struct kv_scales {
    const float *key;
    const float *value;
};

/* The least e from -126 on for which `largest` / 2^e is at most 448, FP8's largest value. A NaN or an
 * infinity gives 120. */
SHARED_INLINE int32_t fp8_kv_exponent(uint32_t bits_of_largest)
{
    /* 448 is 1.75 * 2^8, so a fraction above 0.75 carries into the exponent. */
    uint32_t magnitude = MIN(bits_of_largest & 0x7FFFFFFFU, 0x7F800000U);
    return MAX((int32_t)((magnitude + 0x1FFFFFU) >> 23) - 127 - 8, -126);
}

/* All zeros after `window` is plain attention. */
struct attention_rule {
    float scale;
    float cap;      /* above 0, a scaled score s becomes cap * tanh(s / cap) */
    int32_t window; /* above 0, the most positions that a query sees, its own included */
    bool chunked;   /* the window does not slide: a query sees back to the last multiple of `window` */
    /* NULL, or [this shard's query heads]: a score that joins each softmax as it is, and has no value. */
    const float *sinks;
    float output_scale; /* above 0, multiplies the result */
    struct kv_scales stored;
};

SHARED_INLINE int32_t attention_first_seen(struct attention_rule rule, int32_t position)
{
    if (rule.chunked)
        return position - position % rule.window;
    return rule.window > 0 ? MAX(position + 1 - rule.window, 0) : 0;
}

/* RMS norms. Each vector has the size of a head, unless the operation says otherwise. */
struct head_norms {
    const float *query_scale;
    const float *key_scale;
    float epsilon;
    const float *value_scale; /* NULL if values have no norm */
    struct kv_scales stored;  /* for `normalize_and_store` */
};

/* Of the R / 2 frequencies of a RoPE, number i follows a token's row if i % 3 is 1 and i < 3 * `rows`, its
 * column if i % 3 is 2 and i < 3 * `columns`, and otherwise its time. */
struct rope_sections {
    int32_t rows;
    int32_t columns;
};

/* An index into a row of `batch.coordinates`. */
SHARED_INLINE int32_t rope_axis_of(struct rope_sections sections, int32_t frequency)
{
    int32_t axis = frequency % 3;
    return frequency < 3 * (axis == 1 ? sections.rows : sections.columns) ? axis : 0;
}
