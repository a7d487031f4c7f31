#include "hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "hub/environment.h"

struct hub_cache hub_cache_open(const char *repository)
{
    struct buffer name = {0};
    buffer_append_string(&name, "models--");
    for (const char *at = repository; *at; at++) {
        if (*at == '/')
            buffer_append_string(&name, "--");
        else
            buffer_append_byte(&name, *at);
    }
    char *root = hub_environment_cache();
    char *locks = file_join(root, ".locks");
    struct hub_cache cache = {file_join(root, name.data), file_join(locks, name.data)};
    free(locks);
    free(root);
    buffer_free(&name);
    return cache;
}

void hub_cache_close(struct hub_cache *cache)
{
    free(cache->folder);
    free(cache->locks);
}

bool hub_is_hash(const char *text, size_t digits)
{
    return text && strspn(text, "0123456789abcdef") == digits && text[digits] == '\0';
}

bool hub_is_inner_path(const char *name)
{
    for (;;) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length) /* "", "." or ".." */
            return false;
        if (name[length] == '\0')
            return true;
        name += length + 1;
    }
}

char *hub_cache_path(const struct hub_cache *cache, const char *format, ...)
{
    char inner[PATH_MAX]; /* a longer path is truncated, and then still too long for the system */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(inner, sizeof inner, format, arguments);
    va_end(arguments);
    return file_join(cache->folder, inner);
}

bool hub_cache_has(const struct hub_cache *cache, const char *part, const char *commit, const char *name)
{
    char *folder = hub_cache_path(cache, "%s/%s", part, commit);
    bool found = file_exists(folder, name);
    free(folder);
    return found;
}

char *hub_cache_read_ref(const struct hub_cache *cache, const char *revision)
{
    struct error not_cached;
    struct buffer commit = {0};
    char *path = hub_cache_path(cache, "refs/%s", revision);
    file_read_text(path, &commit, &not_cached);
    free(path);
    buffer_truncate(&commit, strcspn(buffer_text(&commit), "\r\n"));
    if (hub_is_hash(commit.data, HUB_SHA1_DIGITS))
        return buffer_release(&commit);
    buffer_free(&commit);
    return NULL;
}

bool hub_cache_cannot_write(const char *path, struct error *error)
{
    return FAIL(error, "cannot write %s: %s; set HF_HOME to put the cache elsewhere", path, strerror(errno));
}

uint64_t hub_cache_random(void)
{
    uint64_t bits;
    CHECK(getrandom(&bits, sizeof bits, 0) == sizeof bits);
    return bits;
}

bool hub_cache_make_parents(const char *path, struct error *error)
{
    char *folder = memory_duplicate_string(path);
    bool ok = true;
    for (char *slash = strchr(folder + 1, '/'); ok && slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        ok = file_is_folder(folder) || mkdir(folder, 0777) == 0 || errno == EEXIST ||
             hub_cache_cannot_write(folder, error);
        *slash = '/';
    }
    free(folder);
    return ok;
}

bool hub_cache_write(const char *path, const char *text, struct error *error)
{
    if (!hub_cache_make_parents(path, error))
        return false;
    struct buffer draft = {0};
    buffer_printf(&draft, "%s.%" PRIx64 ".tmp", path, hub_cache_random());
    FILE *file = fopen(draft.data, "wbe");
    bool ok = file && fputs(text, file) >= 0;
    ok = file && fclose(file) == 0 && ok && rename(draft.data, path) == 0;
    if (!ok) {
        hub_cache_cannot_write(path, error);
        unlink(draft.data);
    }
    buffer_free(&draft);
    return ok;
}

bool hub_cache_link(const struct hub_cache *cache, const char *commit, const char *name, const char *hash,
                    struct error *error)
{
    struct buffer target = {0};
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        buffer_append_string(&target, "../");
    buffer_printf(&target, "../../blobs/%s", hash);
    char *path = hub_cache_path(cache, "snapshots/%s/%s", commit, name);
    char *blob = hub_cache_path(cache, "blobs/%s", hash);

    /* Where the file system has no links, the blob itself moves into the snapshot. */
    bool ok = hub_cache_make_parents(path, error) &&
              (symlink(target.data, path) == 0 || access(path, F_OK) == 0 || rename(blob, path) == 0 ||
               hub_cache_cannot_write(path, error));
    free(blob);
    free(path);
    buffer_free(&target);
    return ok;
}

int hub_cache_open_lock(const struct hub_cache *cache, const char *hash, struct error *error)
{
    struct buffer path = {0};
    buffer_printf(&path, "%s/%s.lock", cache->locks, hash);
    int lock = -1;
    if (hub_cache_make_parents(path.data, error)) {
        lock = open(path.data, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (lock < 0)
            hub_cache_cannot_write(path.data, error);
    }
    buffer_free(&path);
    return lock;
}
