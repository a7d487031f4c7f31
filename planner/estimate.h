/* What one layout of a model on some devices would hold, send and achieve. */
#pragma once

#include "planner/hardware.h"
#include "shard/memory/footprint.h"

/* The input of an estimate: a model, its options and the hardware. `setup.options.layout` is ignored. */
struct question {
    struct link_setup setup;
    struct hardware hardware;
    int32_t sequence_length; /* the tokens in each running sequence */
};

struct shard_estimate {
    struct footprint footprint;
    uint64_t budget_bytes; /* what it may take of its device */
    uint64_t kv_bytes;
    uint64_t state_bytes;  /* of all state slots */
    uint64_t memory_bytes; /* all together */
    double sent_bytes;     /* to other shards, for each token that is decoded */
};

struct speed {
    double token_seconds; /* of one stream alone */
    double decode_rate;   /* tokens per second of all replicas, with `sequences` running */
    double prefill_rate;
};

struct estimate {
    struct layout layout;
    int32_t replicas;
    bool declines_teams;           /* -dcp 1 was asked for */
    struct shard_estimate *shards; /* [replicas, shards of the layout], which is the devices' order */
    int64_t kv_tokens;             /* in sequences of `sequence_length`, on the replica that has the fewest */
    int32_t state_slots;           /* likewise; 0 without recurrent layers */
    /* Whether the KV cache holds one sequence, or --max-model-len tokens if that flag is given. If not, the
     * fields below are zero. */
    bool fits;
    int32_t sequences; /* that all replicas run at once */
    struct speed speed;
};

/* The caller frees `estimate->shards`, also after a failure. */
bool estimate_layout(const struct question *question, const struct layout *layout, int32_t replicas,
                     struct estimate *estimate, struct error *error);
