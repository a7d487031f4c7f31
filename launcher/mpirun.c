#include "launcher/mpirun.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "kernels/cuda/load.h"
#include "launcher/job_folders.h"
#include "launcher/loopback/loopback.h"
#include "launcher/program.h"

#define ONE_HOST true
/* The file sizes that `ulimit -f` must allow: for the launcher's own small files, and for the memory that
 * ranks share. */
#define SMALL_FILE_BYTES (16 * KIB)
#define SEGMENT_BYTES (4 * MIB + 4 * KIB)

#define BACKTRACE_SIGNALS "OMPI_MCA_opal_signal"

/* Defaults for Open MPI: a value already in the environment wins. Open MPI 5 ignores variables that it does
 * not know. */
static const struct {
    const char *name;
    const char *value;
    bool on_one_host_only;
} settings[] = {
    {"OMPI_ALLOW_RUN_AS_ROOT", "1", false},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", false},
    /* Looking for ssh and GPUs would take much of the start-up time. */
    {"OMPI_MCA_plm", "isolated", ONE_HOST},
    /* Open MPI 5 would start a daemon on every host of a scheduler's allocation. */
    {"PRTE_MCA_ras", "^slurm,pbs,lsf,gridengine", ONE_HOST},
    {"HWLOC_PLUGINS_PATH", "/nonexistent", ONE_HOST},
    {"HWLOC_COMPONENTS", "-linuxio", ONE_HOST},
    /* Containers often forbid reading another process's memory. */
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none", false},
    /* Otherwise it takes two seconds to end the ranks. */
    {"OMPI_MCA_odls_base_sigkill_timeout", "0", false},
    /* So that a daemon on a host that is cut off ends within a minute. */
    {"OMPI_MCA_oob_tcp_keepalive_time", "15", false},
    /* mpirun can crash as it ends a job, and its handler that prints a backtrace can then hang for good. */
    {BACKTRACE_SIGNALS, "", false},
};

/* Variables that start like this go to the other hosts too. */
static const char *const forwarded[] = {
    "HF_", "HUGGING", "NCCL_", "TRIREME_", "SSL_CERT_FILE=", "CURL_CA_BUNDLE=", "LD_LIBRARY_PATH="};

struct command_line {
    ARRAY(char *) words;
};

static void add_word(struct command_line *line, const char *word)
{
    ARRAY_PUSH(&line->words, memory_duplicate_string(word));
}

static void add_flag(struct command_line *line, const char *flag, const char *value)
{
    add_word(line, flag);
    add_word(line, value);
}

/* Only the names go on the command line: mpirun takes the values from its own environment. */
static void forward_variables(struct command_line *line)
{
    for (char **variable = environ; *variable; variable++) {
        for (size_t i = 0; i < COUNT_OF(forwarded); i++) {
            if (strncmp(*variable, forwarded[i], strlen(forwarded[i])) != 0)
                continue;
            add_flag(line, "-x", *variable);
            char *name = line->words.items[line->words.count - 1];
            name[strcspn(name, "=")] = '\0';
        }
    }
}

/* A hostfile with a line for each rank keeps the ranks in our order. It lives in memory, so none is left. */
static bool name_hosts(struct command_line *line, const struct mpirun_job *job)
{
    struct buffer text = {0};
    hostfile_list(job->hosts, job->ranks, "\n", &text);
    buffer_append_byte(&text, '\n');
    int file = memfd_create("hosts", 0);
    if (file < 0 || write(file, text.data, text.length) != (ssize_t)text.length)
        return false;
    buffer_truncate(&text, 0);
    buffer_printf(&text, "/proc/self/fd/%d", file);
    add_flag(line, "--hostfile", text.data);
    add_flag(line, "--map-by", "seq");
    return true;
}

static uint64_t largest_file_allowed(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

/* Returns only on failure, with errno set. */
static void run_mpirun(const struct mpirun_job *job, const struct program *program, int job_ended)
{
    bool spans_hosts = hostfile_has_other_hosts(job->hosts);
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!spans_hosts || !settings[i].on_one_host_only)
            setenv(settings[i].name, settings[i].value, 0);
    if (largest_file_allowed() < 2 * SEGMENT_BYTES) { /* these keep the job's data out of large files */
        setenv("PMIX_MCA_gds", "hash", 0);
        setenv("OMPI_MCA_rtc_hwloc_vmhole", "none", 0);
        setenv("PRTE_MCA_rtc_hwloc_vmhole", "none", 0);
    }
    for (const char *const *variable = job->variables; variable && *variable; variable += 2)
        setenv(variable[0], variable[1], 1);
    if (program->plugin[0])
        setenv(CUDA_PLUGIN_VARIABLE, program->plugin, 1);

    char count[16];
    snprintf(count, sizeof count, "%d", job->ranks.count);
    struct command_line line = {0};
    add_word(&line, "mpirun");
    add_flag(&line, "-np", count);
    add_flag(&line, "--bind-to", "none");
    if (spans_hosts)
        forward_variables(&line);
    else
        add_word(&line, "--oversubscribe");
    if (spans_hosts ? !name_hosts(&line, job) : !loopback_confine_mpirun())
        return;
    if (!spans_hosts)
        job_folders_prepare(job_ended);
    add_word(&line, program->path);
    for (const char *const *argument = job->arguments; *argument; argument++)
        add_word(&line, *argument);
    ARRAY_PUSH(&line.words, NULL);
    execvp(line.words.items[0], line.words.items);
}

