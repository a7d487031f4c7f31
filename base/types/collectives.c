#include "base/types/collectives.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/memory.h"
#include "base/numbers.h"

int32_t collectives_least(struct collectives *ranks, int32_t own)
{
    int32_t *all = memory_new((size_t)ranks->count, sizeof *all);
    ranks->all_gather(ranks, &own, all, sizeof own);
    for (int32_t rank = 0; rank < ranks->count; rank++)
        own = MIN(own, all[rank]);
    free(all);
    return own;
}

/* With one rank, a sum and a broadcast both leave the data as it is. */
static void reduce_alone(struct collectives *self, float *values, size_t count)
{
    (void)self, (void)values, (void)count;
    activity_note();
}

static void reduce_exact_alone(struct collectives *self, double *values, size_t count)
{
    (void)self, (void)values, (void)count;
}

static void broadcast_alone(struct collectives *self, void *data, size_t bytes)
{
    (void)self, (void)data, (void)bytes;
}

static void gather_alone(struct collectives *self, const void *mine, void *all, size_t bytes)
{
    (void)self;
    memcpy(all, mine, bytes);
}

struct collectives collectives_alone(void)
{
    return (struct collectives){.count = 1,
                                .stage_count = 1,
                                .seats = 1,
                                .on_one_host = true,
                                .all_reduce = reduce_alone,
                                .all_reduce_exact = reduce_exact_alone,
                                .all_gather = gather_alone,
                                .all_to_all = gather_alone,
                                .broadcast = broadcast_alone,
                                .note_progress = activity_note};
}
