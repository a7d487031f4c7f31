/* An unfinished blob, and who may write it.
 *
 * Processes that share a cache take turns by huggingface_hub's lock file. But on many network file systems a
 * lock holds on one host only, or there are none. So a draft also belongs to one process by its name,
 *
 *     blobs/HASH.trireme-LOCK-RANDOM.incomplete
 *
 * and its owner renews its modification time each second. Another process waits while that time is recent.
 * Then it takes the draft over by renaming it, which only one process can do, and which the former owner
 * notices. LOCK identifies the lock that the owner held: whoever holds it next knows that the owner is gone.
 *
 * A draft has holes, so it must not be called HASH.incomplete, which other clients append to. */
#pragma once

#include <stdatomic.h>

#include "hub/listing.h"

struct hub_draft {
    const struct hub_cache *cache;
    const struct hub_file *file;
    int lock;
    char *path; /* NULL until a claim succeeds */
    int descriptor;
    _Atomic double renewed_at;
    atomic_bool lost;
};

enum hub_claim {
    HUB_CLAIM_FAILED,
    HUB_CLAIM_BUSY,     /* another process has the file; try again later */
    HUB_CLAIM_WRITE,    /* `descriptor` is open on a new draft, or on one that was abandoned */
    HUB_CLAIM_FINISHED, /* the file is in the commit's snapshot */
};

bool hub_draft_open(struct hub_draft *draft, const struct hub_cache *cache, const struct hub_file *file,
                    struct error *error);
/* Releases the lock, and leaves what has been written to the next process. */
void hub_draft_close(struct hub_draft *draft);

/* Never waits. */
enum hub_claim hub_draft_claim(struct hub_draft *draft, const char *commit, struct error *error);
/* Whether the draft is still this process's. Any thread may ask; ask before each write, and every second. */
bool hub_draft_renew(struct hub_draft *draft);

/* Both end a claim. `publish` makes the draft the blob; it does nothing to a draft that was taken over. */
bool hub_draft_publish(struct hub_draft *draft, struct error *error);
void hub_draft_discard(struct hub_draft *draft);

/* How many more bytes of the disk the file needs, given what its blob or its drafts hold already. */
uint64_t hub_draft_bytes_missing(const struct hub_cache *cache, const struct hub_file *file);
