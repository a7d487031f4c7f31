/* The communicator is non-blocking, since only such a one can be given a deadline and aborted safely. */
#include "comm/nccl/group.h"

#include <nccl.h>
#include <sched.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"

/* Earlier symmetric kernels could corrupt small messages. */
#define FIRST_SOUND_WINDOWS NCCL_VERSION(2, 28, 7)
#define HAS_WINDOWS (NCCL_VERSION_CODE >= FIRST_SOUND_WINDOWS)

#if HAS_WINDOWS
/* So that the plug-in still loads beside an older library. */
#pragma weak ncclCommWindowRegister
#pragma weak ncclCommWindowDeregister
#endif

struct nccl_group {
    ncclComm_t communicator;
    int32_t rank;
    int32_t count;
    double deadline_seconds;
    void *buffer;
    bool buffer_is_nccl;
#if HAS_WINDOWS
    ncclWindow_t window; /* NCCL may write it after the call has returned */
#endif
};

int nccl_library_version(void)
{
    int version = 0;
    return ncclGetVersion(&version) == ncclSuccess ? version : 0;
}

static bool report(const struct nccl_group *group, const char *what, ncclResult_t result, struct error *error)
{
    const char *detail = ncclGetLastError(group->communicator);
    return FAIL(error, "NCCL failed in %s: %s (%s); NCCL_DEBUG=INFO tells more", what,
                ncclGetErrorString(result), detail && *detail ? detail : "no detail");
}

static bool is_fine(ncclResult_t result)
{
    return result == ncclSuccess || result == ncclInProgress;
}

static ncclResult_t current_state(const struct nccl_group *group)
{
    ncclResult_t state = ncclSuccess;
    ncclResult_t result = ncclCommGetAsyncError(group->communicator, &state);
    return result == ncclSuccess ? state : result;
}

/* Nothing else may touch the communicator or its stream while a call is in progress. */
static bool finish(const struct nccl_group *group, const char *what, ncclResult_t result, struct error *error)
{
    double started = clock_seconds();
    if (result == ncclSuccess && group->communicator)
        result = current_state(group);
    while (result == ncclInProgress) {
        if (clock_seconds() - started > group->deadline_seconds)
            return FAIL(error,
                        "NCCL did not finish %s within %g s; check that the shards can reach each other "
                        "(NCCL_SOCKET_IFNAME) and that /dev/shm is large enough",
                        what, group->deadline_seconds);
        sched_yield();
        result = current_state(group);
    }
    return result == ncclSuccess || report(group, what, result, error);
}

static bool true_everywhere(struct collectives *shards, bool mine)
{
    float objections = mine ? 0 : 1;
    shards->all_reduce(shards, &objections, 1);
    return objections == 0;
}

/* Turns another shard's failure into this one's too. */
static bool succeeded_everywhere(struct collectives *shards, bool mine, struct error *error)
{
    if (true_everywhere(shards, mine))
        return true;
    return mine ? FAIL(error, "NCCL could not start on another shard") : false;
}

/* `everyone` may be making several groups at once. `founder` is the rank there of this group's first shard.
 */
static bool connect_shards(struct nccl_group *group, struct collectives *everyone, int32_t founder,
                           struct error *error)
{
    setenv("NCCL_RAS_ENABLE", "0", 0); /* its listener on localhost is nothing that an operator asked for */
    ncclUniqueId id = {0};
    bool has_id = everyone->rank != founder || finish(group, "making an id", ncclGetUniqueId(&id), error);
    if (!succeeded_everywhere(everyone, has_id, error))
        return false;
    ncclUniqueId *ids = memory_new((size_t)everyone->count, sizeof *ids);
    everyone->all_gather(everyone, &id, ids, sizeof id);
    id = ids[founder];
    free(ids);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result =
        ncclCommInitRankConfig(&group->communicator, group->count, id, group->rank, &config);
    return succeeded_everywhere(everyone, finish(group, "start-up", result, error), error);
}

static void free_buffer(struct nccl_group *group)
{
#if HAS_WINDOWS
    if (group->buffer_is_nccl)
        ncclMemFree(group->buffer);
#endif
    if (!group->buffer_is_nccl)
        cudaFree(group->buffer);
    group->buffer = NULL;
    group->buffer_is_nccl = false;
}

/* Either every shard registers a window, or none does. */
static bool make_buffer(struct nccl_group *group, struct collectives *shards, size_t bytes,
                        struct error *error)
{
#if HAS_WINDOWS
    bytes = ROUND_UP(bytes, NCCL_WIN_REQUIRED_ALIGNMENT);
    group->buffer_is_nccl = shards->on_one_host && nccl_library_version() >= FIRST_SOUND_WINDOWS &&
                            ncclMemAlloc(&group->buffer, bytes) == ncclSuccess;
    if (true_everywhere(shards, group->buffer_is_nccl)) {
        ncclResult_t result = ncclCommWindowRegister(group->communicator, group->buffer, bytes,
                                                     &group->window, NCCL_WIN_COLL_SYMMETRIC);
        bool registered = finish(group, "registering a window (NCCL_WIN_ENABLE=0 skips that)", result, error);
        return succeeded_everywhere(shards, registered, error);
    }
    if (group->buffer_is_nccl)
        free_buffer(group);
#endif
    bool allocated =
        cudaMalloc(&group->buffer, bytes) == cudaSuccess ||
        FAIL(error, "no room for NCCL's buffer of %s; lower --max-num-batched-tokens", size_text(bytes).text);
    return succeeded_everywhere(shards, allocated, error);
}