/* Runs in the child. A failure's errno goes back through `report`, which a successful exec closes. */
static void become_mpirun(const struct mpirun_job *job, const struct program *program, pid_t parent,
                          const int alive[2], int report)
{
    /* In its own process group, mpirun does not get the terminal's Ctrl-C, so the coordinator controls the
     * shutdown. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    signal(SIGTERM, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    fcntl(alive[1], F_SETFD, 0);
    run_mpirun(job, program, alive[0]);
    int reason = errno;
    _exit(write(report, &reason, sizeof reason) > 0 ? EXIT_FAILURE : EXIT_FAILURE + 1);
}

bool mpirun_start(const struct mpirun_job *job, struct job_process *process, struct error *error)
{
    uint64_t needed = job->ranks.count > 1 ? SEGMENT_BYTES : SMALL_FILE_BYTES;
    if (largest_file_allowed() < needed)
        return FAIL(error, "Open MPI needs files of %s to start the shards; raise `ulimit -f`",
                    size_text(needed).text);
    struct program program;
    if (!program_locate(!hostfile_has_other_hosts(job->hosts), &program, error))
        return false;
    int ends[4] = {-1, -1, -1, -1};
    int *alive = ends;
    int *report = ends + 2;
    pid_t parent = getpid();
    pid_t child = pipe2(alive, O_CLOEXEC) == 0 && pipe2(report, O_CLOEXEC) == 0 ? fork() : -1;
    if (child == 0)
        become_mpirun(job, &program, parent, alive, report[1]);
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
    return FAIL(error, "cannot start mpirun: %s%s", strerror(reason),
                reason == ENOENT ? "; install Open MPI (on Debian, openmpi-bin) and put it on PATH" : "");
}

int mpirun_run(const char *hostfile_path, int32_t ranks, const char *const *arguments)
{
    struct hostfile hosts = {0};
    struct job_process process;
    struct error error;
    bool ok = !hostfile_path || hostfile_read(&hosts, hostfile_path, &error);
    struct mpirun_job job = {&hosts, {0, ranks ? ranks : MAX(hostfile_slots(&hosts), 1)}, arguments, NULL};
    ok = ok && hostfile_place(&hosts, job.ranks.count, &error) && mpirun_start(&job, &process, &error);
    free(hosts.hosts.items);
    if (!ok) {
        log_error("%s", error.message);
        return EXIT_FAILURE;
    }
    int status;
    ok = waitpid(process.pid, &status, 0) == process.pid && WIFEXITED(status);
    close(process.exit_descriptor);
    return ok ? WEXITSTATUS(status) : EXIT_FAILURE;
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

bool mpirun_spans_hosts(void)
{
    const char *here = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
    const char *all = getenv("OMPI_COMM_WORLD_SIZE");
    return !here || !all || strcmp(here, all) != 0;
}

void mpirun_widen_affinity(pid_t parent)
{
    cpu_set_t cores;
    if (sched_getaffinity(parent, sizeof cores, &cores) == 0)
        sched_setaffinity(0, sizeof cores, &cores);
}

/* Open MPI's network transports listen on every interface, even if no other host is in the job. Looking for
 * their hardware would also take most of the start-up time. A transport that the user names is kept. */
static void keep_off_the_network(void)
{
    setenv("OMPI_MCA_pml", "ob1", 0);
    const char *transports = getenv("OMPI_MCA_btl");
    /* A list after ^ only rules some out, as sites often do for all their users. */
    bool allows_shared_memory =
        !transports || (*transports == '^' && !strstr(transports, "vader") && !strstr(transports, "sm"));
    if (allows_shared_memory)
        setenv("OMPI_MCA_btl", "self,vader", 1);
}

void mpirun_prepare_rank(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Only mpirun does without a backtrace. The coordinator notices a shard that hangs in printing one. */
    const char *signals = getenv(BACKTRACE_SIGNALS);
    if (signals && !*signals)
        unsetenv(BACKTRACE_SIGNALS);
    if (!mpirun_spans_hosts())
        keep_off_the_network();
}
