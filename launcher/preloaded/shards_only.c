/* A library that is preloaded into the Open MPI daemon of a waiting node.
 *
 * Such a daemon starts whatever its mpirun names, with any variables. So this `execve` takes the place of the
 * C library's, and always starts a shard: the node's own program, in the node's own folder and environment.
 * Of the variables that the daemon gives, the shard gets only those that make it a rank. */
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/memory.h"
#include "launcher/preloaded/libraries.h"

enum {
    MOST_ADDED_VARIABLES = 1024
};

static bool is_daemon;
static char *shard[6];
static const char *node_name;
static char folder[PATH_MAX];
/* As the daemon found them, with room for more. `execve` runs after a fork, so it may change them. */
static char **variables;
static size_t own_count;

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* This library is the last in LD_PRELOAD. Returns NULL if it is the only one. */
static char *without_this_library(const char *variable)
{
    const char *colon = strrchr(variable, ':');
    return colon ? strndup(variable, (size_t)(colon - variable)) : NULL;
}

/* The daemon's command may be a script, which must be able to start the real one. */
__attribute__((constructor)) static void remember_the_node(void)
{
    const char *name = program_invocation_short_name;
    is_daemon = strcmp(name, "orted") == 0 || strcmp(name, "prted") == 0;
    size_t count = 0;
    while (environ[count])
        count++;
    variables = calloc(count + MOST_ADDED_VARIABLES + 1, sizeof *variables);
    for (size_t i = 0; variables && i < count; i++) {
        char *kept = starts_with(environ[i], "LD_PRELOAD=") ? without_this_library(environ[i]) : environ[i];
        if (kept)
            variables[own_count++] = kept;
    }
    char *words[] = {getenv(SHARDS_ONLY_PROGRAM), (char *)"shard", (char *)"--coordinator",
                     getenv(SHARDS_ONLY_COORDINATOR), getenv(SHARDS_ONLY_MODEL)};
    memcpy(shard, words, sizeof words);
    node_name = getenv(SHARDS_ONLY_NAME);
    if (!getcwd(folder, sizeof folder))
        strcpy(folder, "/");
}

/* Open MPI takes daemons with one host's name for one, and two nodes may share a machine. */
__attribute__((visibility("default"))) int gethostname(char *name, size_t len)
{
    struct utsname system;
    uname(&system);
    snprintf(name, len, "%s", is_daemon && node_name ? node_name : system.nodename);
    return 0;
}

/* Some of Open MPI's variables say where it finds its plug-ins and settings. The node's own variables win. */
static bool is_taken(const char *variable)
{
    static const char *const of_code[] = {"mca_base", "PREFIX", "LIBDIR", "DESTDIR", "CONFDIR", "DATADIR"};
    size_t length = strcspn(variable, "=");
    bool taken =
        starts_with(variable, "OMPI_") || starts_with(variable, "PMIX_") || starts_with(variable, "PRTE_");
    for (size_t i = 0; taken && i < COUNT_OF(of_code); i++)
        taken = !memmem(variable, length, of_code[i], strlen(of_code[i]));
    for (size_t i = 0; taken && i < own_count; i++)
        taken = strncmp(variables[i], variable, length + 1) != 0;
    return taken;
}

__attribute__((visibility("default"))) int execve(const char *path, char *const argv[], char *const envp[])
{
    if (!is_daemon)
        return (int)syscall(SYS_execve, path, argv, envp);
    if (!variables || !shard[0] || chdir(folder) != 0)
        return -1;
    size_t count = own_count;
    for (; *envp && count < own_count + MOST_ADDED_VARIABLES; envp++)
        if (is_taken(*envp))
            variables[count++] = *envp;
    return (int)syscall(SYS_execve, shard[0], shard, variables);
}
