/* Puts one file of a commit into the cache. A blob gets its name only once its size and hash are right;
 * until then it is HASH.incomplete, which a later download goes on from. */
#pragma once

#include "hub/listing.h"

bool hub_download(const struct hub_cache *cache, struct hub_client *client, const char *commit,
                  const struct hub_file *file, struct error *error);
