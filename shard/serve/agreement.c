#include "shard/serve/agreement.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/memory.h"

struct verdict {
    char host[LINK_HOST_BYTES];
    struct error error;
    bool ok;
};

void agreement_name_host(char host[LINK_HOST_BYTES])
{
    memset(host, 0, LINK_HOST_BYTES);
    gethostname(host, LINK_HOST_BYTES - 1);
}

bool agreement_reach(struct collectives *job, bool ok, struct error *error)
{
    activity_enter("waiting for the other shards");
    struct verdict mine = {.ok = ok};
    if (!ok)
        mine.error = *error;
    agreement_name_host(mine.host);
    struct verdict *all = memory_new((size_t)job->count, sizeof *all);
    job->all_gather(job, &mine, all, sizeof mine);
    int32_t first = -1;
    int32_t failures = 0;
    for (int32_t rank = job->count - 1; rank >= 0; rank--) {
        first = all[rank].ok ? first : rank;
        failures += !all[rank].ok;
    }
    if (failures)
        *error = all[first].error;
    if (failures && failures < job->count)
        error_prefix(error, "shard %d on %s", first, all[first].host);
    free(all);
    return failures == 0;
}
