#include "hub/pieces.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/log.h"
#include "base/numbers.h"

/* Each piece costs a request, and the hub limits those. Changing these spoils the drafts that exist. */
#define MOST_PIECES 16
#define SMALLEST_PIECE MIB
#define BLOCK_BYTES (256 * KIB)

struct piece {
    uint64_t start;
    uint64_t end;
    _Atomic uint64_t reached; /* the bytes from `start` to here are in the draft */
};

struct filling {
    struct hub_session *session;
    struct hub_draft *draft;
    uint64_t piece_bytes;
    size_t piece_count;
    struct piece pieces[MOST_PIECES];
    atomic_size_t next_piece;
    /* A server that knows no ranges sends the whole file. One transfer then takes it, and the others stop. */
    atomic_bool has_whole_transfer;

    pthread_mutex_t mutex; /* held for each write */
    pthread_cond_t fetcher_ended;
    size_t fetchers_running;

    EVP_MD_CTX *digest;
    uint64_t hashed;
    char block[BLOCK_BYTES];
};

struct piece_sink {
    struct hub_sink sink;
    struct filling *filling;
    bool is_whole;
};

static void cut_into_pieces(struct filling *filling)
{
    uint64_t size = filling->draft->file->size;
    filling->piece_bytes = MAX(SMALLEST_PIECE, (size + MOST_PIECES - 1) / MOST_PIECES);
    for (uint64_t start = 0; start < size; start += filling->piece_bytes) {
        struct piece *piece = &filling->pieces[filling->piece_count++];
        piece->reached = piece->start = start;
        piece->end = MIN(start + filling->piece_bytes, size);
    }
}

static void find_earlier_part(struct filling *filling, struct piece *piece, uint64_t draft_bytes)
{
    for (uint64_t end = MIN(piece->end, draft_bytes);
         end > piece->start && hub_draft_renew(filling->draft);) {
        uint64_t start = end - MIN(end - piece->start, BLOCK_BYTES);
        ssize_t count = pread(filling->draft->descriptor, filling->block, end - start, (off_t)start);
        bool is_hole = count <= 0 ||
                       (!*filling->block && !memcmp(filling->block, filling->block + 1, (size_t)count - 1));
        if (!is_hole) {
            while (!filling->block[count - 1])
                count--;
            piece->reached = start + (uint64_t)count;
            return;
        }
        end = start;
    }
}

static uint64_t bytes_present(const struct filling *filling)
{
    uint64_t bytes = 0;
    for (size_t index = 0; index < filling->piece_count; index++)
        bytes += filling->pieces[index].reached - filling->pieces[index].start;
    return bytes;
}

static bool must_stop(const struct filling *filling)
{
    return filling->session->failed || !hub_draft_renew(filling->draft);
}

static bool piece_is_unwanted(const struct hub_sink *sink)
{
    const struct piece_sink *self = (const struct piece_sink *)sink;
    return must_stop(self->filling) || (self->filling->has_whole_transfer && !self->is_whole);
}

static bool piece_rewind(struct hub_sink *sink, struct error *error)
{
    struct piece_sink *self = (struct piece_sink *)sink;
    self->is_whole = self->is_whole || !atomic_exchange(&self->filling->has_whole_transfer, true);
    return self->is_whole || FAIL(error, "another connection brings the whole file");
}

/* Writes those of the bytes that the draft lacks. They belong at `offset`. */
static bool write_new_bytes(struct filling *filling, uint64_t offset, const char *bytes, size_t count)
{
    for (uint64_t at = offset; at < offset + count;) {
        struct piece *piece = &filling->pieces[at / filling->piece_bytes];
        uint64_t end = MIN(piece->end, offset + count);
        while (piece->reached < end) {
            uint64_t from = piece->reached;
            ssize_t written =
                pwrite(filling->draft->descriptor, bytes + (from - offset), end - from, (off_t)from);
            if (written < 0)
                return false;
            piece->reached += (uint64_t)written;
            hub_session_count(filling->session, (uint64_t)written, 0);
        }
        at = end;
    }
    return true;
}

static bool piece_write(struct hub_sink *sink, const char *bytes, size_t count, struct error *error)
{
    struct filling *filling = ((struct piece_sink *)sink)->filling;
    const struct hub_file *file = filling->draft->file;
    if (sink->length + count > (sink->end ? sink->end : file->size))
        return FAIL(error, "the hub sends more of %s than it listed or was asked for; check HF_ENDPOINT",
                    file->name);
    pthread_mutex_lock(&filling->mutex);
    bool ok = !piece_is_unwanted(sink) && (write_new_bytes(filling, sink->length, bytes, count) ||
                                           hub_cache_cannot_write(filling->draft->path, error));
    pthread_mutex_unlock(&filling->mutex);
    return ok;
}

static void fetch_piece(struct filling *filling, const struct piece *piece)
{
    const struct hub_file *file = filling->draft->file;
    struct piece_sink sink = {.sink = {.length = piece->reached,
                                       .end = piece->end < file->size ? piece->end : 0,
                                       .write = piece_write,
                                       .rewind = piece_rewind,
                                       .is_unwanted = piece_is_unwanted},
                              .filling = filling};
    struct hub_client *client = hub_session_borrow(filling->session);
    struct error error;
    if (!piece_is_unwanted(&sink.sink) &&
        !hub_client_get_file(client, filling->session->commit, file->name, &sink.sink, &error) &&
        !piece_is_unwanted(&sink.sink))
        hub_session_fail(filling->session, &error);
    hub_session_give_back(filling->session, client);
}

