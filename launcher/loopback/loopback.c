#include "launcher/loopback/loopback.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/buffer.h"

/* The library built from preloaded.c. It is embedded in the program, so a copy or an upgrade cannot separate
 * the two. */
extern const unsigned char loopback_library[];
extern const size_t loopback_library_size;

bool loopback_confine_mpirun(void)
{
    int file = memfd_create("trireme-loopback", 0);
    if (file < 0 || write(file, loopback_library, loopback_library_size) != (ssize_t)loopback_library_size)
        return false;
    /* The /proc path has the process id, and not `self`, so that it also works in the children of a
     * script. */
    char self[32] = "";
    if (readlink("/proc/self", self, sizeof self - 1) < 0)
        return false;
    const char *others = getenv("LD_PRELOAD");
    struct buffer libraries = {0};
    buffer_printf(&libraries, "%s%s/proc/%s/fd/%d", others ? others : "", others ? ":" : "", self, file);
    bool ok = setenv("LD_PRELOAD", libraries.data, 1) == 0;
    buffer_free(&libraries);
    return ok;
}
