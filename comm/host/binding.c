#include "comm/host/binding.h"

#include <dlfcn.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"

#define MOST_RANKS_BOUND_TO_CORES 2

/* Open MPI 4 passes the options of mpirun on to the ranks as variables. */
static bool is_asked_in_the_environment(void)
{
    static const char *const variables[] = {"OMPI_MCA_hwloc_base_binding_policy",
                                            "OMPI_MCA_rmaps_base_mapping_policy",
                                            "OMPI_MCA_hwloc_base_cpu_list",
                                            "OMPI_MCA_hwloc_base_cpu_set",
                                            "OMPI_MCA_orte_rankfile",
                                            "PRTE_MCA_hwloc_default_binding_policy",
                                            "PRTE_MCA_hwloc_default_cpu_list",
                                            "PRTE_MCA_rmaps_default_mapping_policy"};
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        if (getenv(variables[i]))
            return true;
    return false;
}

/* Open MPI 5 sets no such variables, but publishes the job's policies through PMIx on every host. It may
 * bundle its own PMIx without headers, so the library is looked up in the running process. The declarations
 * below follow PMIx's standard ABI. */
struct pmix_process {
    char job[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    char *text;
};

#define PMIX_WHOLE_JOB (UINT32_MAX - 1)
#define PMIX_TEXT 3

/* Whether the job has the policy `key`, with a value that does not begin with `usual`. */
static bool policy_differs(const char *key, const char *usual)
{
    int (*get)(const struct pmix_process *, const char *, const void *, size_t, struct pmix_value **) =
        dlsym(RTLD_DEFAULT, "PMIx_Get");
    const char *job = getenv("PMIX_NAMESPACE");
    struct pmix_process all = {.rank = PMIX_WHOLE_JOB};
    snprintf(all.job, sizeof all.job, "%s", job ? job : "");
    struct pmix_value *value = NULL;
    if (!get || !job || get(&all, key, NULL, 0, &value) != 0 || value->type != PMIX_TEXT)
        return false;
    bool differs = value->text && strncmp(value->text, usual, strlen(usual)) != 0;
    free(value->text);
    free(value);
    return differs;
}

/* `--map-by core` gives the same policies as no option, so only the command line tells the two apart. The
 * parent is mpirun or, on other hosts, a daemon that is given only mpirun's MCA parameters. */
static bool is_asked_on_the_command_line(void)
{
    static const char *const options[] = {"bind-to", "map-by", "bycore", "rmaps_default_mapping_policy",
                                          "hwloc_default_binding_policy"};
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/cmdline", (int)getppid());
    struct buffer words = {0};
    struct error ignored;
    file_read_text(path, &words, &ignored);
    bool asked = false;
    for (size_t at = 0; at < words.length; at += strlen(words.data + at) + 1) {
        const char *word = words.data + at;
        for (size_t i = 0; i < COUNT_OF(options); i++)
            asked = asked || strncmp(word + strspn(word, "-"), options[i], strlen(options[i])) == 0;
    }
    buffer_free(&words);
    return asked;
}

static bool is_asked_here(void)
{
    return is_asked_in_the_environment() ||
           (getenv("PRTE_LAUNCHED") &&
            (policy_differs("pmix.bindto", "CORE:IF-SUPPORTED") || policy_differs("pmix.mapby", "BYCORE") ||
             is_asked_on_the_command_line()));
}

void binding_undo_default(int32_t ranks)
{
    if (ranks > MOST_RANKS_BOUND_TO_CORES)
        return;
    int asked = !getenv("OMPI_COMM_WORLD_RANK") || is_asked_here();
    MPI_Allreduce(MPI_IN_PLACE, &asked, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    cpu_set_t cores;
    if (!asked && sched_getaffinity(getppid(), sizeof cores, &cores) == 0)
        sched_setaffinity(0, sizeof cores, &cores);
}
