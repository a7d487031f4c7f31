/* For parsers that read files. */
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/fuzz/fuzz.h"

static char folder[] = "/dev/shm/trireme-fuzz-XXXXXX";

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void)
{
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

const char *fuzz_folder(void)
{
    static bool made;
    if (!made)
        CHECK(mkdtemp(folder) && atexit(remove_folder) == 0);
    made = true;
    return folder;
}

void fuzz_write(const char *name, const void *data, size_t size)
{
    char *path = file_join(fuzz_folder(), name);
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    CHECK(file >= 0 && write(file, data, size) == (ssize_t)size && close(file) == 0);
    free(path);
}

const char *fuzz_model(void)
{
    const char *model = getenv("TRIREME_FUZZ_MODEL");
    CHECK(model);
    return model;
}
