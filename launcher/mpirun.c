#include "launcher/mpirun.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/memory.h"

/* Each is a default: a value already in the environment wins. Open MPI 5 ignores those that it does not know.
 */
static const char *const one_host_settings[][2] = {
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
    /* Looking for network hardware, ssh and GPUs would take most of the start-up time. */
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_plm", "isolated"},
    {"HWLOC_PLUGINS_PATH", "/nonexistent"},
    {"HWLOC_COMPONENTS", "-linuxio"},
    /* Containers often forbid reading another process's memory. */
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
    /* Otherwise it takes two seconds to end the ranks. */
    {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
};

/* Runs in the child. A failure's errno goes back through `report`, which a successful exec closes. */
static void become_mpirun(char *const *arguments, pid_t parent, int keep_open, int report)
{
    /* In a group of its own it misses the terminal's Ctrl-C, and the coordinator decides how things end. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    fcntl(keep_open, F_SETFD, 0);
    for (size_t i = 0; i < COUNT_OF(one_host_settings); i++)
        setenv(one_host_settings[i][0], one_host_settings[i][1], 0);
    execvp(arguments[0], arguments);
    int reason = errno;
    _exit(write(report, &reason, sizeof reason) > 0 ? EXIT_FAILURE : EXIT_FAILURE + 1);
}

bool mpirun_start(struct mpirun *mpirun, int32_t shards, const char *link_address, struct error *error)
{
    char program[PATH_MAX] = "";
    char count[16];
    int alive[2];
    int report[2];
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0 || pipe2(alive, O_CLOEXEC) != 0 ||
        pipe2(report, O_CLOEXEC) != 0)
        return FAIL(error, "cannot prepare to start mpirun: %s", strerror(errno));
    snprintf(count, sizeof count, "%d", shards);
    char *const arguments[] = {
        "mpirun", "-np",   count,           "--bind-to",          "none", "--oversubscribe",
        program,  "shard", "--coordinator", (char *)link_address, NULL};

    pid_t parent = getpid();
    *mpirun = (struct mpirun){fork(), alive[0]};
    if (mpirun->pid == 0)
        become_mpirun(arguments, parent, alive[1], report[1]);
    int reason = errno;
    close(alive[1]);
    close(report[1]);
    bool started = mpirun->pid > 0 && read(report[0], &reason, sizeof reason) == 0;
    close(report[0]);
    if (started)
        return true;
    close(alive[0]);
    if (mpirun->pid > 0)
        waitpid(mpirun->pid, NULL, 0);
    return FAIL(error,
                "cannot start mpirun: %s; install Open MPI (on Debian, openmpi-bin) and put it on PATH",
                strerror(reason));
}

static bool has_ended_within(pid_t pid, double seconds)
{
    for (double deadline = clock_seconds() + seconds; waitpid(pid, NULL, WNOHANG) == 0; usleep(2000))
        if (clock_seconds() > deadline)
            return false;
    return true;
}

void mpirun_finish(const struct mpirun *mpirun)
{
    /* Shards that are loading, or in a long step, do not look at the link. */
    if (has_ended_within(mpirun->pid, 1))
        return;
    kill(mpirun->pid, SIGTERM);
    if (has_ended_within(mpirun->pid, 3))
        return;
    kill(mpirun->pid, SIGKILL);
    waitpid(mpirun->pid, NULL, 0);
}

bool mpirun_find_rank(int32_t *rank, int32_t *ranks)
{
    const char *own = getenv("OMPI_COMM_WORLD_RANK");
    const char *all = getenv("OMPI_COMM_WORLD_SIZE");
    if (!own || !all)
        return false;
    *rank = (int32_t)strtol(own, NULL, 10);
    *ranks = (int32_t)strtol(all, NULL, 10);
    return true;
}

void mpirun_widen_affinity(pid_t parent)
{
    cpu_set_t cores;
    if (sched_getaffinity(parent, sizeof cores, &cores) == 0)
        sched_setaffinity(0, sizeof cores, &cores);
}

void mpirun_prepare_rank(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Unasked, Open MPI binds each of one or two ranks to a single core, which all its threads would have to
     * share. */
    static const char *const asked[] = {"OMPI_MCA_hwloc_base_binding_policy",
                                        "OMPI_MCA_rmaps_base_mapping_policy",
                                        "OMPI_MCA_hwloc_base_cpu_list",
                                        "OMPI_MCA_hwloc_base_cpu_set",
                                        "OMPI_MCA_orte_rankfile",
                                        "PRTE_MCA_hwloc_default_binding_policy"};
    int32_t rank;
    int32_t ranks;
    bool unasked = mpirun_find_rank(&rank, &ranks) && ranks <= 2;
    for (size_t i = 0; i < COUNT_OF(asked); i++)
        unasked = unasked && !getenv(asked[i]);
    if (unasked)
        mpirun_widen_affinity(getppid());
}
