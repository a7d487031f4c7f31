/* Fills a draft over several connections, and checks its hash meanwhile.
 *
 * A file is cut into pieces by its size alone, and each piece is written from its start. So the draft itself
 * tells how far an earlier process came: in each piece, up to the last byte that is not zero. No byte is
 * written twice, and the hash is of what is read back from the draft. */
#pragma once

#include "hub/draft.h"
#include "hub/session.h"

enum hub_filling {
    HUB_FILLED,
    HUB_FILLING_STOPPED, /* the session has failed, or another process has taken the draft over */
    HUB_EARLIER_PART_DAMAGED,
    HUB_ARRIVED_DAMAGED,
};

/* Only the bytes of a filled draft stay counted in the session's progress. */
enum hub_filling hub_fill_draft(struct hub_session *session, struct hub_draft *draft);
