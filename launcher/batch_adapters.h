/* The adapters that a batch's requests name, each with a hash of its content. */
#pragma once

#include "coordinator/coordinator.h"
#include "launcher/batch_input.h"

struct batch_adapter {
    char *name;   /* or the path, for one of `adapter_request` */
    char *folder; /* NULL if there is no such adapter */
    uint64_t stamp;
    uint32_t hash;
};

struct batch_adapters {
    const struct coordinator_options *options;
    struct batch_adapter own; /* MODEL, if that is an adapter */
    void *met;                /* a search tree of the other adapters seen so far, by name */
};

/* `own_folder` is NULL unless MODEL is an adapter. */
void batch_adapters_init(struct batch_adapters *adapters, const struct coordinator_options *options,
                         const char *own_folder);
void batch_adapters_free(struct batch_adapters *adapters);

/* `*hash` is 0 for a request that names no adapter. Fails if the adapter's files have changed since they were
 * hashed. */
bool batch_adapters_hash(struct batch_adapters *adapters, const struct batch_request *request, uint32_t *hash,
                         struct error *error);
