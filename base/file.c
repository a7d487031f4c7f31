#include "base/file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"

char *file_join(const char *folder, const char *name)
{
    struct buffer path = {0};
    buffer_printf(&path, "%s/%s", folder, name);
    return buffer_release(&path);
}

bool file_exists(const char *folder, const char *name)
{
    char *path = file_join(folder, name);
    bool exists = access(path, F_OK) == 0;
    free(path);
    return exists;
}

bool file_is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool file_read_text(const char *path, struct buffer *out, struct error *error)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return FAIL(error, "cannot open %s: %s", path, strerror(errno));
    char block[65536];
    size_t length;
    for (bool first = true; (length = fread(block, 1, sizeof block, file)) > 0; first = false) {
        size_t mark = first && length >= 3 && memcmp(block, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
        buffer_append(out, block + mark, length - mark);
    }
    bool ok = !ferror(file) || FAIL(error, "cannot read %s: %s", path, strerror(errno));
    fclose(file);
    return ok;
}

uint64_t file_hash(const char *folder, const char *name)
{
    char *path = file_join(folder, name);
    struct buffer text = {0};
    struct error ignored;
    uint64_t hash = file_read_text(path, &text, &ignored) ? hash_bytes(0, text.data, text.length) : 0;
    buffer_free(&text);
    free(path);
    return hash;
}
