/* What mpirun runs in the place of ssh when the other hosts are nodes: this program, as
 * `trireme node-agent HOST WORDS...`. It hands the request to the coordinator, and ends when the daemon does.
 */
#pragma once

#include <sys/types.h>

#define AGENT_COMMAND "node-agent"
/* With a node's rank after it, that node's name for mpirun. */
#define AGENT_HOST_PREFIX "trireme-node-"

/* For a process that is about to execute mpirun. `link` is the address of the coordinator. */
void agent_replace_ssh(pid_t coordinator, const char *link);
/* Takes the arguments after AGENT_COMMAND, and returns an exit status. */
int agent_run(int count, char **arguments);
