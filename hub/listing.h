/* The list of a commit's files, from the hub or from the cache. Every name and hash in a listing is safe to
 * use as a path; unsafe entries are left out. */
#pragma once

#include <stdint.h>

#include "base/memory.h"
#include "hub/cache.h"
#include "hub/client.h"

struct hub_file {
    char *name;
    char *hash; /* the SHA-256 of a large file, git's SHA-1 of a small one */
    uint64_t size;
};

struct hub_listing {
    ARRAY(struct hub_file) files;
};

/* Both fill an empty listing. `read` returns false if the cache has none. `fetch` asks the hub, and saves the
 * listing in the cache. */
bool hub_listing_read(struct hub_listing *listing, const struct hub_cache *cache, const char *commit);
bool hub_listing_fetch(struct hub_listing *listing, const struct hub_cache *cache, struct hub_client *client,
                       const char *commit, struct error *error);

/* Lists the files directly in a local folder, with names only. */
void hub_listing_scan(struct hub_listing *listing, const char *folder);

/* The first file that matches a shell pattern, or NULL. A star matches slashes too. */
const struct hub_file *hub_listing_match(const struct hub_listing *listing, const char *pattern);
const struct hub_file *hub_listing_find(const struct hub_listing *listing, const char *name);

void hub_listing_free(struct hub_listing *listing);
