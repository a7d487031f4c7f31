/* What a layer remembers about a sequence from one step to the next. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/types/entries.h"
#include "base/types/heads.h"

enum cache_kind {
    CACHE_NONE,
    CACHE_FULL,   /* the keys and values of every position */
    CACHE_WINDOW, /* those of the positions that a later query can still see */
    CACHE_STATE,  /* a recurrent state, whose size does not grow with the sequence */
};

struct cache_spec {
    enum cache_kind kind;
    int32_t window;           /* of CACHE_WINDOW: the positions that a query sees, its own included */
    struct head_layout heads; /* this shard's; the back end says how many bytes a page of them takes */
    size_t state_floats;      /* of CACHE_STATE: one sequence's, on this shard; may be 0 */
};

enum {
    LAYER_MAX_ENTRY_CACHES = 5
};

/* One of the caches of entries that a layer of sparse attention has in place of a `cache_spec`. */
struct entry_spec {
    struct entry_layout layout; /* all zeros where there is no cache */
    int32_t window;             /* above 0, only so many latest positions are read */
};

struct entry_specs {
    struct entry_spec items[LAYER_MAX_ENTRY_CACHES]; /* the block's header says which is which */
};

struct model_config;
struct partition;

/* At most one block of a layer has a cache. */
struct cache_spec layer_cache(const struct model_config *config, const struct partition *partition,
                              int32_t layer);

struct entry_specs layer_entry_caches(const struct model_config *config, int32_t layer);

/* One sequence's state in all of the partition's layers. */
size_t partition_state_floats(const struct model_config *config, const struct partition *partition);
/* Whether any layer is of CACHE_STATE. */
bool model_has_states(const struct model_config *config);
