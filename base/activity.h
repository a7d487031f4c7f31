/* A count of this process's small steps forward. While it moves, slow work is not taken for a hang. */
#pragma once

#include <stdint.h>

/* All from any thread. */
void activity_note(void);
uint64_t activity_count(void);

/* What the process is doing, for an operator to see. */
struct activity_phase {
    int32_t number;   /* of phases before it */
    const char *name; /* static */
    double share_done;
};

void activity_enter(const char *name);
void activity_set_share_done(double share);
struct activity_phase activity_phase(void);
