/* How LoRA adapters lie in device memory. All back ends read this one layout, so a thread that may not call
 * the back end can write it. A slot is one block of bytes, with room at every adapted weight for the largest
 * rank. What differs between adapters is inside the slot, so a recorded step serves any of them.
 *
 * A row of `in` becomes    factors * (W in + B lows) + shifts,  where  lows = scale * A in. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/numbers.h"
#include "base/types/dtype.h"

enum {
    LORA_MAX_PARTS = 3
};

/* What the adapter in a slot does to a part. All zeros leaves it alone. */
struct lora_state {
    int32_t rank;
    float scale;
    bool has_factors;
    bool has_shifts;
    bool has_whole;
};

/* The outputs of a fused weight that belong to one module. The rest are offsets in a slot. */
struct lora_part {
    struct range outputs;
    size_t state;
    size_t a;       /* [rank, inputs] */
    size_t b;       /* [rank, outputs]: transposed */
    size_t factors; /* [outputs] float32 */
    size_t shifts;  /* the same; never in an embedding */
    /* [outputs, inputs] to use in place of W, or for an embedding [inputs, outputs]; 0 if there is no room.
     * Never in a gated weight, or one with an `exact_block`. */
    size_t whole;
};

/* One weight's place in every slot. The inputs of an embedding are this shard's token ids. */
struct lora_site {
    const char *slots; /* from slot 1 */
    size_t slot_bytes;
    enum dtype dtype; /* of the matrices */
    int32_t inputs;
    int32_t block;      /* of inputs: what an `exact_block` of the weight is before any padding */
    int32_t part_count; /* 2 in a gated weight */
    struct lora_part parts[LORA_MAX_PARTS];
};

/* Adapters are mostly saved in float32 and their values are small, so of 16 bits they keep more in float16.
 */
static inline enum dtype lora_dtype(enum dtype option, enum dtype weight_dtype)
{
    return option == DTYPE_FLOAT32 || weight_dtype == DTYPE_FLOAT32 ? DTYPE_FLOAT32 : DTYPE_FLOAT16;
}

/* `slot` is above 0. */
SHARED_INLINE const char *lora_find(const struct lora_site *site, int32_t slot, size_t offset)
{
    return site->slots + (size_t)(slot - 1) * site->slot_bytes + offset;
}

SHARED_INLINE struct lora_state lora_state_of(const struct lora_site *site, int32_t slot, int32_t part)
{
    struct lora_state none = {0, 0, false, false, false};
    return slot ? *(const struct lora_state *)lora_find(site, slot, site->parts[part].state) : none;
}
