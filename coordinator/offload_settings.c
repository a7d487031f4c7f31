#include "coordinator/offload_settings.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

bool offload_settings_read(const struct coordinator_options *options, struct offload_options *offload,
                           struct error *error)
{
    *offload = options->offload;
    const char *folder = options->offload_folder;
    if (folder && *folder) {
        /* Shards on other hosts may start in another folder. */
        char here[PATH_MAX] = "";
        if (*folder != '/' && !getcwd(here, sizeof here))
            return FAIL(error, "the working folder is gone, so give --kv-offloading-dir an absolute path");
        if ((size_t)snprintf(offload->folder, sizeof offload->folder, "%s%s%s", here, *here ? "/" : "",
                             folder) >= sizeof offload->folder)
            return FAIL(error, "the path of --kv-offloading-dir is longer than %zu bytes",
                        sizeof offload->folder - 1);
    }
    if (offload->folder_bytes && !offload->folder[0])
        return FAIL(error, "--kv-offloading-dir-size needs --kv-offloading-dir");
    return options->prefix_caching || !offload_is_on(offload) ||
           FAIL(error,
                "KV offloading extends the prefix cache, so it cannot go with --no-enable-prefix-caching");
}
