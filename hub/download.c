#include "hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/log.h"
#include "hub/progress.h"

/* The unfinished blob, and the hash of its first `sink.length` bytes. */
struct draft {
    struct hub_sink sink;
    const struct hub_file *file;
    char *path;
    int descriptor;
    EVP_MD_CTX *digest;
    struct hub_progress progress;
};

static bool cannot_write(const struct draft *draft, struct error *error)
{
    return FAIL(error, "cannot write %s: %s; set HF_HOME to put the cache elsewhere", draft->path,
                strerror(errno));
}

static void begin_digest(struct draft *draft)
{
    bool large = hub_is_hash(draft->file->hash, HUB_SHA256_DIGITS);
    CHECK(EVP_DigestInit_ex(draft->digest, large ? EVP_sha256() : EVP_sha1(), NULL));
    if (!large) {
        char header[32]; /* git hashes this, with its NUL, before the contents */
        int length = snprintf(header, sizeof header, "blob %" PRIu64, draft->file->size);
        EVP_DigestUpdate(draft->digest, header, (size_t)length + 1);
    }
}

static bool digest_matches(struct draft *draft)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    CHECK(EVP_DigestFinal_ex(draft->digest, digest, &length));
    char text[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t index = 0; index < length; index++)
        snprintf(text + 2 * index, 3, "%02x", digest[index]);
    return draft->sink.length == draft->file->size && strcmp(text, draft->file->hash) == 0;
}

static bool draft_write(struct hub_sink *sink, const char *bytes, size_t count, struct error *error)
{
    struct draft *draft = (struct draft *)sink;
    if (sink->length + count > draft->file->size)
        return FAIL(error, "the hub sends more of %s than the %" PRIu64 " bytes it listed; check HF_ENDPOINT",
                    draft->file->name, draft->file->size);
    for (size_t done = 0; done < count;) {
        ssize_t written = pwrite(draft->descriptor, bytes + done, count - done, (off_t)(sink->length + done));
        if (written < 0)
            return cannot_write(draft, error);
        done += (size_t)written;
    }
    EVP_DigestUpdate(draft->digest, bytes, count);
    hub_progress_update(&draft->progress, sink->length + count);
    return true;
}

static bool draft_rewind(struct hub_sink *sink, struct error *error)
{
    struct draft *draft = (struct draft *)sink;
    sink->length = 0;
    begin_digest(draft);
    return ftruncate(draft->descriptor, 0) == 0 || cannot_write(draft, error);
}

static void read_earlier_part(struct draft *draft)
{
    begin_digest(draft);
    char block[65536];
    for (ssize_t count; (count = read(draft->descriptor, block, sizeof block)) > 0;) {
        EVP_DigestUpdate(draft->digest, block, (size_t)count);
        draft->sink.length += (uint64_t)count;
    }
}

static bool fetch_rest(struct draft *draft, struct hub_client *client, const char *commit,
                       struct error *error)
{
    const struct hub_file *file = draft->file;
    if (draft->sink.length >= file->size)
        return true;
    uint64_t needed = file->size - draft->sink.length;
    struct statvfs disk;
    if (fstatvfs(draft->descriptor, &disk) == 0 && disk.f_blocks > 0 && disk.f_bfree * disk.f_frsize < needed)
        return FAIL(error, "%s needs %s and the cache's disk has %s free; make room, or set HF_HOME",
                    file->name, size_text(needed).text, size_text(disk.f_bfree * disk.f_frsize).text);

    draft->progress = hub_progress_begin(file->name, draft->sink.length, file->size);
    bool ok = hub_client_get_file(client, commit, file->name, &draft->sink, error);
    hub_progress_end(&draft->progress);
    return ok;
}

static bool complete(struct draft *draft, struct hub_client *client, const char *commit, struct error *error)
{
    read_earlier_part(draft);
    if (draft->sink.length > 0) {
        if (!fetch_rest(draft, client, commit, error))
            return false;
        if (digest_matches(draft))
            return true;
        log_warning("the earlier part of %s was damaged; starting again", draft->file->name);
        if (!draft_rewind(&draft->sink, error))
            return false;
    }
    if (!fetch_rest(draft, client, commit, error))
        return false;
    if (digest_matches(draft))
        return true;
    unlink(draft->path);
    return FAIL(error, "%s arrived damaged: its size or hash is not the one that the hub lists; try again",
                draft->file->name);
}

static bool write_blob(const char *blob, struct hub_client *client, const char *commit,
                       const struct hub_file *file, struct error *error)
{
    if (!hub_cache_make_parents(blob, error))
        return false;
    struct buffer path = {0};
    buffer_printf(&path, "%s.incomplete", blob);
    struct draft draft = {.sink = {.write = draft_write, .rewind = draft_rewind},
                          .file = file,
                          .path = path.data,
                          .digest = EVP_MD_CTX_new()};
    CHECK(draft.digest);
    draft.descriptor = open(draft.path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);

    bool ok =
        (draft.descriptor >= 0 || cannot_write(&draft, error)) && complete(&draft, client, commit, error) &&
        ((fsync(draft.descriptor) == 0 && rename(draft.path, blob) == 0) || cannot_write(&draft, error));
    if (draft.descriptor >= 0)
        close(draft.descriptor);
    EVP_MD_CTX_free(draft.digest);
    buffer_free(&path);
    return ok;
}

bool hub_download(const struct hub_cache *cache, struct hub_client *client, const char *commit,
                  const struct hub_file *file, struct error *error)
{
    int lock = hub_cache_lock(cache, file->hash, file->name, error);
    if (lock < 0)
        return false;
    char *blob = hub_cache_path(cache, "blobs/%s", file->hash);
    bool ok = hub_cache_has(cache, "snapshots", commit, file->name) ||
              ((access(blob, F_OK) == 0 || write_blob(blob, client, commit, file, error)) &&
               hub_cache_link(cache, commit, file->name, file->hash, error));
    free(blob);
    close(lock);
    return ok;
}
