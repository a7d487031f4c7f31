#include "base/activity.h"

#include <stdatomic.h>

static _Atomic uint64_t count;
static _Atomic int32_t phase_number;
static const char *_Atomic phase_name = "starting";
static _Atomic double share_done;

void activity_note(void)
{
    atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
}

uint64_t activity_count(void)
{
    return atomic_load_explicit(&count, memory_order_relaxed);
}

void activity_enter(const char *name)
{
    share_done = 0;
    phase_name = name;
    phase_number++;
    activity_note();
}

void activity_set_share_done(double share)
{
    share_done = share;
    activity_note();
}

struct activity_phase activity_phase(void)
{
    return (struct activity_phase){phase_number, phase_name, share_done};
}
