#include "launcher/serve.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "comm/link/socket.h"
#include "common/log.h"
#include "coordinator/engine/replica.h"
#include "launcher/mpirun.h"
#include "shard/gpu_fit.h"
#include "shard/shard.h"

static int exit_status(bool ok, const struct error *error)
{
    if (!ok)
        log_error("%s", error->message);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* This process is the coordinator, and starts mpirun. */
static int supervise(const struct options *options)
{
    struct error error;
    struct coordinator *coordinator = coordinator_create(&options->coordinator, &error);
    if (!coordinator)
        return exit_status(false, &error);

    int32_t shards = options->shards;
    struct link_address address;
    struct mpirun mpirun;
    int listener = -1;
    bool started = gpu_fit_shards(coordinator_setup(coordinator), &shards, &error) &&
                   replica_check_shard_count(&coordinator_setup(coordinator)->model, shards, &error) &&
                   (listener = link_listen(&address, &error)) >= 0 &&
                   mpirun_start(&mpirun, shards, address.text, &error);
    /* The listener outlives the coordinator, or shards that start after an early failure would report one
     * too. */
    bool ok =
        started && coordinator_run(coordinator,
                                   (struct shard_source){-1, dup(listener), mpirun.exit_descriptor}, &error);
    coordinator_destroy(coordinator);
    if (started)
        mpirun_finish(&mpirun);
    if (listener >= 0)
        close(listener);
    return exit_status(ok, &error);
}

static int coordinate(const struct options *options, int link_socket)
{
    struct error error;
    struct coordinator *coordinator = coordinator_create(&options->coordinator, &error);
    bool ok = coordinator && coordinator_run(coordinator, (struct shard_source){link_socket, -1, -1}, &error);
    int status = exit_status(ok, &error);
    if (coordinator)
        coordinator_destroy(coordinator);
    return status;
}

/* This process is rank 0 of a user's mpirun. It forks the coordinator before MPI starts, and ends as that
 * ends. */
static int lead_job(const struct options *options)
{
    int ends[2];
    pid_t launcher = getppid();
    pid_t child = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? fork() : -1;
    if (child < 0) {
        log_error("cannot start the coordinator: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        mpirun_widen_affinity(launcher);
        return coordinate(options, ends[1]);
    }
    bool ok = shard_run(ends[0], NULL);
    close(ends[0]);
    int status;
    return waitpid(child, &status, 0) == child && ok && WIFEXITED(status) ? WEXITSTATUS(status)
                                                                          : EXIT_FAILURE;
}

int serve(const struct options *options)
{
    int32_t rank;
    int32_t ranks;
    if (!mpirun_find_rank(&rank, &ranks))
        return supervise(options);
    mpirun_prepare_rank();
    if (rank > 0)
        return shard_run(-1, NULL) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (options->shards && options->shards != ranks) {
        log_error("--tensor-parallel-size is %d, but mpirun started %d ranks and each is a shard; leave the "
                  "flag out",
                  options->shards, ranks);
        return EXIT_FAILURE;
    }
    return lead_job(options);
}