struct nccl_group *nccl_group_create(struct collectives *shards, size_t buffer_bytes, double deadline_seconds,
                                     struct error *error)
{
    struct nccl_group *group = memory_new(1, sizeof *group);
    *group = (struct nccl_group){
        .rank = shards->rank, .count = shards->count, .deadline_seconds = deadline_seconds};
    if (connect_shards(group, shards, 0, error) && make_buffer(group, shards, buffer_bytes, error))
        return group;
    nccl_group_destroy(group, true);
    return NULL;
}

struct nccl_group *nccl_group_create_pipeline(struct collectives *stage, double deadline_seconds,
                                              struct error *error)
{
    struct nccl_group *group = memory_new(1, sizeof *group);
    *group = (struct nccl_group){
        .rank = stage->stage, .count = stage->stage_count, .deadline_seconds = deadline_seconds};
    if (connect_shards(group, collectives_job(stage), stage->rank, error))
        return group;
    nccl_group_destroy(group, true);
    return NULL;
}

static bool close_in_order(struct nccl_group *group)
{
    struct error ignored; /* an abort follows, and nothing depends on the communicator any more */
#if HAS_WINDOWS
    if (group->window &&
        !finish(group, "closing", ncclCommWindowDeregister(group->communicator, group->window), &ignored))
        return false;
#endif
    if (!finish(group, "closing", ncclCommFinalize(group->communicator), &ignored))
        return false;
    ncclCommDestroy(group->communicator);
    return true;
}

void nccl_group_destroy(struct nccl_group *group, bool after_failure)
{
    if (group->communicator && (after_failure || !close_in_order(group)))
        ncclCommAbort(group->communicator);
    free_buffer(group);
    free(group);
}

void *nccl_group_buffer(const struct nccl_group *group)
{
    return group->buffer;
}

bool nccl_group_sum(struct nccl_group *group, size_t count, enum dtype dtype, cudaStream_t stream,
                    struct error *error)
{
    CHECK(dtype == DTYPE_FLOAT32 || dtype == DTYPE_BFLOAT16);
    ncclDataType_t type = dtype == DTYPE_FLOAT32 ? ncclFloat32 : ncclBfloat16;
    return finish(
        group, "an all-reduce",
        ncclAllReduce(group->buffer, group->buffer, count, type, ncclSum, group->communicator, stream),
        error);
}

bool nccl_group_gather(struct nccl_group *group, const void *mine, void *all, size_t bytes,
                       cudaStream_t stream, struct error *error)
{
    return finish(group, "an all-gather",
                  ncclAllGather(mine, all, bytes, ncclUint8, group->communicator, stream), error);
}

static size_t piece_length(size_t count, size_t piece, int32_t rank)
{
    return MIN(count - MIN(piece * (size_t)rank, count), piece);
}

bool nccl_group_deal(struct nccl_group *group, const float *values, size_t count, float *inbox, size_t piece,
                     cudaStream_t stream, struct error *error)
{
    size_t mine = piece_length(count, piece, group->rank);
    ncclResult_t result = ncclGroupStart();
    for (int32_t peer = 0; peer < group->count && is_fine(result); peer++) {
        size_t theirs = piece_length(count, piece, peer);
        if (theirs > 0)
            result = ncclSend(values + piece * (size_t)peer, theirs, ncclFloat32, peer, group->communicator,
                              stream);
        if (mine > 0 && is_fine(result))
            result =
                ncclRecv(inbox + piece * (size_t)peer, mine, ncclFloat32, peer, group->communicator, stream);
    }
    ncclResult_t ended = ncclGroupEnd();
    return finish(group, "an all-to-all", is_fine(result) ? ended : result, error);
}

bool nccl_group_send(struct nccl_group *group, int32_t peer, const void *data, size_t bytes,
                     cudaStream_t stream, struct error *error)
{
    return finish(group, "a send", ncclSend(data, bytes, ncclUint8, peer, group->communicator, stream),
                  error);
}

bool nccl_group_receive(struct nccl_group *group, int32_t peer, void *data, size_t bytes, cudaStream_t stream,
                        struct error *error)
{
    return finish(group, "a receive", ncclRecv(data, bytes, ncclUint8, peer, group->communicator, stream),
                  error);
}

bool nccl_group_healthy(struct nccl_group *group, struct error *error)
{
    ncclResult_t state = current_state(group);
    return is_fine(state) || report(group, "the background", state, error);
}
