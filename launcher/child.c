#include "launcher/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buffer.h"

bool child_preload(const unsigned char *library, size_t size)
{
    int file = memfd_create("trireme-preloaded", 0);
    if (file < 0 || write(file, library, size) != (ssize_t)size)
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

void child_forget_variables(const char *start)
{
    char **end = environ;
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, start, strlen(start)) != 0)
            *end++ = *variable;
    *end = NULL;
}

static void prepare(pid_t parent)
{
    /* In its own process group, the child does not get the terminal's Ctrl-C, so the parent controls the
     * shutdown. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    signal(SIGTERM, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    static const char *const of_srun[] = {"PMIX_RANK",          "PMIX_NAMESPACE",  "PMIX_HOSTNAME",
                                          "PMIX_VERSION",       "PMIX_SERVER_",    "PMIX_SYSTEM_TMPDIR",
                                          "PMIX_DSTORE_",       "PMIX_GDS_MODULE", "PMIX_PTL_MODULE",
                                          "PMIX_SECURITY_MODE", "PMIX_BFROP_"};
    for (size_t i = 0; i < COUNT_OF(of_srun); i++)
        child_forget_variables(of_srun[i]);
}

/* A failure's errno comes back through `report`, which a successful exec closes. */
bool child_start(child_function execute, const void *context, struct job_process *process)
{
    int ends[4] = {-1, -1, -1, -1};
    int *alive = ends;
    int *report = ends + 2;
    pid_t parent = getpid();
    pid_t child = pipe2(alive, O_CLOEXEC) == 0 && pipe2(report, O_CLOEXEC) == 0 ? fork() : -1;
    if (child == 0) {
        prepare(parent);
        fcntl(alive[1], F_SETFD, 0);
        execute(context, alive[0]);
        int reason = errno;
        _exit(write(report[1], &reason, sizeof reason) > 0 ? EXIT_FAILURE : EXIT_FAILURE + 1);
    }
    int reason = errno;
    close(alive[1]);
    close(report[1]);
    bool started = child > 0 && read(report[0], &reason, sizeof reason) == 0;
    close(report[0]);
    *process = (struct job_process){child, alive[0]};
    if (started)
        return true;
    close(alive[0]);
    if (child > 0)
        waitpid(child, NULL, 0);
    errno = reason;
    return false;
}
