#include "launcher/program.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernels/cuda/load.h"

/* The open descriptor keeps the file alive after it is replaced. The descriptor is -1 if there was no
 * file. */
struct held_file {
    char path[PATH_MAX];
    int descriptor;
};

static struct held_file executable;
static struct held_file plugin;

static bool hold_files(struct error *error)
{
    if (readlink("/proc/self/exe", executable.path, sizeof executable.path - 1) < 0)
        return FAIL(error, "cannot read /proc/self/exe, which names this program: %s", strerror(errno));
    executable.descriptor = open("/proc/self/exe", O_PATH | O_CLOEXEC);
    struct error ignored;
    plugin.descriptor =
        cuda_plugin_locate(plugin.path, &ignored) ? open(plugin.path, O_PATH | O_CLOEXEC) : -1;
    return true;
}

static void name_if_replaced(const struct held_file *file, char path[PATH_MAX])
{
    struct stat held;
    struct stat named;
    if (fstat(file->descriptor, &held) == 0 &&
        (stat(file->path, &named) != 0 || named.st_dev != held.st_dev || named.st_ino != held.st_ino))
        snprintf(path, PATH_MAX, "/proc/%d/fd/%d", (int)getpid(), file->descriptor);
}

bool program_locate(bool on_this_host, struct program *program, struct error *error)
{
    if (!executable.path[0] && !hold_files(error))
        return false;
    memcpy(program->path, executable.path, PATH_MAX);
    program->plugin[0] = '\0';
    if (on_this_host) {
        name_if_replaced(&executable, program->path);
        name_if_replaced(&plugin, program->plugin);
    }
    return true;
}
