#include "shard/offload/disk_store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/log.h"
#include "checkpoint/fingerprint.h"
#include "comm/link/greeting.h"

/* Only files in this subfolder are ever removed. */
#define SUBFOLDER "trireme-kv"
#define FORMAT_VERSION 1
#define DISK_BLOCK_BYTES ((uint64_t)4096)
#define NAME_LENGTH ((size_t)2 * SHA256_DIGEST_LENGTH)

enum {
    DEFAULT_SIZE_DIVISOR = 10, /* of the file system */
    SWEPT_DIVISOR = 8,         /* a sweep looks at every file, so it frees this share of the size at once */
};

/* The item's bytes follow. */
struct file_header {
    char magic[8];
    uint64_t version;
    struct offload_key name;
    uint64_t bytes;
    uint64_t checksum;
};

struct file_name {
    struct offload_key hash;
    char text[NAME_LENGTH + 24]; /* with room for a temporary file's suffix */
};

static struct file_name name_of(const struct disk_store *store, const struct offload_key *key, int32_t part)
{
    struct {
        struct offload_key identity, key;
        int32_t part;
    } whole = {store->identity, *key, part};
    struct file_name name;
    SHA256((const uint8_t *)&whole, sizeof whole, name.hash.bytes);
    for (size_t i = 0; i < sizeof name.hash.bytes; i++)
        snprintf(name.text + 2 * i, 3, "%02x", name.hash.bytes[i]);
    return name;
}

static size_t bytes_in_chunk(const struct disk_store *store, const struct stored *item, size_t chunk)
{
    return MIN(item->bytes - chunk * store->chunk_bytes, store->chunk_bytes);
}

static struct file_header header_of(const struct disk_store *store, const struct file_name *name,
                                    const struct stored *item)
{
    struct file_header header = {"trireme", FORMAT_VERSION, name->hash, item->bytes, 0};
    for (size_t i = 0; i < item->chunk_count; i++)
        header.checksum += fingerprint_block(
            0, (struct byte_block){item->chunks[i], 0, {(int32_t)i, 1}, 0, bytes_in_chunk(store, item, i)});
    return header;
}

/* KV shows what the prompts were, and planted KV would change answers. So the folder must be this user's. */
bool disk_store_open(struct disk_store *store, const struct offload_options *options, struct error *error)
{
    char path[sizeof options->folder + sizeof SUBFOLDER + 1];
    snprintf(path, sizeof path, "%s/" SUBFOLDER, options->folder);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, S_IRWXU);
    }
    struct stat status;
    struct statvfs system;
    store->usage = store->folder = -1;
    if ((mkdir(path, S_IRWXU) != 0 && errno != EEXIST) ||
        (store->folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)) < 0 ||
        fstat(store->folder, &status) != 0 || fstatvfs(store->folder, &system) != 0)
        return FAIL(error, "cannot use %s for --kv-offloading-dir: %s", path, strerror(errno));
    if (status.st_uid != geteuid() ||
        (status.st_mode & (S_IRWXG | S_IRWXO) && fchmod(store->folder, S_IRWXU) != 0))
        return FAIL(error, "%s is not this user's alone; give another --kv-offloading-dir", path);
    store->most_bytes = options->folder_bytes ? (uint64_t)options->folder_bytes
                                              : system.f_blocks * system.f_frsize / DEFAULT_SIZE_DIVISOR;
    store->usage =
        openat(store->folder, "usage", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    return store->usage >= 0 || errno == ENOSPC ||
           FAIL(error, "cannot write in %s for --kv-offloading-dir: %s", path, strerror(errno));
}

void disk_store_close(struct disk_store *store)
{
    if (store->usage >= 0)
        close(store->usage);
    if (store->folder >= 0)
        close(store->folder);
}

bool disk_store_has(const struct disk_store *store, const struct offload_key *key, int32_t part)
{
    return store->folder >= 0 && faccessat(store->folder, name_of(store, key, part).text, F_OK, 0) == 0;
}

