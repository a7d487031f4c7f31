/* `trireme plan`: estimates every layout of a model on some devices, and recommends one. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "planner/estimate.h"

/* The layouts to consider. A zero leaves that size open. */
struct layout_wishes {
    int32_t tensor_shards;
    int32_t stages;
    int32_t replicas;
    int32_t team_shards;
    struct shares shares;
};

struct answer {
    ARRAY(struct estimate) estimates;
    /* Both are NULL if no layout fits. */
    const struct estimate *recommended;
    const struct estimate *quickest; /* for one stream */
};

/* Fails if the wishes leave no layout. Free the answer either way. */
bool planner_answer(const struct question *question, const struct layout_wishes *wishes,
                    struct answer *answer, struct error *error);
void planner_free(struct answer *answer);

/* report.c */

void planner_write_table(struct buffer *out, const struct question *question, const struct answer *answer);
void planner_write_json(struct buffer *out, const struct question *question, const struct answer *answer);
