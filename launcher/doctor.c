#include "launcher/doctor.h"

#include <ctype.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "comm/host/group.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda/load.h"
#include "launcher/doctor_checks.h"
#include "launcher/doctor_report.h"
#include "launcher/mpirun.h"
#include "shard/serve/device.h"

/* The sizes of the all-reduces that are timed: one row of an 8B model, and a prompt's worth. */
#define ROW_VALUES 4096
#define PROMPT_ROWS 256
#define TIMING_SECONDS 0.05
/* Someone is watching, so NCCL gets less time to start than in a server. */
#define START_SECONDS 120

struct findings {
    char build[64];
    char host[72];
    char cpu[64];
    char mpi[64];
    char gpu[168]; /* empty on the CPU, like the next two */
    char cuda[128];
    char topology[192];
    char variables[512];
    int32_t cores;
    uint64_t memory_bytes;
};

struct visit {
    struct collectives *ranks;
    const struct cuda_plugin *plugin; /* NULL on the CPU, like `gpu` */
    struct backend *gpu;
};

/* Opens the device that a shard of this rank would take, with room for a sum and little else. */
static bool open_device(struct visit *visit, int32_t device, struct error *error)
{
    struct range *vocabulary = memory_new((size_t)visit->ranks->count, sizeof *vocabulary);
    struct backend_options options = {.collectives = visit->ranks,
                                      .checkpoint_dtype = DTYPE_FLOAT32,
                                      .threads = 1,
                                      .start_timeout = START_SECONDS,
                                      .max_slots = 1,
                                      .max_context = 1,
                                      .max_hidden_size = ROW_VALUES,
                                      .vocabulary = vocabulary};
    struct backend *backend = device_open(&(struct engine_options){.device = device, .max_rows = PROMPT_ROWS},
                                          &options, &(struct link_shard){0}, error);
    free(vocabulary);
    if (!backend)
        return false;
    if (backend->host_memory) {
        backend->ops->destroy(backend);
        return true;
    }
    visit->gpu = backend;
    visit->plugin = cuda_plugin_load(error);
    CHECK(visit->plugin);
    return true;
}

/* The variables that steer NCCL or choose GPUs. A report is meant to be published, so no others are shown,
 * nor one whose name hints at a secret. */
static bool is_shown(const char *variable)
{
    static const char *const secrets[] = {"KEY", "TOKEN", "SECRET", "PASS"};
    char name[128];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(variable, "="), variable);
    for (size_t i = 0; i < COUNT_OF(secrets); i++)
        if (strcasestr(name, secrets[i]))
            return false;
    return strncmp(name, "NCCL_", strlen("NCCL_")) == 0 || strcmp(name, "CUDA_VISIBLE_DEVICES") == 0;
}

static void list_variables(char *text, size_t size)
{
    for (char **variable = environ; *variable; variable++)
        if (is_shown(*variable))
            snprintf(text + strlen(text), size - strlen(text), " %s", *variable);
    for (char *letter = text; *letter; letter++)
        if (iscntrl((unsigned char)*letter))
            *letter = '?';
}

static void examine(const struct visit *visit, struct findings *mine)
{
    cpu_set_t allowed;
    int32_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    int32_t quota = machine_core_quota();
    const char *kernels = cpu_find_kernels(CPU_KERNELS_AUTO).name;
    mine->cores = MIN(cores, quota);
    mine->memory_bytes = machine_memory_available();
    gethostname(mine->host, sizeof mine->host - 1);
    snprintf(mine->cpu, sizeof mine->cpu, "%s", kernels ? kernels : "scalar");
    group_write_version(mine->mpi, sizeof mine->mpi);
    if (visit->gpu) {
        snprintf(mine->gpu, sizeof mine->gpu, "%s (%s)", visit->gpu->device, visit->gpu->description);
        visit->plugin->write_versions(mine->cuda, sizeof mine->cuda);
        visit->plugin->write_topology(visit->gpu, mine->topology, sizeof mine->topology);
        list_variables(mine->variables, sizeof mine->variables);
    }
}

