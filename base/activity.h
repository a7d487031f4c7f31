/* A counter of this process's progress. While the counter rises, slow work is not mistaken for a hang. */
#pragma once

#include <stdint.h>

/* Any thread may call the functions of this header. */
void activity_note(void);
uint64_t activity_count(void);

/* What the process is doing, for an operator to see. */
struct activity_phase {
    int32_t number;   /* how many phases came before this one */
    const char *name; /* static */
    double share_done;
};

void activity_enter(const char *name);
void activity_set_share_done(double share);
struct activity_phase activity_phase(void);
