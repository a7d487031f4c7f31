#include "hub/download.h"

#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "hub/pieces.h"

enum {
    /* While one file is hashed and flushed, the others keep the connections busy. */
    FILES_AT_ONCE = 4,
    FIRST_WAIT_MICROSECONDS = 10000,
    LONGEST_WAIT_MICROSECONDS = 500000,
};

struct download {
    struct hub_session session;
    const struct hub_wanted *wanted;
    atomic_size_t next_file;
};

static bool check_space(const struct hub_cache *cache, const char *repository,
                        const struct hub_wanted *wanted, struct error *error)
{
    char *blobs = hub_cache_path(cache, "blobs/");
    struct statvfs disk;
    bool ok = hub_cache_make_parents(blobs, error);
    bool known = ok && statvfs(blobs, &disk) == 0 && disk.f_blocks > 0;
    free(blobs);
    if (!known)
        return ok;

    /* The free space was read first, so that what another host writes meanwhile does not count twice. */
    uint64_t available = (geteuid() == 0 ? disk.f_bfree : disk.f_bavail) * disk.f_frsize;
    uint64_t needed = 0;
    for (size_t index = 0; index < wanted->files.count; index++) {
        const struct hub_file *file = wanted->files.items[index];
        size_t first = 0; /* files with the same contents share a blob */
        while (strcmp(wanted->files.items[first]->hash, file->hash) != 0)
            first++;
        if (first == index)
            needed += MIN(hub_draft_bytes_missing(cache, file), UINT64_MAX - needed);
    }
    return needed <= available ||
           FAIL(error, "%s needs %s more and the cache's disk has %s free; make room, or set HF_HOME",
                repository, size_text(needed).text, size_text(available).text);
}

/* Ends the claim on the draft, unless it fails. Sets `filled` if this process completed the file. */
static bool write_draft(struct hub_session *session, struct hub_draft *draft, bool *filled,
                        struct error *error)
{
    enum hub_filling outcome = hub_fill_draft(session, draft);
    *filled = outcome == HUB_FILLED;
    if (*filled)
        return hub_draft_publish(draft, error);
    if (outcome == HUB_FILLING_STOPPED && !draft->lost)
        return FAIL(error, "the download has stopped"); /* the session has the cause */
    hub_draft_discard(draft);
    if (outcome == HUB_EARLIER_PART_DAMAGED)
        log_warning("the earlier part of %s was damaged; starting again", draft->file->name);
    return outcome != HUB_ARRIVED_DAMAGED ||
           FAIL(error, "%s arrived damaged: its size or hash is not the one that the hub lists; try again",
                draft->file->name);
}

/* Writes the file, or waits for the process that does, until it is in the snapshot or the session fails. */
static bool obtain(struct hub_session *session, struct hub_draft *draft, struct error *error)
{
    bool filled = false;
    for (uint64_t wait = FIRST_WAIT_MICROSECONDS; !session->failed;) {
        switch (hub_draft_claim(draft, session->commit, error)) {
        case HUB_CLAIM_FAILED:
            return false;
        case HUB_CLAIM_FINISHED:
            hub_session_count(session, 0, filled ? 0 : (int64_t)draft->file->size);
            return true;
        case HUB_CLAIM_WRITE:
            if (!write_draft(session, draft, &filled, error))
                return false;
            break;
        case HUB_CLAIM_BUSY:
            if (wait == FIRST_WAIT_MICROSECONDS)
                log_info("waiting for another process that is downloading %s", draft->file->name);
            /* A random time parts two hosts that gave way to each other. */
            usleep((useconds_t)(hub_cache_random() % wait));
            wait = MIN(2 * wait, LONGEST_WAIT_MICROSECONDS);
        }
    }
    return true;
}

static void *obtain_files(void *context)
{
    struct download *download = context;
    struct hub_session *session = &download->session;
    for (size_t index; !session->failed && (index = download->next_file++) < download->wanted->files.count;) {
        struct hub_draft draft;
        struct error error;
        bool opened = hub_draft_open(&draft, session->cache, download->wanted->files.items[index], &error);
        if (!opened || !obtain(session, &draft, &error))
            hub_session_fail(session, &error);
        if (opened)
            hub_draft_close(&draft);
    }
    return NULL;
}

bool hub_download(const struct hub_cache *cache, const struct hub_client *client, const char *repository,
                  const char *commit, const struct hub_wanted *wanted, struct error *error)
{
    if (wanted->files.count == 0)
        return true;
    if (!check_space(cache, repository, wanted, error))
        return false;
    uint64_t total = 0;
    for (size_t index = 0; index < wanted->files.count; index++)
        total += wanted->files.items[index]->size;

    struct download download = {.wanted = wanted};
    hub_session_begin(&download.session, cache, client, commit, repository, total);
    pthread_t threads[FILES_AT_ONCE];
    size_t count = MIN(wanted->files.count, FILES_AT_ONCE);
    for (size_t index = 0; index < count; index++)
        CHECK(pthread_create(&threads[index], NULL, obtain_files, &download) == 0);
    for (size_t index = 0; index < count; index++)
        pthread_join(threads[index], NULL);
    return hub_session_end(&download.session, error);
}
