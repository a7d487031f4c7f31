/* A count of this process's small steps forward. While it moves, slow work is not taken for a hang. */
#pragma once

#include <stdint.h>

/* All four from any thread. */
void activity_note(void);
uint64_t activity_count(void);

/* How much of a long task is done, from 0 to 1, for an operator to see. */
void activity_set_share_done(double share);
double activity_share_done(void);
