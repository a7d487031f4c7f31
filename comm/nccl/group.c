/* The communicator is blocking, because a non-blocking one starts a thread for every call outside a CUDA
 * graph. Once the peers have connected, its calls still only enqueue work. watchdog.h gives the calls a
 * deadline. */
#include "comm/nccl/group.h"

#include <nccl.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "comm/nccl/watchdog.h"

/* Before this version, the kernels that sum in a symmetric window are launched to overlap the kernel before
 * them and do not wait for it, so they can read terms that are not written yet. What counts is the library
 * that is loaded, not the header. */
#define FIRST_SOUND_WINDOWS 23007

#ifdef NCCL_WIN_REQUIRED_ALIGNMENT
#define HAS_WINDOWS 1
/* So that the plug-in still loads beside an older library. */
#pragma weak ncclCommWindowRegister
#pragma weak ncclCommWindowDeregister
#else
#define HAS_WINDOWS 0
#endif

/* How long an abort may take. The failure has been reported by then, so a longer wait would gain nothing. */
#define ABORT_SECONDS 10.0

struct nccl_group {
    ncclComm_t communicator;
    int32_t rank;
    int32_t count;
    double deadline_seconds;
    void *buffer;
    bool buffer_is_nccl;
#if HAS_WINDOWS
    ncclWindow_t window;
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

static bool finish(const struct nccl_group *group, const char *what, ncclResult_t result, struct error *error)
{
    watchdog_disarm();
    return result == ncclSuccess || report(group, what, result, error);
}

/* Makes an NCCL call under the group's deadline, and yields whether it succeeded. */
#define CALL(group, what, call, error) \
    (watchdog_arm(what, (group)->deadline_seconds), finish(group, what, call, error))

static bool true_everywhere(struct collectives *shards, bool mine)
{
    float objections = mine ? 0 : 1;
    shards->all_reduce(shards, &objections, 1);
    return objections == 0;
}

/* Turns another shard's failure into this one's too. */
static bool succeeded_everywhere(struct collectives *shards, bool mine, struct error *error)
{
    struct error *all = memory_new((size_t)shards->count, sizeof *all);
    shards->all_gather(shards, mine ? &(struct error){""} : error, all, sizeof *all);
    bool ok = mine;
    for (int32_t rank = 0; ok && rank < shards->count; rank++)
        ok = !all[rank].message[0] || FAIL(error, "on NCCL's rank %d, %s", rank, all[rank].message);
    free(all);
    return ok;
}

/* NCCL takes ranks with different NCCL_HOSTID for different hosts. */
uint64_t nccl_host_id(void)
{
    uint64_t id = 0;
    for (const char *letter = getenv("NCCL_HOSTID"); letter && *letter; letter++)
        id = random_at(id, (uint8_t)*letter);
    return id;
}

static bool is_one_host_to_nccl(struct collectives *shards)
{
    uint64_t first = nccl_host_id();
    shards->broadcast(shards, &first, sizeof first);
    return true_everywhere(shards, shards->on_one_host && first == nccl_host_id());
}

void nccl_set_defaults(struct collectives *stage)
{
    setenv("NCCL_COMM_BLOCKING", "1", 1); /* the variable would overrule a config */
    setenv("NCCL_RAS_ENABLE", "0", 0); /* its listener on localhost is nothing that an operator asked for */
    /* Otherwise the ranks of one host find each other through listeners that the network can reach. */
    if (collectives_job(stage)->on_one_host)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    /* A captured collective registers its buffers by itself, which can hang a sum across hosts. */
    if (!is_one_host_to_nccl(stage))
        setenv("NCCL_GRAPH_REGISTER", "0", 0);
}

bool nccl_windows_are_sound(struct collectives *shards)
{
    return is_one_host_to_nccl(shards) &&
           true_everywhere(shards, HAS_WINDOWS && nccl_library_version() >= FIRST_SOUND_WINDOWS);
}

/* `everyone` may be creating several groups at once. `founder` is the rank, within `everyone`, of this
 * group's first shard. */
static bool connect_shards(struct nccl_group *group, struct collectives *everyone, int32_t founder,
                           struct error *error)
{
    ncclUniqueId id = {0};
    bool has_id = everyone->rank != founder || CALL(group, "making an id", ncclGetUniqueId(&id), error);
    if (!succeeded_everywhere(everyone, has_id, error))
        return false;
    ncclUniqueId *ids = memory_new((size_t)everyone->count, sizeof *ids);
    everyone->all_gather(everyone, &id, ids, sizeof id);
    id = ids[founder];
    free(ids);

