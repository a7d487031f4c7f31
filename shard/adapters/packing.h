/* Writes a shard's slices of an adapter into host memory that is laid out as a slot. */
#pragma once

#include "shard/adapters/files.h"

struct extent {
    size_t offset;
    size_t bytes;
};

struct packed_adapter {
    char *bytes;
    ARRAY(struct extent) written; /* the rest of the slot is never read */
};

/* Clears what the slot's last adapter did to any target. */
void packing_begin(struct packed_adapter *packed, const struct adapter_layout *layout);
/* `files` have passed `adapter_check_tensors`. Fails on a value that is not finite. */
bool packing_add_target(struct packed_adapter *packed, const struct adapter_files *files,
                        const struct model *model, const struct adapter_target *target, struct error *error);
