/* Downloads one file of a commit into the cache. A blob gets its final name only once its size and hash are
 * right. Until then it is HASH.incomplete, from which a later download resumes. */
#pragma once

#include "hub/listing.h"

bool hub_download(const struct hub_cache *cache, struct hub_client *client, const char *commit,
                  const struct hub_file *file, struct error *error);
