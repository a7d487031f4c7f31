#include "hub/draft.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/numbers.h"

#define MARK ".trireme-"
#define SECONDS_BETWEEN_RENEWALS 1.0
#define SECONDS_UNTIL_ABANDONED 30

struct found_draft {
    char *path;
    uint64_t lock_id;
    time_t renewed_at;
    uint64_t bytes;
};

struct found_drafts {
    ARRAY(struct found_draft) list;
};

static struct found_drafts find_drafts(const struct hub_cache *cache, const char *hash)
{
    struct found_drafts found = {0};
    char prefix[HUB_SHA256_DIGITS + sizeof MARK];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "%s" MARK, hash);
    char *blobs = hub_cache_path(cache, "blobs");
    DIR *folder = opendir(blobs);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        if (strncmp(entry->d_name, prefix, length) != 0)
            continue;
        /* Opening a file makes NFS fetch its times anew, which `stat` alone does not. */
        int descriptor = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        struct stat status;
        if (fstatat(dirfd(folder), entry->d_name, &status, 0) == 0) {
            struct found_draft draft = {file_join(blobs, entry->d_name),
                                        strtoull(entry->d_name + length, NULL, 16), status.st_mtime,
                                        (uint64_t)status.st_blocks * 512};
            ARRAY_PUSH(&found.list, draft);
        }
        if (descriptor >= 0)
            close(descriptor);
    }
    if (folder)
        closedir(folder);
    free(blobs);
    return found;
}

static void free_drafts(struct found_drafts *found)
{
    for (size_t index = 0; index < found->list.count; index++)
        free(found->list.items[index].path);
    free(found->list.items);
}

static bool has_blob(const struct hub_cache *cache, const struct hub_file *file)
{
    return hub_cache_has(cache, "blobs", ".", file->hash);
}

uint64_t hub_draft_bytes_missing(const struct hub_cache *cache, const struct hub_file *file)
{
    struct found_drafts found = find_drafts(cache, file->hash);
    uint64_t present = has_blob(cache, file) ? file->size : 0;
    for (size_t index = 0; index < found.list.count; index++)
        present = MAX(present, found.list.items[index].bytes);
    free_drafts(&found);
    return file->size - MIN(present, file->size);
}

bool hub_draft_open(struct hub_draft *draft, const struct hub_cache *cache, const struct hub_file *file,
                    struct error *error)
{
    *draft = (struct hub_draft){.cache = cache, .file = file, .descriptor = -1};
    draft->lock = hub_cache_open_lock(cache, file->hash, error);
    return draft->lock >= 0;
}

static void end_claim(struct hub_draft *draft)
{
    if (draft->descriptor >= 0)
        close(draft->descriptor);
    free(draft->path);
    draft->descriptor = -1;
    draft->path = NULL;
}

void hub_draft_close(struct hub_draft *draft)
{
    if (draft->path) /* an old time lets another host go on at once */
        utimensat(AT_FDCWD, draft->path, (struct timespec[2]){0}, 0);
    end_claim(draft);
    close(draft->lock);
}

void hub_draft_discard(struct hub_draft *draft)
{
    unlink(draft->path);
    end_claim(draft);
}

/* The same number for exactly those processes that this lock keeps apart for certain: the ones under one
 * kernel that lock one file. 0 if that is unknown. */
static uint64_t identify_lock(int lock)
{
    uint64_t kernel = file_hash("/proc/sys/kernel/random", "boot_id");
    struct stat status;
    return kernel && fstat(lock, &status) == 0 ? kernel ^ status.st_ino ^ ((uint64_t)status.st_dev << 40) : 0;
}

/* The file system's own time, since the hosts' clocks may differ from it. */
static time_t file_system_time(int lock)
{
    struct stat status;
    return futimens(lock, NULL) == 0 && fstat(lock, &status) == 0 ? status.st_mtime : time(NULL);
}

static bool any_is_alive(const struct hub_draft *draft, const struct found_drafts *found, uint64_t lock_id)
{
    for (size_t index = 0; index < found->list.count; index++) {
        const struct found_draft *other = &found->list.items[index];
        if ((!lock_id || other->lock_id != lock_id) &&
            file_system_time(draft->lock) - other->renewed_at < SECONDS_UNTIL_ABANDONED)
            return true;
    }
    return false;
}

