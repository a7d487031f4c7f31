#include "launcher/nodes/agent.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/log.h"
#include "comm/link/socket.h"
#include "launcher/child.h"
#include "launcher/mpirun.h"
#include "launcher/nodes/daemon.h"

#define LINK_VARIABLE "TRIREME_AGENT_LINK"

void agent_replace_ssh(pid_t coordinator, const char *link)
{
    /* Open MPI would split the program's real path at any blank or colon. */
    char agent[64];
    snprintf(agent, sizeof agent, "/proc/%d/exe " AGENT_COMMAND, (int)coordinator);
    const char *const settings[][2] = {
        {LINK_VARIABLE, link},
        {"OMPI_MCA_plm", "rsh"},
        {"OMPI_MCA_plm_rsh_agent", agent},
        {"OMPI_MCA_plm_rsh_no_tree_spawn", "1"},
        {"OMPI_MCA_if_base_do_not_resolve", "1"},
        {"PRTE_MCA_plm", "ssh"},
        {"PRTE_MCA_plm_ssh_agent", agent},
        {"PRTE_MCA_plm_ssh_no_tree_spawn", "1"},
        /* Agents last as long as their daemons, and mpirun would run only 128 at once. */
        {"OMPI_MCA_plm_rsh_num_concurrent", "4096"},
        {"PRTE_MCA_plm_ssh_num_concurrent", "4096"},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        setenv(settings[i][0], settings[i][1], 1);
    /* Otherwise mpirun would take its hosts from the allocation. */
    child_forget_variables("SLURM_");
}

static bool ask(int link, int32_t rank, const struct link_daemon *daemon, struct error *error)
{
    const char *secret = getenv(LINK_SECRET_VARIABLE);
    struct link_identity identity = {.group = LINK_GROUP_OF_AGENTS, .rank = rank, .pid = getpid()};
    if (!link_greet(link, &identity, secret ? secret : "", error))
        return false;
    link_send_frame(link, LINK_DAEMON_START, daemon, sizeof *daemon);
    struct buffer reason = {0};
    bool ok = link_receive(link, LINK_LONGEST_NODE_FRAME, &reason) != LINK_FAILURE ||
              FAIL(error, "%s", buffer_text(&reason));
    buffer_free(&reason);
    return ok;
}

int agent_run(int count, char **arguments)
{
    const char *address = getenv(LINK_VARIABLE);
    const char *group = getenv(MPIRUN_GROUP_VARIABLE);
    if (!address || !group || count < 1 ||
        strncmp(arguments[0], AGENT_HOST_PREFIX, strlen(AGENT_HOST_PREFIX)) != 0) {
        log_error(AGENT_COMMAND " is for mpirun to run; a node is started with `trireme serve --nnodes`");
        return EXIT_FAILURE;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int32_t rank = (int32_t)strtol(arguments[0] + strlen(AGENT_HOST_PREFIX), NULL, 10);
    struct link_daemon daemon;
    struct error error;
    int link = daemon_read_command(count, arguments, &daemon, &error) ? link_connect(address, &error) : -1;
    daemon.group = strtoull(group, NULL, 10);
    if (link >= 0 && ask(link, rank, &daemon, &error))
        return EXIT_SUCCESS;
    log_warning("node %d: %s", rank, error.message);
    return EXIT_FAILURE;
}
