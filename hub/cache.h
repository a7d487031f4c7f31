/* One repository's part of the Hugging Face cache:
 *
 *     models--ORG--NAME/refs/REVISION           the commit that the revision named
 *                       trees/COMMIT.json       every file of the commit, with size and hash
 *                       blobs/HASH              contents
 *                       snapshots/COMMIT/FILE   links to blobs
 *                       .no_exist/COMMIT/FILE   files that a client looked for in vain
 *     .locks/models--ORG--NAME/HASH.lock        held while a blob is written
 *
 * Everything appears under its final name in one step, so readers need no lock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum {
    HUB_SHA1_DIGITS = 40, /* for commits, and for small files that are stored in git */
    HUB_SHA256_DIGITS = 64,
};

struct hub_cache {
    char *folder;
    char *locks;
};

struct hub_cache hub_cache_open(const char *repository);
void hub_cache_close(struct hub_cache *cache);

/* Whether `text` is exactly `digits` lower-case hexadecimal digits. NULL is not. */
bool hub_is_hash(const char *text, size_t digits);
/* Whether `name` is a relative path that stays inside the folder it is joined to. */
bool hub_is_inner_path(const char *name);

/* A path inside the repository's folder; the caller frees it. */
char *hub_cache_path(const struct hub_cache *cache, const char *format, ...) PRINTF_LIKE(2);
bool hub_cache_has(const struct hub_cache *cache, const char *part, const char *commit, const char *name);

/* The commit recorded for `revision`, or NULL. The caller frees it. */
char *hub_cache_read_ref(const struct hub_cache *cache, const char *revision);

bool hub_cache_make_parents(const char *path, struct error *error);
bool hub_cache_write(const char *path, const char *text, struct error *error);
bool hub_cache_link(const struct hub_cache *cache, const char *commit, const char *name, const char *hash,
                    struct error *error);

/* Opens a blob's lock file, without locking it. Returns -1 on failure. */
int hub_cache_open_lock(const struct hub_cache *cache, const char *hash, struct error *error);

/* For the names of unfinished files. A process id would not do: containers on other hosts have the same. */
uint64_t hub_cache_random(void);
/* Explains `errno`, and returns false. */
bool hub_cache_cannot_write(const char *path, struct error *error);
