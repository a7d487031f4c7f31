#include "launcher/nodes/daemon.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/cuda/load.h"
#include "launcher/child.h"
#include "launcher/job_folders.h"
#include "launcher/mpirun.h"
#include "launcher/nodes/agent.h"
#include "launcher/preloaded/libraries.h"
#include "launcher/program.h"

enum {
    MOST_FIXED_SETTINGS = 3
};

/* Open MPI 4 and 5. Only the first setting tells them apart. */
static const struct daemon_kind {
    const char *program;
    const char *flag; /* before each setting's name and value */
    const char *settings[LINK_DAEMON_SETTINGS];
    const char *fixed[MOST_FIXED_SETTINGS][2];
    const char *last_word;
} kinds[] = {
    {"orted",
     "-mca",
     {"ess_base_jobid", "ess_base_vpid", "ess_base_num_procs", "orte_hnp_uri", "orte_node_regex"},
     /* pspawn would not call `execve`, and so would pass shards_only.c by. */
     {{"ess", "env"}, {"odls", "^pspawn"}, {"pmix", "^s1,s2,cray,isolated"}},
     NULL},
    {"prted",
     "--prtemca",
     {"ess_base_nspace", "ess_base_vpid", "ess_base_num_procs", "prte_hnp_uri"},
     {{"ess", "env"}, {"odls", "^pspawn"}, {"pmix_session_server", "1"}},
     "--allow-run-as-root"},
};

static bool find_setting(int count, char *const *words, const char *name, char *value)
{
    for (int i = 0; name && i + 1 < count; i++) {
        if (strcmp(words[i], name) != 0)
            continue;
        const char *text = words[i + 1] + (words[i + 1][0] == '"');
        size_t length = strcspn(text, "\"");
        snprintf(value, LINK_SETTING_BYTES, "%.*s", (int)length, text);
        return length < LINK_SETTING_BYTES;
    }
    return !name;
}

bool daemon_read_command(int count, char *const *words, struct link_daemon *daemon, struct error *error)
{
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        *daemon = (struct link_daemon){.kind = kind};
        size_t found = 0;
        while (found < LINK_DAEMON_SETTINGS &&
               find_setting(count, words, kinds[kind].settings[found], daemon->settings[found]))
            found++;
        if (found == LINK_DAEMON_SETTINGS && daemon_is_valid(daemon))
            return true;
    }
    return FAIL(error, "mpirun asks for a daemon that is neither Open MPI 4's nor 5's; use one of those, or "
                       "--hostfile with ssh");
}

bool daemon_is_valid(const struct link_daemon *daemon)
{
    for (size_t i = 0; daemon->kind < COUNT_OF(kinds) && i < LINK_DAEMON_SETTINGS; i++) {
        const char *value = daemon->settings[i];
        if (!memchr(value, '\0', LINK_SETTING_BYTES) ||
            (kinds[daemon->kind].settings[i] && !isalnum((unsigned char)*value)))
            return false;
        for (; *value; value++)
            if (!isalnum((unsigned char)*value) && !strchr("-_.,:;@/[]()%", *value))
                return false;
    }
    return daemon->kind < COUNT_OF(kinds);
}

struct start {
    const struct link_daemon *daemon;
    const struct node_shards *shards;
    struct program program;
};

static void run_daemon(const void *context, int ended)
{
    const struct start *start = context;
    const struct daemon_kind *kind = &kinds[start->daemon->kind];
    char group[24];
    snprintf(group, sizeof group, "%" PRIu64, start->daemon->group);
    setenv(MPIRUN_GROUP_VARIABLE, group, 1);
    char name[64];
    snprintf(name, sizeof name, AGENT_HOST_PREFIX "%d", start->shards->node_rank);
    setenv(SHARDS_ONLY_NAME, name, 1);
    setenv(SHARDS_ONLY_PROGRAM, start->program.path, 1);
    setenv(SHARDS_ONLY_COORDINATOR, start->shards->coordinator, 1);
    if (start->shards->model)
        setenv(SHARDS_ONLY_MODEL, start->shards->model, 1);
    if (start->program.plugin[0])
        setenv(CUDA_PLUGIN_VARIABLE, start->program.plugin, 1);
    child_forget_variables("SLURM_");
    mpirun_set_defaults(true);
    /* Two nodes on one machine would give their files the same names. */
    job_folders_prepare(ended);
    if (!child_preload(shards_only_library, shards_only_library_size))
        return;

    const char *words[3 + 3 * (LINK_DAEMON_SETTINGS + MOST_FIXED_SETTINGS)] = {kind->program};
    const char **next = words + 1;
    for (size_t i = 0; i < LINK_DAEMON_SETTINGS && kind->settings[i]; i++, next += 3)
        memcpy(next, (const char *[]){kind->flag, kind->settings[i], start->daemon->settings[i]},
               3 * sizeof *next);
    for (size_t i = 0; i < MOST_FIXED_SETTINGS; i++, next += 3)
        memcpy(next, (const char *[]){kind->flag, kind->fixed[i][0], kind->fixed[i][1]}, 3 * sizeof *next);
    *next = kind->last_word;
    execvp(kind->program, (char *const *)words);
}

bool daemon_start(const struct link_daemon *daemon, const struct node_shards *shards,
                  struct job_process *process, struct error *error)
{
    if (!daemon_is_valid(daemon))
        return FAIL(error, "what node 0 asks for is not the daemon of an Open MPI job");
    struct start start = {.daemon = daemon, .shards = shards};
    return program_locate(true, &start.program, error) &&
           (child_start(run_daemon, &start, process) ||
            FAIL(error, "cannot start %s: %s%s", kinds[daemon->kind].program, strerror(errno),
                 errno == ENOENT ? MPIRUN_IS_MISSING ", in the version that node 0 has" : ""));
}