    bool started =
        CALL(group, "start-up", ncclCommInitRank(&group->communicator, group->count, id, group->rank), error);
    return succeeded_everywhere(everyone, started, error);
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

bool nccl_group_make_window(struct nccl_group *group, struct collectives *shards, size_t bytes,
                            struct error *error)
{
#if HAS_WINDOWS
    bytes = ROUND_UP(bytes, NCCL_WIN_REQUIRED_ALIGNMENT);
    group->buffer_is_nccl = CALL(group, "allocating a window", ncclMemAlloc(&group->buffer, bytes), error);
    return succeeded_everywhere(shards, group->buffer_is_nccl, error) &&
           succeeded_everywhere(shards,
                                CALL(group, "registering a window",
                                     ncclCommWindowRegister(group->communicator, group->buffer, bytes,
                                                            &group->window, NCCL_WIN_COLL_SYMMETRIC),
                                     error),
                                error);
#else
    (void)group, (void)shards, (void)bytes;
    return FAIL(error, "this build's NCCL header has no windows");
#endif
}

bool nccl_group_make_buffer(struct nccl_group *group, struct collectives *shards, size_t bytes,
                            struct error *error)
{
    bool allocated =
        cudaMalloc(&group->buffer, bytes) == cudaSuccess ||
        FAIL(error, "no room for NCCL's buffer of %s; lower --max-num-batched-tokens", size_text(bytes).text);
    return succeeded_everywhere(shards, allocated, error);
}

/* A communicator that did start is left to the process's end: aborting it could hang, and hide the reason. */
static struct nccl_group *create(struct nccl_group wanted, struct collectives *everyone, int32_t founder,
                                 struct error *error)
{
    return connect_shards(&wanted, everyone, founder, error) ? memory_duplicate(&wanted, 1, sizeof wanted)
                                                             : NULL;
}

struct nccl_group *nccl_group_create(struct collectives *shards, double deadline_seconds, struct error *error)
{
    struct nccl_group group = {
        .rank = shards->rank, .count = shards->count, .deadline_seconds = deadline_seconds};
    return create(group, shards, 0, error);
}

struct nccl_group *nccl_group_create_pipeline(struct collectives *stage, double deadline_seconds,
                                              struct error *error)
{
    struct nccl_group group = {
        .rank = stage->stage, .count = stage->stage_count, .deadline_seconds = deadline_seconds};
    return create(group, collectives_job(stage), stage->rank, error);
}

static bool close_in_order(struct nccl_group *group)
{
    struct error ignored; /* an abort follows, and nothing depends on the communicator any more */
#if HAS_WINDOWS
    if (group->window &&
        !CALL(group, "closing", ncclCommWindowDeregister(group->communicator, group->window), &ignored))
        return false;
#endif
    return CALL(group, "closing", ncclCommFinalize(group->communicator), &ignored);
}

void nccl_group_destroy(struct nccl_group *group, bool after_failure)
{
    bool in_order = !after_failure && close_in_order(group);
    watchdog_arm("closing", in_order ? group->deadline_seconds : MIN(ABORT_SECONDS, group->deadline_seconds));
    (in_order ? ncclCommDestroy : ncclCommAbort)(group->communicator);
    watchdog_disarm();
    free_buffer(group);
    free(group);
}

void *nccl_group_buffer(const struct nccl_group *group)
{
    return group->buffer;
}

static ncclDataType_t summed_type(enum dtype dtype)
{
    CHECK(dtype == DTYPE_FLOAT32 || dtype == DTYPE_BFLOAT16);
    return dtype == DTYPE_FLOAT32 ? ncclFloat32 : ncclBfloat16;
}

bool nccl_group_sum(struct nccl_group *group, size_t count, enum dtype dtype, cudaStream_t stream,
                    struct error *error)
{
    return CALL(group, "an all-reduce",
                ncclAllReduce(group->buffer, group->buffer, count, summed_type(dtype), ncclSum,
                              group->communicator, stream),
                error);
}

bool nccl_group_scatter_sum(struct nccl_group *group, void *mine, size_t piece, enum dtype dtype,
                            cudaStream_t stream, struct error *error)
{
    return CALL(group, "a reduce-scatter",
                ncclReduceScatter(group->buffer, mine, piece, summed_type(dtype), ncclSum,
                                  group->communicator, stream),
                error);
}

bool nccl_group_gather(struct nccl_group *group, const void *mine, void *all, size_t bytes,
                       cudaStream_t stream, struct error *error)
{
    return CALL(group, "an all-gather",
                ncclAllGather(mine, all, bytes, ncclUint8, group->communicator, stream), error);
}

/* What a shard receives from the others lies `stride` bytes apart. */
static bool deal(struct nccl_group *group, const char *sent, const size_t *starts, char *received,
                 size_t stride, cudaStream_t stream, struct error *error)
{
    size_t mine = starts[group->rank + 1] - starts[group->rank];
    watchdog_arm("an all-to-all", group->deadline_seconds);
    ncclResult_t result = ncclGroupStart();
    for (int32_t peer = 0; peer < group->count && result == ncclSuccess; peer++) {
        size_t theirs = starts[peer + 1] - starts[peer];
        if (theirs > 0)
            result = ncclSend(sent + starts[peer], theirs, ncclUint8, peer, group->communicator, stream);
        if (mine > 0 && result == ncclSuccess)
            result = ncclRecv(received + stride * (size_t)peer, mine, ncclUint8, peer, group->communicator,
                              stream);
    }
    ncclResult_t ended = ncclGroupEnd();
    return finish(group, "an all-to-all", result == ncclSuccess ? ended : result, error);
}

bool nccl_group_deal(struct nccl_group *group, const float *values, size_t count, float *inbox, size_t piece,
                     cudaStream_t stream, struct error *error)
{
    size_t *starts = memory_new((size_t)group->count + 1, sizeof *starts);
    for (size_t rank = 0; rank <= (size_t)group->count; rank++)
        starts[rank] = MIN(piece * rank, count) * sizeof *values;
    bool ok = deal(group, (const char *)values, starts, (char *)inbox, piece * sizeof *values, stream, error);
    free(starts);
    return ok;
}

bool nccl_group_deal_parts(struct nccl_group *group, const void *sent, const size_t *starts, void *received,
                           cudaStream_t stream, struct error *error)
{
    return deal(group, sent, starts, received, starts[group->rank + 1] - starts[group->rank], stream, error);
}

bool nccl_group_send(struct nccl_group *group, int32_t peer, const void *data, size_t bytes,
                     cudaStream_t stream, struct error *error)
{
    return CALL(group, "a send", ncclSend(data, bytes, ncclUint8, peer, group->communicator, stream), error);
}

bool nccl_group_receive(struct nccl_group *group, int32_t peer, void *data, size_t bytes, cudaStream_t stream,
                        struct error *error)
{
    return CALL(group, "a receive", ncclRecv(data, bytes, ncclUint8, peer, group->communicator, stream),
                error);
}

bool nccl_group_healthy(struct nccl_group *group, struct error *error)
{
    ncclResult_t state = ncclSuccess;
    ncclResult_t asked = ncclCommGetAsyncError(group->communicator, &state);
    state = asked == ncclSuccess ? state : asked;
    return state == ncclSuccess || report(group, "the background", state, error);
}
