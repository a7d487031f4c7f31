/* Downloads files of a commit into the cache, several at a time. A blob gets its final name only once its
 * size and hash are right. Until then it is a draft, from which a later download resumes. */
#pragma once

#include "hub/listing.h"

struct hub_wanted {
    ARRAY(const struct hub_file *) files;
};

/* Fetches nothing unless the disk has room for all. `repository` names the download in the log. */
bool hub_download(const struct hub_cache *cache, const struct hub_client *client, const char *repository,
                  const char *commit, const struct hub_wanted *wanted, struct error *error);
