/* An immutable snapshot of a PEFT adapter's folder. New files under the same name give a new `struct adapter`
 * with a new key, and requests keep the one that they began with. Any thread may use it. */
#pragma once

#include <stdatomic.h>

#include "checkpoint/adapter_config.h"
#include "comm/link/link.h"

struct adapter {
    atomic_int holders;
    char *name;
    char *source; /* the folder or hub id, as it was given */
    char *folder;
    bool is_from_hub;
    int64_t created;
    uint64_t stamp;       /* `adapter_stamp`, taken before the files were read */
    uint64_t fingerprint; /* of the files as they were read */

    uint64_t key; /* identifies a LoRA adapter in slots and in the prefix cache; 0 for a prompt adapter */
    int32_t rank;
    bool saves_modules;
    int32_t vocabulary_size; /* of the embedding that the adapter saved, or 0 */
    int32_t deaths;          /* consecutive replica losses while it was being loaded. Event loop only */

    int32_t virtual_tokens;
    struct attachment *rows; /* of a prompt adapter: [virtual_tokens, hidden] */
};

/* A value that changes when the adapter's config or weights file is written or replaced. 0 unless both are
 * regular files. */
uint64_t adapter_stamp(const char *folder);

/* `folder` is the local folder of `source`. The caller holds the first reference. */
struct adapter *adapter_open(const char *name, const char *source, const char *folder, bool is_from_hub,
                             const struct link_setup *setup, struct error *error);

/* The message that asks shards to load a LoRA adapter into a slot. */
struct link_adapter adapter_order(const struct adapter *adapter, int32_t slot);

/* Take and drop a reference. Both accept NULL. */
struct adapter *adapter_keep(struct adapter *adapter);
void adapter_release(struct adapter *adapter);

/* The list holds a reference to each item. */
typedef ARRAY(struct adapter *) adapter_list;
void adapter_list_free(adapter_list *list);

/* How many positions the adapter takes before a prompt. `adapter` may be NULL. */
static inline int32_t adapter_virtual_tokens(const struct adapter *adapter)
{
    return adapter ? adapter->virtual_tokens : 0;
}
