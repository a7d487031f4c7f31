/* Items on disk: a file for each, in a folder that any number of shards and servers may share. The folder is
 * the only index, so opening it takes no time. One thread may write while another reads. */
#pragma once

#include "shard/offload/host_store.h"

struct disk_store {
    int folder; /* or -1 */
    int usage;  /* a file with the bytes of all others, which is also their lock */
    uint64_t most_bytes;
    struct offload_key identity; /* of the model, its settings and the shard's place */
    size_t chunk_bytes;
    bool has_warned;
};

/* The caller sets `identity` and `chunk_bytes` first. */
bool disk_store_open(struct disk_store *store, const struct offload_options *options, struct error *error);
void disk_store_close(struct disk_store *store);

bool disk_store_has(const struct disk_store *store, const struct offload_key *key, int32_t part);
/* Fills the item's chunks. A file that is damaged, or of another version, is removed. */
bool disk_store_read(const struct disk_store *store, const struct stored *item);
/* Gives the item's file this stamp, and writes it if there is none. Logs the first of a row of failures. */
bool disk_store_keep(struct disk_store *store, const struct stored *item, double stamp);
