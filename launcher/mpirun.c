#include "launcher/mpirun.h"

#include <errno.h>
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
#include "launcher/child.h"
#include "launcher/job_folders.h"
#include "launcher/nodes/agent.h"
#include "launcher/preloaded/libraries.h"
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

void mpirun_set_defaults(bool spans_hosts)
{
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!spans_hosts || !settings[i].on_one_host_only)
            setenv(settings[i].name, settings[i].value, 0);
    if (largest_file_allowed() < 2 * SEGMENT_BYTES) { /* these keep the job's data out of large files */
        setenv("PMIX_MCA_gds", "hash", 0);
        setenv("OMPI_MCA_rtc_hwloc_vmhole", "none", 0);
        setenv("PRTE_MCA_rtc_hwloc_vmhole", "none", 0);
    }
}

struct start {
    const struct mpirun_job *job;
    struct program program;
    pid_t coordinator;
};

static void run_mpirun(const void *context, int job_ended)
{
    const struct start *start = context;
    const struct mpirun_job *job = start->job;
    const struct program *program = &start->program;
    bool spans_hosts = hostfile_has_other_hosts(job->hosts);
    mpirun_set_defaults(spans_hosts);
    if (job->agent_link)
        agent_replace_ssh(start->coordinator, job->agent_link);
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
    if (!spans_hosts)
        add_word(&line, "--oversubscribe");
    else if (!job->agent_link)
        forward_variables(&line);
    if (spans_hosts ? !name_hosts(&line, job) : !child_preload(loopback_library, loopback_library_size))
        return;
    if (!spans_hosts)
        job_folders_prepare(job_ended);
    /* A node runs its own copy of the program, wherever that is. But its daemon first looks for the file that
     * mpirun has named, so this names one that every node has. */
    if (job->agent_link) {
        add_word(&line, "/bin/sh");
        add_flag(&line, "-c", "exec \"$0\" \"$@\"");
    }
    add_word(&line, program->path);
    for (const char *const *argument = job->arguments; *argument; argument++)
        add_word(&line, *argument);
    ARRAY_PUSH(&line.words, NULL);
    execvp(line.words.items[0], line.words.items);
}

bool mpirun_start(const struct mpirun_job *job, struct job_process *process, struct error *error)
{
    uint64_t needed = job->ranks.count > 1 ? SEGMENT_BYTES : SMALL_FILE_BYTES;
    if (largest_file_allowed() < needed)
        return FAIL(error, "Open MPI needs files of %s to start the shards; raise `ulimit -f`",
                    size_text(needed).text);
    struct start start = {.job = job, .coordinator = getpid()};
    return program_locate(job->agent_link || !hostfile_has_other_hosts(job->hosts), &start.program, error) &&
           (child_start(run_mpirun, &start, process) ||
            FAIL(error, "cannot start mpirun: %s%s", strerror(errno),
                 errno == ENOENT ? MPIRUN_IS_MISSING : ""));
}

int mpirun_run(const char *hostfile_path, int32_t ranks, const char *const *arguments)
{
    struct hostfile hosts = {0};
    struct job_process process;
    struct error error;
    bool ok = !hostfile_path || hostfile_read(&hosts, hostfile_path, &error);
    struct mpirun_job job = {
        &hosts, {0, ranks ? ranks : MAX(hostfile_slots(&hosts), 1)}, .arguments = arguments};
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

static int32_t number_in(const char *variable)
{
    const char *text = getenv(variable);
    return text ? (int32_t)strtol(text, NULL, 10) : 0;
}

/* A single task of srun is no rank: it starts its own mpirun, and so can recover. */
bool mpirun_find_rank(int32_t *rank, int32_t *ranks)
{
    bool by_mpirun = getenv("OMPI_COMM_WORLD_RANK") && getenv("OMPI_COMM_WORLD_SIZE");
    if (!by_mpirun && !(getenv("PMIX_RANK") && number_in("SLURM_STEP_NUM_TASKS") > 1))
        return false;
    *rank = number_in(by_mpirun ? "OMPI_COMM_WORLD_RANK" : "PMIX_RANK");
    *ranks = number_in(by_mpirun ? "OMPI_COMM_WORLD_SIZE" : "SLURM_STEP_NUM_TASKS");
    return true;
}

void mpirun_warn_of_separate_tasks(void)
{
    int32_t tasks = number_in("SLURM_STEP_NUM_TASKS");
    if (tasks > 1)
        log_warning("each of srun's %d tasks starts a server of its own; to make them the shards of one, use "
                    "srun --mpi=pmix",
                    tasks);
}

bool mpirun_spans_hosts(void)
{
    if (!getenv("OMPI_COMM_WORLD_SIZE"))
        return number_in("SLURM_STEP_NUM_NODES") != 1;
    return number_in("OMPI_COMM_WORLD_LOCAL_SIZE") != number_in("OMPI_COMM_WORLD_SIZE");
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