/* Takes over the first of the abandoned drafts, or begins a new one. */
static enum hub_claim take(struct hub_draft *draft, const struct found_drafts *abandoned, uint64_t lock_id,
                           struct error *error)
{
    draft->path = hub_cache_path(draft->cache, "blobs/%s" MARK "%" PRIx64 "-%" PRIx64 ".incomplete",
                                 draft->file->hash, lock_id, hub_cache_random());
    draft->renewed_at = clock_seconds();
    draft->lost = false;
    bool is_new = abandoned->list.count == 0;
    if (!is_new) {
        const char *old = abandoned->list.items[0].path;
        /* A draft that another user owns cannot be continued. */
        bool writable = utimensat(AT_FDCWD, old, NULL, 0) == 0;
        if (writable ? rename(old, draft->path) != 0 : unlink(old) != 0) {
            bool taken_by_another = errno == ENOENT || hub_cache_cannot_write(old, error);
            end_claim(draft);
            return taken_by_another ? HUB_CLAIM_BUSY : HUB_CLAIM_FAILED;
        }
    }
    draft->descriptor = open(draft->path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (draft->descriptor < 0) {
        hub_cache_cannot_write(draft->path, error);
        end_claim(draft);
        return HUB_CLAIM_FAILED;
    }

    /* Of two hosts that begin in the same moment, at least one sees the other here, and gives way. */
    struct found_drafts all = find_drafts(draft->cache, draft->file->hash);
    bool gives_way = is_new && (all.list.count > 1 || has_blob(draft->cache, draft->file));
    free_drafts(&all);
    if (gives_way)
        hub_draft_discard(draft);
    return gives_way ? HUB_CLAIM_BUSY : HUB_CLAIM_WRITE;
}

enum hub_claim hub_draft_claim(struct hub_draft *draft, const char *commit, struct error *error)
{
    const struct hub_cache *cache = draft->cache;
    const struct hub_file *file = draft->file;
    bool locked = flock(draft->lock, LOCK_EX | LOCK_NB) == 0;
    bool locked_out = !locked && errno == EWOULDBLOCK;
    uint64_t lock_id = locked ? identify_lock(draft->lock) : 0;

    struct found_drafts found = find_drafts(cache, file->hash);
    bool alive = any_is_alive(draft, &found, lock_id);
    bool linked = hub_cache_has(cache, "snapshots", commit, file->name);
    bool finished = linked || has_blob(cache, file);
    if (alive)
        activity_note(); /* the owner gives up by itself if no bytes come */
    for (size_t index = finished ? 0 : 1; !alive && !locked_out && index < found.list.count; index++)
        unlink(found.list.items[index].path);

    enum hub_claim claim;
    if (locked_out || (alive && !finished))
        claim = HUB_CLAIM_BUSY;
    else if (!finished)
        claim = take(draft, &found, lock_id, error);
    else if (linked || hub_cache_link(cache, commit, file->name, file->hash, error))
        claim = HUB_CLAIM_FINISHED;
    else
        claim = HUB_CLAIM_FAILED;
    free_drafts(&found);
    return claim;
}

bool hub_draft_renew(struct hub_draft *draft)
{
    double now = clock_seconds();
    if (now - draft->renewed_at >= SECONDS_BETWEEN_RENEWALS) {
        if (utimensat(AT_FDCWD, draft->path, NULL, 0) != 0 && (errno == ENOENT || errno == ESTALE))
            draft->lost = true;
        draft->renewed_at = now;
    }
    return !draft->lost;
}

bool hub_draft_publish(struct hub_draft *draft, struct error *error)
{
    char *blob = hub_cache_path(draft->cache, "blobs/%s", draft->file->hash);
    /* A blob is never replaced, because another host may be reading it. */
    bool ok = (fsync(draft->descriptor) == 0 &&
               (access(blob, F_OK) == 0 || rename(draft->path, blob) == 0 || errno == ENOENT)) ||
              hub_cache_cannot_write(draft->path, error);
    free(blob);
    if (ok)
        hub_draft_discard(draft);
    return ok;
}