bool disk_store_read(const struct disk_store *store, const struct stored *item)
{
    struct file_name name = name_of(store, &item->key, item->part);
    int file = openat(store->folder, name.text, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    if (file < 0)
        return false;
    struct file_header header;
    bool ok = read(file, &header, sizeof header) == sizeof header;
    for (size_t i = 0; ok && i < item->chunk_count; i++) {
        size_t bytes = bytes_in_chunk(store, item, i);
        ok = read(file, item->chunks[i], bytes) == (ssize_t)bytes;
    }
    close(file);
    struct file_header expected = ok ? header_of(store, &name, item) : (struct file_header){0};
    if (ok && memcmp(&header, &expected, sizeof header) == 0)
        return true;
    log_warning("%s in --kv-offloading-dir is damaged or of another version, and is computed again",
                name.text);
    unlinkat(store->folder, name.text, 0);
    return false;
}

struct swept_file {
    char name[sizeof((struct file_name){0}).text];
    struct timespec stamp;
    uint64_t bytes;
};

static int by_stamp(const void *one, const void *other)
{
    struct timespec first = ((const struct swept_file *)one)->stamp;
    struct timespec second = ((const struct swept_file *)other)->stamp;
    return first.tv_sec != second.tv_sec
               ? (first.tv_sec > second.tv_sec) - (first.tv_sec < second.tv_sec)
               : (first.tv_nsec > second.tv_nsec) - (first.tv_nsec < second.tv_nsec);
}

/* Counts the files, and if they take over `most` bytes, removes the oldest down to `aim`. Returns what is
 * left. A temporary file that a killed shard has left grows old like any other. */
static uint64_t sweep(const struct disk_store *store, uint64_t most, uint64_t aim)
{
    ARRAY(struct swept_file) files = {0};
    uint64_t used = 0;
    DIR *listing = fdopendir(openat(store->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!listing)
        return UINT64_MAX;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct swept_file file;
        struct stat status;
        size_t length = strlen(entry->d_name);
        if (strspn(entry->d_name, "0123456789abcdef") != NAME_LENGTH || length >= sizeof file.name ||
            fstatat(store->folder, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        memcpy(file.name, entry->d_name, length + 1);
        file.stamp = status.st_mtim;
        used += file.bytes = ROUND_UP((uint64_t)status.st_size, DISK_BLOCK_BYTES);
        ARRAY_PUSH(&files, file);
    }
    closedir(listing);
    if (used > most && files.count > 0) {
        qsort(files.items, files.count, sizeof *files.items, by_stamp);
        for (size_t i = 0; i < files.count && used > aim; i++)
            used -= unlinkat(store->folder, files.items[i].name, 0) == 0 ? files.items[i].bytes : 0;
    }
    free(files.items);
    return used;
}

/* Makes a file of its final size, so that another shard's sweep counts it. Returns -1, with errno set, if
 * there is no room. The count in `usage` may be too high, which only brings the next sweep sooner. */
static int create_within_size(const struct disk_store *store, const char *name, uint64_t bytes)
{
    uint64_t taken = ROUND_UP(bytes, DISK_BLOCK_BYTES);
    errno = store->usage < 0 ? ENOSPC : EFBIG;
    if (store->usage < 0 || taken > store->most_bytes || flock(store->usage, LOCK_EX) != 0)
        return -1;
    uint64_t most = store->most_bytes - taken;
    uint64_t counts[2]; /* the second is the first's complement, which shows damage */
    if (pread(store->usage, counts, sizeof counts, 0) != sizeof counts || counts[1] != ~counts[0] ||
        counts[0] > most)
        counts[0] = sweep(store, most, most - most / SWEPT_DIVISOR);
    bool has_room = counts[0] <= most;
    counts[0] += has_room ? taken : 0;
    counts[1] = ~counts[0];
    errno = ENOSPC;
    int file = pwrite(store->usage, counts, sizeof counts, 0) == sizeof counts && has_room
                   ? openat(store->folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR)
                   : -1;
    if (file >= 0 && ftruncate(file, (off_t)bytes) != 0) {
        close(file);
        file = -1;
    }
    int reason = errno;
    flock(store->usage, LOCK_UN);
    errno = reason;
    return file;
}

/* A short write sets no errno. */
static bool write_whole(int file, const void *bytes, size_t length)
{
    errno = ENOSPC;
    return write(file, bytes, length) == (ssize_t)length;
}

/* Nothing is synced: what a power cut leaves of a file fails its checksum. */
bool disk_store_keep(struct disk_store *store, const struct stored *item, double stamp)
{
    struct file_name name = name_of(store, &item->key, item->part);
    struct timespec time = {(time_t)stamp, (long)((stamp - floor(stamp)) * 1e9)};
    const struct timespec times[2] = {time, time};
    if (utimensat(store->folder, name.text, times, AT_SYMLINK_NOFOLLOW) == 0)
        return true;
    struct file_name temporary = name;
    snprintf(temporary.text + NAME_LENGTH, sizeof temporary.text - NAME_LENGTH, ".%016" PRIx64,
             link_new_group());
    struct file_header header = header_of(store, &name, item);
    int file = create_within_size(store, temporary.text, sizeof header + item->bytes);
    bool ok = file >= 0 && write_whole(file, &header, sizeof header);
    for (size_t i = 0; ok && i < item->chunk_count; i++)
        ok = write_whole(file, item->chunks[i], bytes_in_chunk(store, item, i));
    /* Another shard's sweep may have taken the file, which is no fault. */
    ok = ok && futimens(file, times) == 0 &&
         (renameat(store->folder, temporary.text, store->folder, name.text) == 0 || errno == ENOENT);
    if (!ok && !store->has_warned)
        log_warning("cannot write KV to --kv-offloading-dir, so later requests compute it again: %s",
                    errno == EFBIG ? "one item is larger than --kv-offloading-dir-size or `ulimit -f`"
                                   : strerror(errno));
    store->has_warned = !ok;
    if (file >= 0)
        close(file);
    if (!ok)
        unlinkat(store->folder, temporary.text, 0);
    return ok;
}