static void *fetch_pieces(void *context)
{
    struct filling *filling = context;
    for (size_t index; (index = filling->next_piece++) < filling->piece_count;)
        if (filling->pieces[index].reached < filling->pieces[index].end)
            fetch_piece(filling, &filling->pieces[index]);
    pthread_mutex_lock(&filling->mutex);
    filling->fetchers_running--;
    pthread_cond_signal(&filling->fetcher_ended);
    pthread_mutex_unlock(&filling->mutex);
    return NULL;
}

/* Waits a moment for a fetcher to end. Returns whether any still runs. */
static bool wait_for_fetchers(struct filling *filling)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_nsec += 100000000;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_mutex_lock(&filling->mutex);
    if (filling->fetchers_running > 0)
        pthread_cond_clockwait(&filling->fetcher_ended, &filling->mutex, CLOCK_MONOTONIC, &until);
    bool running = filling->fetchers_running > 0;
    pthread_mutex_unlock(&filling->mutex);
    return running;
}

static void begin_digest(struct filling *filling)
{
    const struct hub_file *file = filling->draft->file;
    bool large = hub_is_hash(file->hash, HUB_SHA256_DIGITS);
    filling->digest = EVP_MD_CTX_new();
    CHECK(filling->digest && EVP_DigestInit_ex(filling->digest, large ? EVP_sha256() : EVP_sha1(), NULL));
    if (!large) {
        char header[32]; /* git hashes this, with its NUL, before the contents */
        int length = snprintf(header, sizeof header, "blob %" PRIu64, file->size);
        EVP_DigestUpdate(filling->digest, header, (size_t)length + 1);
    }
}

/* Hashes up to the first gap. */
static void hash_what_has_come(struct filling *filling)
{
    while (!must_stop(filling) && filling->hashed < filling->draft->file->size) {
        uint64_t ready = filling->pieces[filling->hashed / filling->piece_bytes].reached - filling->hashed;
        ssize_t count = pread(filling->draft->descriptor, filling->block, MIN(ready, BLOCK_BYTES),
                              (off_t)filling->hashed);
        if (count <= 0)
            return;
        EVP_DigestUpdate(filling->digest, filling->block, (size_t)count);
        filling->hashed += (uint64_t)count;
        activity_note();
    }
}

static bool digest_matches(struct filling *filling)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    CHECK(EVP_DigestFinal_ex(filling->digest, digest, &length));
    char text[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t index = 0; index < length; index++)
        snprintf(text + 2 * index, 3, "%02x", digest[index]);
    const struct hub_file *file = filling->draft->file;
    return filling->hashed == file->size && strcmp(text, file->hash) == 0;
}

static bool fetch_and_check(struct filling *filling)
{
    pthread_t fetchers[MOST_PIECES];
    size_t count = MIN(filling->piece_count, filling->session->connection_count);
    filling->fetchers_running = count;
    for (size_t index = 0; index < count; index++)
        CHECK(pthread_create(&fetchers[index], NULL, fetch_pieces, filling) == 0);
    begin_digest(filling);
    for (bool running = true; running;) {
        running = wait_for_fetchers(filling);
        hash_what_has_come(filling);
    }
    for (size_t index = 0; index < count; index++)
        pthread_join(fetchers[index], NULL);
    bool matches = digest_matches(filling);
    EVP_MD_CTX_free(filling->digest);
    return matches;
}

enum hub_filling hub_fill_draft(struct hub_session *session, struct hub_draft *draft)
{
    const struct hub_file *file = draft->file;
    struct stat status;
    if (fstat(draft->descriptor, &status) != 0 || (uint64_t)status.st_size > file->size)
        return HUB_EARLIER_PART_DAMAGED;

    struct filling *filling = memory_new(1, sizeof *filling);
    filling->session = session;
    filling->draft = draft;
    pthread_mutex_init(&filling->mutex, NULL);
    pthread_cond_init(&filling->fetcher_ended, NULL);
    cut_into_pieces(filling);
    for (size_t index = 0; index < filling->piece_count; index++)
        find_earlier_part(filling, &filling->pieces[index], (uint64_t)status.st_size);
    uint64_t earlier = bytes_present(filling);
    hub_session_count(session, 0, (int64_t)earlier);
    if (earlier > 0)
        log_info("resuming %s at %s of %s", file->name, size_text(earlier).text, size_text(file->size).text);
    else
        log_info("downloading %s (%s)", file->name, size_text(file->size).text);

    enum hub_filling outcome = fetch_and_check(filling) ? HUB_FILLED
                               : must_stop(filling)     ? HUB_FILLING_STOPPED
                               : earlier > 0            ? HUB_EARLIER_PART_DAMAGED
                                                        : HUB_ARRIVED_DAMAGED;
    if (outcome != HUB_FILLED)
        hub_session_count(session, 0, -(int64_t)bytes_present(filling));
    pthread_cond_destroy(&filling->fetcher_ended);
    pthread_mutex_destroy(&filling->mutex);
    free(filling);
    return outcome;
}
