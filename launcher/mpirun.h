/* Open MPI's launcher: starting one, and being started by one. */
#pragma once

#include "coordinator/cluster/job.h"
#include "launcher/hostfile.h"

/* Tells a supervised shard which replica it belongs to. */
#define MPIRUN_GROUP_VARIABLE "TRIREME_LINK_GROUP"

#define MPIRUN_IS_MISSING "; install Open MPI (on Debian, openmpi-bin) and put it on PATH"

struct mpirun_job {
    const struct hostfile *hosts; /* after `hostfile_place` */
    struct range ranks;           /* among the shards placed there */
    const char *const *arguments; /* for this program; ends with NULL */
    /* Names and values in turn, ending with NULL. They reach the ranks through no command line. */
    const char *const *variables;
    /* NULL, or the coordinator's address: the other hosts are then nodes that have dialled it. */
    const char *agent_link;
};

/* Starts copies of this program, which must have the same path on every host. They end with this process. */
bool mpirun_start(const struct mpirun_job *job, struct job_process *process, struct error *error);
/* Runs `ranks` copies to their end, on the hosts of a hostfile or, with NULL, here. 0 ranks means one for
 * each slot. Returns an exit status, and logs what went wrong. */
int mpirun_run(const char *hostfile_path, int32_t ranks, const char *const *arguments);

/* For a process that is about to execute mpirun or its daemon. */
void mpirun_set_defaults(bool spans_hosts);

/* False unless a user's mpirun or `srun --mpi=pmix` started this process. */
bool mpirun_find_rank(int32_t *rank, int32_t *ranks);
/* For a process that is no rank. */
void mpirun_warn_of_separate_tasks(void);
bool mpirun_spans_hosts(void);

/* For a rank, before MPI starts: die with the launcher, and on one host use only shared memory. */
void mpirun_prepare_rank(void);

/* Lets this process run on every core that its parent may use. */
void mpirun_widen_affinity(pid_t parent);
