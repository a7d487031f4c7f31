#include "comm/host/group.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "comm/host/binding.h"
#include "comm/host/job_files.h"
#include "comm/host/transport.h"

/* A stage sleeps while it waits for its neighbour. Its last sleep delays the whole pipeline, so the sleeps
 * are short. */
#define STAGE_NAP_SECONDS 100e-6
#define LONGEST_MESSAGE GIB

struct group {
    struct collectives collectives;
    struct group *whole; /* the group that this one was split from */
    MPI_Comm shards;
    struct transport *transport; /* NULL for one shard */
    double seconds;
};

#define DEFINE_SUM(function, type)                                                                        \
    static void function(void *restrict target, const char *restrict first, size_t stride, int32_t parts, \
                         size_t count)                                                                    \
    {                                                                                                     \
        for (size_t i = 0; i < count; i++)                                                                \
            ((type *)target)[i] = ((const type *)first)[i] + ((const type *)(first + stride))[i];         \
        for (int32_t part = 2; part < parts; part++)                                                      \
            for (size_t i = 0; i < count; i++)                                                            \
                ((type *)target)[i] += ((const type *)(first + part * stride))[i];                        \
    }

DEFINE_SUM(sum_floats, float)
DEFINE_SUM(sum_doubles, double)

void transport_sum(char *restrict out, const char *restrict first, size_t stride, int32_t parts, size_t count,
                   size_t size)
{
    (size == sizeof(float) ? sum_floats : sum_doubles)(out, first, stride, parts, count);
}

static void reduce(struct group *group, char *values, size_t count, size_t size)
{
    const size_t piece = PIECE_BYTES / size;
    double start = clock_seconds();
    for (size_t done = 0; done < count; done += piece)
        group->transport->all_reduce(group->transport, values + done * size, MIN(count - done, piece), size);
    group->seconds += clock_seconds() - start;
    activity_note();
}

static void all_reduce(struct collectives *self, float *values, size_t count)
{
    reduce((struct group *)self, (char *)values, count, sizeof *values);
}

