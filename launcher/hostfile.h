/* Open MPI's hostfile: a host on each line, with `slots=N` for the shards that it may run. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "base/numbers.h"

struct host {
    char name[256]; /* may start with USER@ */
    int32_t slots;  /* 0 where the file does not say */
    int32_t shards; /* once placed */
};

/* All zeros is this host alone. Free `hosts.items`. */
struct hostfile {
    ARRAY(struct host) hosts;
};

bool hostfile_read(struct hostfile *file, const char *path, struct error *error);

/* A host without `slots` counts as one. */
int32_t hostfile_slots(const struct hostfile *file);
bool hostfile_has_other_hosts(const struct hostfile *file);

/* Fills the hosts that have `slots` in order, and spreads the remaining shards evenly over the others. */
bool hostfile_place(struct hostfile *file, int32_t shards, struct error *error);
/* Appends the host of each of these shards, with `separator` between. */
void hostfile_list(const struct hostfile *file, struct range shards, const char *separator,
                   struct buffer *out);
