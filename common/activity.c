#include "common/activity.h"

#include <stdatomic.h>

static _Atomic uint64_t count;
static _Atomic double share_done;

void activity_note(void)
{
    atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
}

uint64_t activity_count(void)
{
    return atomic_load_explicit(&count, memory_order_relaxed);
}

void activity_set_share_done(double share)
{
    share_done = share;
}

double activity_share_done(void)
{
    return share_done;
}
