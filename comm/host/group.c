#include "comm/host/group.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "comm/host/transport.h"
#include "common/clock.h"
#include "common/memory.h"

struct group {
    struct collectives collectives;
    struct transport *transport;
    double seconds;
};

void transport_sum(float *restrict out, const float *restrict first, size_t stride, int32_t parts,
                   size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = first[i] + first[stride + i];
    for (int32_t part = 2; part < parts; part++)
        for (size_t i = 0; i < count; i++)
            out[i] += first[part * stride + i];
}

static void all_reduce(struct collectives *self, float *values, size_t count)
{
    struct group *group = (struct group *)self;
    const size_t piece = PIECE_BYTES / sizeof(float);
    double start = clock_seconds();
    for (size_t done = 0; done < count; done += piece)
        group->transport->all_reduce(group->transport, values + done, MIN(count - done, piece));
    group->seconds += clock_seconds() - start;
}

static void all_gather(struct collectives *self, const void *mine, void *all, size_t bytes)
{
    struct group *group = (struct group *)self;
    double start = clock_seconds();
    for (size_t done = 0; done < bytes; done += PIECE_BYTES)
        group->transport->all_gather(group->transport, (const char *)mine + done,
                                     MIN(bytes - done, PIECE_BYTES), (char *)all + done, bytes);
    group->seconds += clock_seconds() - start;
}

static void broadcast(struct collectives *self, void *data, size_t bytes)
{
    struct group *group = (struct group *)self;
    for (size_t done = 0; done < bytes; done += PIECE_BYTES)
        group->transport->broadcast(group->transport, (char *)data + done, MIN(bytes - done, PIECE_BYTES));
}

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>

/* Open MPI leaks from plug-ins that it has unloaded by the time of the check, so no suppression can name
 * them. A process that has used MPI is therefore not checked for leaks. The coordinator never has. */
__attribute__((visibility("default"))) int __lsan_is_turned_off(void)
{
    int initialized = 0;
    MPI_Initialized(&initialized);
    return initialized;
}
#endif

struct collectives *group_join(void)
{
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    struct group *group = memory_new(1, sizeof *group);
    struct collectives *collectives = &group->collectives;
    *collectives = collectives_alone();
    MPI_Comm_rank(MPI_COMM_WORLD, &collectives->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &collectives->count);
    if (collectives->count == 1)
        return collectives;

    MPI_Comm host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, collectives->rank, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &collectives->seat);
    MPI_Comm_size(host, &collectives->seats);
    MPI_Comm_free(&host);
    collectives->on_one_host = collectives->seats == collectives->count;

    group->transport = transport_over_mpi(collectives->rank, collectives->count);
    collectives->all_reduce = all_reduce;
    collectives->all_gather = all_gather;
    collectives->broadcast = broadcast;
    return collectives;
}

bool group_use_shared_memory(struct collectives *collectives)
{
    struct group *group = (struct group *)collectives;
    if (!group->transport || collectives->seats != collectives->count)
        return false;
    struct transport *shared = transport_in_shared_memory(group->transport);
    if (!shared)
        return false;
    group->transport->destroy(group->transport);
    group->transport = shared;
    return true;
}

double group_collective_seconds(const struct collectives *collectives)
{
    return ((const struct group *)collectives)->seconds;
}

void group_leave(struct collectives *collectives)
{
    struct group *group = (struct group *)collectives;
    if (group->transport)
        group->transport->destroy(group->transport);
    free(group);
    MPI_Finalize();
}
