#include "comm/host/job_files.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"

#define OPEN_FOLDERS 8

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

void job_files_remove_folder(const char *path)
{
    nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static bool is_named(const char *path, const char *pattern)
{
    const char *slash = path ? strrchr(path, '/') : NULL;
    return slash && fnmatch(pattern, slash + 1, 0) == 0;
}

/* Removes the folders above `path` that Open MPI or the launcher made, if they are now empty. */
static void remove_parents(const char *path)
{
    char *parent = memory_duplicate_string(path);
    do
        *strrchr(parent, '/') = '\0';
    while ((is_named(parent, JOB_FOLDER_PREFIX "*") || is_named(parent, "ompi.*.[0-9]*") ||
            is_named(parent, "prte*.*.[0-9]*")) &&
           rmdir(parent) == 0);
    free(parent);
}

/* Recognizes a shared memory segment by the names that Open MPI 4 and 5 give such files. */
static bool is_segment(const char *path)
{
    return is_named(path, "vader_segment.*[0-9]") || is_named(path, "sm_segment.*[0-9]");
}

/* Replaces the C library's `unlink`. MPI_Finalize removes the rank's segment again, and would print a warning
 * on finding it gone. Creating a dummy file for it to remove is no answer, since a kill would leave that file
 * behind. */
__attribute__((visibility("default"))) int unlink(const char *name)
{
    int result = unlinkat(AT_FDCWD, name, 0);
    return result != 0 && errno == ENOENT && is_segment(name) ? 0 : result;
}

/* Removes the segments that this rank has mapped. */
static void remove_segments(void)
{
    struct buffer maps = {0};
    struct error ignored;
    file_read_text("/proc/self/maps", &maps, &ignored);
    for (char *rest = maps.data; rest;) {
        const char *path = strchr(strsep(&rest, "\n"), '/');
        if (is_segment(path) && unlink(path) == 0)
            remove_parents(path);
    }
    buffer_free(&maps);
}

/* False if a script has started this rank. Such a script may start another MPI program afterwards. */
static bool is_child_of_the_launcher(void)
{
    static const char *const launchers[] = {"mpirun", "mpiexec", "orte", "prte"};
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/comm", (int)getppid());
    struct buffer name = {0};
    struct error ignored;
    file_read_text(path, &name, &ignored);
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(launchers); i++)
        found = found || strncmp(buffer_text(&name), launchers[i], strlen(launchers[i])) == 0;
    buffer_free(&name);
    return found;
}

/* NULL unless an mpirun made the session folder for this job alone. A folder of Slurm or of a persistent
 * daemon serves other jobs too. */
static const char *session_folder(void)
{
    const char *folder = getenv("PMIX_SERVER_TMPDIR");
    const char *folder_of_version_4 = getenv("OMPI_MCA_orte_jobfam_session_dir");
    const char *job = getenv("PMIX_NAMESPACE");
    if (!folder || !job || !is_child_of_the_launcher())
        return NULL;
    if (folder_of_version_4) /* the low half of its number counts the jobs that one mpirun has started */
        return strcmp(folder, folder_of_version_4) == 0 && (strtoul(job, NULL, 10) & 0xffff) == 1 &&
                       (is_named(folder, "pid.[0-9]*") || is_named(folder, "jf.[0-9]*"))
                   ? folder
                   : NULL;
    return fnmatch("prterun-*@1", job, 0) == 0 &&
                   (is_named(folder, "ompi.[0-9]*") || is_named(folder, "prte*.[0-9]*") ||
                    is_named(folder, "dvm.[0-9]*"))
               ? folder
               : NULL;
}

void job_files_remove(void)
{
    remove_segments();
    const char *folder = session_folder();
    if (folder) {
        job_files_remove_folder(folder);
        remove_parents(folder);
    }
}