static void print_rank(int32_t rank, const struct findings *found)
{
    printf("rank %d on %s: %d core%s (%s), %s of memory free; device %s\n", rank, found->host, found->cores,
           found->cores == 1 ? "" : "s", found->cpu, size_text(found->memory_bytes).text,
           found->gpu[0] ? found->gpu : "cpu");
    printf("    %s; %s%s%s\n", found->build, found->mpi, found->cuda[0] ? "; " : "", found->cuda);
    if (found->gpu[0])
        printf("    %s\n    variables:%s\n", found->topology,
               found->variables[0] ? found->variables : " none");
}

/* Reports the first rank whose text is not rank 0's. `texts` are `stride` bytes apart. */
static bool all_alike(const char *texts, size_t stride, int32_t count, struct error *difference)
{
    for (int32_t rank = 1; rank < count; rank++)
        if (strcmp(texts, texts + rank * stride) != 0)
            return FAIL(difference, "rank %d has %s, and rank 0 has %s", rank, texts + rank * stride, texts);
    return true;
}

static void warn_of_differences(const struct findings *all, int32_t count)
{
    struct error difference;
    if (!all_alike(all->mpi, sizeof *all, count, &difference))
        printf("Warning: %s; install the same MPI on every host\n", difference.message);
    if (!all_alike(all->cuda, sizeof *all, count, &difference))
        printf("Warning: %s; install the same on every host\n", difference.message);
    if (!all->gpu[0] && !all_alike(all->cpu, sizeof *all, count, &difference))
        printf("Warning: %s; the slower sets the pace unless --tensor-split gives it less\n",
               difference.message);
}

/* This check comes first, because two builds may lay out every other message differently. */
static bool check_builds(struct collectives *ranks, struct findings *mine, struct error *error)
{
    snprintf(mine->build, sizeof mine->build, "trireme " TRIREME_VERSION ", build %s", link_build_id);
    char *builds = memory_new((size_t)ranks->count, sizeof mine->build);
    ranks->all_gather(ranks, mine->build, builds, sizeof mine->build);
    bool alike = all_alike(builds, sizeof mine->build, ranks->count, error);
    free(builds);
    return alike ||
           FAIL(error, "%s; they cannot serve together, so install one build on every host", error->message);
}

static void report_ranks(const struct visit *visit, struct findings *mine)
{
    struct collectives *ranks = visit->ranks;
    examine(visit, mine);
    struct findings *all = memory_new((size_t)ranks->count, sizeof *all);
    ranks->all_gather(ranks, mine, all, sizeof *mine);
    for (int32_t rank = 0; ranks->rank == 0 && rank < ranks->count; rank++)
        print_rank(rank, &all[rank]);
    if (ranks->rank == 0)
        warn_of_differences(all, ranks->count);
    fflush(stdout); /* a broken network may stop the sums */
    free(all);
}

/* All ranks see the same mean time, so all stop after the same round. */
static double time_host_sum(struct collectives *ranks, size_t count)
{
    float *values = memory_new(count, sizeof *values);
    float seconds = 0;
    int calls = 1;
    ranks->all_reduce(ranks, values, count);
    while (seconds < TIMING_SECONDS) {
        calls *= 2;
        double start = clock_seconds();
        for (int call = 0; call < calls; call++)
            ranks->all_reduce(ranks, values, count);
        seconds = (float)((clock_seconds() - start) / ranks->count);
        ranks->all_reduce(ranks, &seconds, 1);
    }
    free(values);
    return (double)seconds / calls;
}

/* The bandwidth is what each rank of a ring would have to send. */
static void print_sums(const struct collectives *ranks, const char *way, double row_seconds,
                       double prompt_seconds)
{
    double bytes = 2.0 * (ranks->count - 1) / ranks->count * PROMPT_ROWS * ROW_VALUES * sizeof(float);
    if (ranks->rank == 0)
        printf("%-14s %12.1f us %12.3g GB/s\n", way, row_seconds * 1e6, bytes / prompt_seconds * 1e-9);
    fflush(stdout);
}

