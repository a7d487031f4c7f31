/* One reading of a PEFT folder. It never changes: new files under the same name make another, with another
 * key, and requests keep the one that they began with. Any thread. */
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
    uint64_t stamp;       /* `adapter_stamp` from before the files were read */
    uint64_t fingerprint; /* of what was read */

    uint64_t key; /* of a LoRA adapter, to slots and to the prefix cache; 0 for a prompt adapter */
    int32_t rank;
    bool saves_modules;
    int32_t vocabulary_size; /* of the embedding that it saved, or 0 */
    int32_t deaths;          /* of shards that were loading it, in a row. Loop thread only */

    int32_t virtual_tokens;
    struct attachment *rows; /* of a prompt adapter: [virtual_tokens, hidden] */
};

/* Changes when either of the folder's files is written or replaced. 0 unless both are regular files. */
uint64_t adapter_stamp(const char *folder);

/* `folder` is where `source` lies. The caller is the first holder. */
struct adapter *adapter_open(const char *name, const char *source, const char *folder, bool is_from_hub,
                             const struct link_setup *setup, struct error *error);

/* What asks shards to load a LoRA adapter into a slot. */
struct link_adapter adapter_order(const struct adapter *adapter, int32_t slot);

/* These two take NULL too. */
struct adapter *adapter_keep(struct adapter *adapter);
void adapter_release(struct adapter *adapter);

/* It holds its items. */
typedef ARRAY(struct adapter *) adapter_list;
void adapter_list_free(adapter_list *list);

/* How many positions the adapter takes before a prompt. It may be NULL. */
static inline int32_t adapter_virtual_tokens(const struct adapter *adapter)
{
    return adapter ? adapter->virtual_tokens : 0;
}