static void all_reduce_exact(struct collectives *self, double *values, size_t count)
{
    reduce((struct group *)self, (char *)values, count, sizeof *values);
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

static void all_to_all(struct collectives *self, const void *sent, void *received, size_t bytes)
{
    struct group *group = (struct group *)self;
    const size_t piece = PIECE_BYTES / (size_t)self->count;
    double start = clock_seconds();
    for (size_t done = 0; done < bytes; done += piece)
        group->transport->all_to_all(group->transport, (const char *)sent + done, MIN(bytes - done, piece),
                                     (char *)received + done, bytes);
    group->seconds += clock_seconds() - start;
}

static void broadcast(struct collectives *self, void *data, size_t bytes)
{
    struct group *group = (struct group *)self;
    for (size_t done = 0; done < bytes; done += PIECE_BYTES)
        group->transport->broadcast(group->transport, (char *)data + done, MIN(bytes - done, PIECE_BYTES));
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not see the wait in another file */

/* Sends to the same rank of the next stage, or receives from the same rank of the previous stage. */
static void pass(struct group *stage, bool sending, char *data, size_t bytes)
{
    const struct group *replica = stage->whole;
    int neighbour = replica->collectives.rank + (sending ? 1 : -1) * stage->collectives.count;
    double start = clock_seconds();
    for (size_t done = 0; done < bytes; done += LONGEST_MESSAGE) {
        int length = (int)MIN(bytes - done, LONGEST_MESSAGE);
        MPI_Request request;
        if (sending)
            MPI_Isend(data + done, length, MPI_BYTE, neighbour, 0, replica->shards, &request);
        else
            MPI_Irecv(data + done, length, MPI_BYTE, neighbour, 0, replica->shards, &request);
        transport_wait(&request, STAGE_NAP_SECONDS);
    }
    stage->seconds += clock_seconds() - start;
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void send_on(struct collectives *self, const void *data, size_t bytes)
{
    pass((struct group *)self, true, (char *)data, bytes);
}

static void receive(struct collectives *self, void *data, size_t bytes)
{
    pass((struct group *)self, false, data, bytes);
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

static struct group *create(MPI_Comm shards, struct group *whole)
{
    struct group *group = memory_new(1, sizeof *group);
    *group = (struct group){.collectives = collectives_alone(), .whole = whole, .shards = shards};
    struct collectives *collectives = &group->collectives;
    MPI_Comm_rank(shards, &collectives->rank);
    MPI_Comm_size(shards, &collectives->count);
    if (collectives->count == 1)
        return group;

    MPI_Comm host;
    MPI_Comm_split_type(shards, MPI_COMM_TYPE_SHARED, collectives->rank, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &collectives->seat);
    MPI_Comm_size(host, &collectives->seats);
    MPI_Comm_free(&host);
    collectives->on_one_host = collectives->seats == collectives->count;

    group->transport = transport_over_mpi(shards);
    collectives->all_reduce = all_reduce;
    collectives->all_reduce_exact = all_reduce_exact;
    collectives->all_gather = all_gather;
    collectives->all_to_all = all_to_all;
    collectives->broadcast = broadcast;
    return group;
}

struct collectives *group_join(void)
{
    /* Open MPI yields only if it knows that cores are short, and it does not know of other replicas. */
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    struct collectives *all = &create(MPI_COMM_WORLD, NULL)->collectives;
    binding_undo_default(all->count);
    MPI_Barrier(MPI_COMM_WORLD);
    job_files_remove();
    return all;
}

static struct collectives *enter(struct collectives *whole, int32_t parts)
{
    CHECK(whole->count % parts == 0);
    MPI_Comm part;
    MPI_Comm_split(((struct group *)whole)->shards, whole->rank / (whole->count / parts), whole->rank, &part);
    return &create(part, (struct group *)whole)->collectives;
}

struct collectives *group_enter_replica(struct collectives *all, int32_t replicas)
{
    return replicas == 1 ? all : enter(all, replicas);
}

struct collectives *group_enter_stage(struct collectives *replica, int32_t stages)
{
    if (stages == 1)
        return replica;
    struct collectives *stage = enter(replica, stages);
    stage->stage = replica->rank / stage->count;
    stage->stage_count = stages;
    stage->seat = replica->seat;
    stage->seats = replica->seats;
    stage->job = replica;
    stage->send = send_on;
    stage->receive = receive;
    return stage;
}

void group_form_teams(struct collectives *stage, int32_t size, bool may_share_memory)
{
    if (stage->team && stage->team->count == size)
        return;
    stage->team = size == stage->count ? stage : enter(stage, stage->count / size);
    if (stage->team != stage && may_share_memory)
        group_use_shared_memory(stage->team);
}

/* NULL unless the group has a team that is smaller than itself. */
static struct group *own_team(const struct collectives *collectives)
{
    return collectives->team != collectives ? (struct group *)collectives->team : NULL;
}

bool group_use_shared_memory(struct collectives *collectives)
{
    struct group *group = (struct group *)collectives;
    if (!group->transport || !collectives->on_one_host)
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
    const struct group *team = own_team(collectives);
    return ((const struct group *)collectives)->seconds + (team ? team->seconds : 0);
}

void group_write_version(char *text, size_t size)
{
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int length;
    MPI_Get_library_version(version, &length);
    snprintf(text, size, "%.*s", (int)strcspn(version, ",\n"), version);
}

void group_leave(struct collectives *collectives)
{
    struct group *team = own_team(collectives);
    for (struct group *group = team ? team : (struct group *)collectives, *whole; group; group = whole) {
        whole = group->whole;
        if (group->transport)
            group->transport->destroy(group->transport);
        free(group);
    }
    MPI_Finalize();
}