static void report_host_sums(struct collectives *ranks, const char *way)
{
    double row_seconds = time_host_sum(ranks, ROW_VALUES);
    print_sums(ranks, way, row_seconds, time_host_sum(ranks, (size_t)PROMPT_ROWS * ROW_VALUES));
}

static bool report_sums(const struct visit *visit, struct error *error)
{
    struct collectives *ranks = visit->ranks;
    if (ranks->count == 1) {
        puts("\nOne rank has no all-reduce to time; start more with -tp or mpirun.");
        return true;
    }
    if (ranks->rank == 0)
        printf("\n%-14s %15s %17s\n", "All-reduce", "Latency, 16 KiB", "Bandwidth, 4 MiB");
    report_host_sums(ranks, "MPI");
    if (group_use_shared_memory(ranks))
        report_host_sums(ranks, "shared memory");
    else if (ranks->on_one_host && ranks->rank == 0)
        puts("Warning: the ranks cannot share memory; see that /dev/shm has room");
    if (!visit->gpu)
        return true;

    double row_seconds;
    double prompt_seconds;
    if (!visit->plugin->time_sum(visit->gpu, ROW_VALUES, &row_seconds, error) ||
        !visit->plugin->time_sum(visit->gpu, (size_t)PROMPT_ROWS * ROW_VALUES, &prompt_seconds, error))
        return false;
    if (row_seconds > 0) /* otherwise ranks share a GPU, and the back end has said so */
        print_sums(ranks, "NCCL", row_seconds, prompt_seconds);
    return true;
}

static int be_one_rank(int32_t device)
{
    mpirun_prepare_rank();
    struct visit visit = {.ranks = group_join()};
    struct findings mine = {0};
    struct error error;
    bool ok = check_builds(visit.ranks, &mine, &error);
    if (ok) {
        ok = open_device(&visit, device, &error);
        report_ranks(&visit, &mine);
    }
    ok = ok && report_sums(&visit, &error);
    if (visit.gpu)
        visit.gpu->ops->destroy(visit.gpu);
    /* The start-up check runs even if the all-reduces could not be timed, since it may show why. */
    struct error fault;
    if (visit.gpu && !doctor_check_gpus(visit.ranks, visit.plugin, &fault)) {
        ok = false;
        error = fault;
    }
    if (visit.ranks->rank == 0) {
        printf("\nVerdict: %s\n", ok ? "no fault was found" : error.message);
        fflush(stdout);
    }
    if (!ok && visit.ranks->rank == 0)
        log_error("%s", error.message);
    group_leave(visit.ranks);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int start_ranks(const struct options *options)
{
    static const char *const devices[] = {
        [DEVICE_AUTO] = "auto", [DEVICE_CPU] = "cpu", [DEVICE_CUDA] = "cuda"};
    const struct engine_options *engine = &options->coordinator.engine;
    struct cuda_devices gpus;
    struct error ignored; /* the ranks will meet the same error, and report it */
    int32_t ranks = engine->layout.tensor_shards;
    if (!ranks && !options->hostfile && engine->device != DEVICE_CPU && cuda_plugin_probe(&gpus, &ignored))
        ranks = gpus.count;
    int status = mpirun_run(options->hostfile, ranks,
                            (const char *[]){"doctor", "--device", devices[engine->device], NULL});
    if (status != EXIT_SUCCESS && options->report_file)
        printf("The ranks ended with status %d\n", status);
    return status;
}

/* The process that the user started writes the report, since rank 0 may be on another host. */
int doctor(const struct options *options)
{
    int32_t rank = 0;
    int32_t ranks;
    bool is_rank = mpirun_find_rank(&rank, &ranks);
    bool reports = options->report_file && rank == 0;
    struct doctor_report report;
    struct error error;
    bool ok = !reports || doctor_report_start(&report, options->report_file, &error);
    int status = !ok       ? EXIT_FAILURE
                 : is_rank ? be_one_rank(options->coordinator.engine.device)
                           : start_ranks(options);
    if (ok && (!reports || doctor_report_finish(&report, &error)))
        return status;
    log_error("%s", error.message);
    return EXIT_FAILURE;
}
