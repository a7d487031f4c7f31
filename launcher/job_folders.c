#include "launcher/job_folders.h"

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "comm/host/job_files.h"
#include "comm/link/greeting.h"

#define LOOK_MILLISECONDS 10
#define REMOVAL_ATTEMPTS 100

enum {
    SESSION,
    SEGMENTS,
    FOLDERS
};

/* What Open MPI 4 and 5 call the setting of each folder. If the user has set one, that place is used. */
static const char *const settings[FOLDERS][2] = {
    [SESSION] = {"OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"},
    [SEGMENTS] = {"OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"},
};

struct folders {
    char paths[FOLDERS][PATH_MAX]; /* "" for none */
};

static const char *temporary_folder(void)
{
    static const char *const variables[] = {"TMPDIR", "TEMP", "TMP"};
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i]);
        if (value && *value)
            return value;
    }
    return "/tmp";
}

static bool any_is_left(const struct folders *folders)
{
    return access(folders->paths[SESSION], F_OK) == 0 || access(folders->paths[SEGMENTS], F_OK) == 0;
}

/* The coordinator's sockets and pipes must not stay open here. */
static void close_from(int first)
{
    struct rlimit limit;
    if (syscall(SYS_close_range, first, ~0U, 0) != 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0)
        for (rlim_t descriptor = (rlim_t)first; descriptor < MIN(limit.rlim_cur, 1 << 20); descriptor++)
            close((int)descriptor);
}

/* The cleanup process. It creates the folders itself, so they never exist unwatched. It then closes its
 * descriptors, which tells the caller that the folders exist. */
static void stand_by(const struct folders *folders, int job_ended)
{
    /* This process must survive the end of the job's process group, and a signal to stop everything. */
    setsid();
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    for (int i = 0; i < FOLDERS; i++)
        mkdir(folders->paths[i], S_IRWXU);
    dup2(job_ended, STDIN_FILENO);
    close_from(STDOUT_FILENO);

    /* The ranks remove the session folder last, so that one is watched. A job of one rank makes no segment,
     * and may leave the segments' folder behind. */
    const char *watched = folders->paths[access(folders->paths[SESSION], F_OK) == 0 ? SESSION : SEGMENTS];
    while (access(watched, F_OK) == 0 &&
           poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, LOOK_MILLISECONDS) <= 0)
        continue;
    /* A rank that is being killed may still add a file. */
    for (int attempt = 0; attempt < REMOVAL_ATTEMPTS && any_is_left(folders); attempt++)
        for (int i = 0; i < FOLDERS; i++)
            job_files_remove_folder(folders->paths[i]);
}

/* Starts the cleanup process as a grandchild, since mpirun would mistake a child for one of its own. Returns
 * once the folders exist. */
static void start_standing_by(const struct folders *folders, int job_ended)
{
    int made[2];
    if (pipe(made) != 0)
        return;
    pid_t child = fork();
    if (child == 0) {
        if (fork() == 0)
            stand_by(folders, job_ended);
        _exit(EXIT_SUCCESS);
    }
    close(made[1]);
    if (child > 0)
        waitpid(child, NULL, 0);
    poll(&(struct pollfd){.fd = made[0], .events = POLLIN}, 1, -1);
    close(made[0]);
}

void job_folders_prepare(int job_ended)
{
    const char *parents[FOLDERS] = {[SESSION] = temporary_folder(), [SEGMENTS] = "/dev/shm"};
    struct folders folders = {0};
    for (int i = 0; i < FOLDERS; i++)
        if (!getenv(settings[i][0]) && !getenv(settings[i][1]))
            snprintf(folders.paths[i], PATH_MAX, "%s/" JOB_FOLDER_PREFIX "%016llx", parents[i],
                     (unsigned long long)link_new_group());
    start_standing_by(&folders, job_ended);
    for (int i = 0; i < FOLDERS; i++) {
        if (access(folders.paths[i], F_OK) != 0)
            continue;
        /* Open MPI 5 also knows the old name of the segments' setting, and warns if both are given. */
        setenv(settings[i][0], folders.paths[i], 1);
        if (i == SESSION)
            setenv(settings[i][1], folders.paths[i], 1);
    }
}
