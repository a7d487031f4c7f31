/* Some adapters need the base model's weights as they are stored: DoRA for its norms, and a saved module to
 * be compared with the base's own. They read the checkpoint long after the start, when it may have been
 * written over. This module says whether it still holds the weights that are being served. */
#pragma once

#include "shard/adapters/files.h"
#include "shard/serve/start.h"

/* What the last check found. All zeros at first. */
struct base_verdict {
    uint64_t changes; /* `checkpoint_changes` at that time */
    bool differs;
};

/* Whether loading this adapter into any shard's slot reads the base's checkpoint. */
bool base_is_read_by(const struct adapter_files *files, const struct adapter_layout *whole);

/* Fails if the checkpoint holds other weights now. That costs nothing unless a file's times have changed;
 * then all weights are hashed once more. */
bool base_check(struct base_verdict *verdict, const struct started *started, struct error *error);
/* Fails if a file may have been written to since that check. */
bool base_check_unwritten(const struct base_verdict *verdict, const struct started *started,
                          struct error *error);
