/* The double of NCCL, over MPI. Before each collective moves data, the ranks compare what they were asked
 * for, and a send waits for its receive. docs/internals/cuda-harness.md lists the faults to plant. */
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <nccl.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "tests/cuda_host/harness.h"

using namespace harness;

namespace
{

constexpr double PATIENCE_SECONDS = 120;
constexpr double SLOW_SECONDS = 0.1;
/* Before this version, a kernel for a symmetric window does not wait for the kernel before it. */
constexpr int WINDOWS_WAIT_SINCE = 23007;

enum collective_kind {
    REGISTER,
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    TRANSFERS,
};

/* What must be equal on all ranks. */
struct signature {
    int64_t kind, count, type, captured, window_offset;
};

/* Outlives the communicator in the work that refers to it. */
struct group {
    MPI_Comm world = MPI_COMM_NULL;
    int rank = 0;
    int size = 0;
    bool aborted = false;
    bool spoiled = false; /* by a capture that failed */
    ncclResult_t state = ncclSuccess;
};

std::map<const char *, size_t> nccl_allocations;

/* A send or a receive. */
struct transfer {
    ncclComm_t comm;
    cudaStream_t stream;
    bool is_send;
    void *data;
    size_t bytes;
    ncclDataType_t type;
    int peer;
};

int group_depth = 0;
std::vector<transfer> grouped_transfers;

void wait_for(const group &ranks, MPI_Request &request, const char *what)
{
    double started = clock_seconds();
    for (int done = 0; MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE), !done; sched_yield())
        REQUIRE(clock_seconds() - started < PATIENCE_SECONDS, "rank %d waits in %s that others skip",
                ranks.rank, what);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* Returns every rank's bytes, in rank order. */
std::vector<char> gather(const group &ranks, const void *mine, size_t bytes)
{
    std::vector<char> all(bytes * ranks.size);
    MPI_Request request;
    MPI_Iallgather(mine, (int)bytes, MPI_BYTE, all.data(), (int)bytes, MPI_BYTE, ranks.world, &request);
    wait_for(ranks, request, "a collective");
    return all;
}

/* Those of one group progress together. Each is two messages: what it is, then its data. */
void move_transfers(const group &ranks, const std::vector<transfer> &transfers, bool captured)
{
    std::vector<signature> calls;
    std::vector<MPI_Request> sends;
    calls.reserve(transfers.size());
    for (const transfer &each : transfers) {
        calls.push_back({TRANSFERS, (int64_t)each.bytes, each.type, captured, 0});
        if (!each.is_send)
            continue;
        MPI_Issend(&calls.back(), sizeof(signature), MPI_BYTE, each.peer, 0, ranks.world,
                   &sends.emplace_back());
        MPI_Issend(each.data, (int)each.bytes, MPI_BYTE, each.peer, 0, ranks.world, &sends.emplace_back());
    }
    for (size_t i = 0; i < transfers.size(); i++) {
        const transfer &each = transfers[i];
        if (each.is_send)
            continue;
        signature sent = {};
        MPI_Request request;
        MPI_Irecv(&sent, sizeof sent, MPI_BYTE, each.peer, 0, ranks.world, &request);
        wait_for(ranks, request, "a receive");
        REQUIRE(
            memcmp(&sent, &calls[i], sizeof sent) == 0,
            "a send and its receive differ: rank %d sends %ld bytes, rank %d receives %zu (or their types or "
            "capture differ)",
            each.peer, sent.count, ranks.rank, each.bytes);
        MPI_Irecv(each.data, (int)each.bytes, MPI_BYTE, each.peer, 0, ranks.world, &request);
        wait_for(ranks, request, "a receive");
    }
    for (MPI_Request &request : sends)
        wait_for(ranks, request, "a send");
}

/* An id holds its maker's MPI rank. The others report to it, and learn from it who they all are. */
MPI_Comm assemble(const ncclUniqueId &id, int count, int rank)
{
    constexpr int TAG = 7411;
    static_assert(sizeof(int) <= sizeof id.internal);
    int maker = 0;
    int place[2] = {rank, 0}; /* in NCCL, in MPI */
    memcpy(&maker, id.internal, sizeof maker);
    MPI_Comm_rank(MPI_COMM_WORLD, &place[1]);
    REQUIRE((maker == place[1]) == (rank == 0), "an id that rank 0 did not make has no double");

    std::vector<int> members(count, -1);
    members[0] = maker;
    for (int joined = 1; rank == 0 && joined < count; joined++) {
        MPI_Recv(place, 2, MPI_INT, MPI_ANY_SOURCE, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        REQUIRE(place[0] >= 0 && place[0] < count && members[place[0]] < 0,
                "NCCL rank %d is taken twice, or is out of range", place[0]);
        members[place[0]] = place[1];
    }
    for (int other = 1; rank == 0 && other < count; other++)
        MPI_Send(members.data(), count, MPI_INT, members[other], TAG + 1, MPI_COMM_WORLD);
    if (rank > 0)
        MPI_Sendrecv(place, 2, MPI_INT, maker, TAG, members.data(), count, MPI_INT, maker, TAG + 1,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);

    MPI_Group everyone;
    MPI_Group chosen;
    MPI_Comm assembled;
    MPI_Comm_group(MPI_COMM_WORLD, &everyone);
    MPI_Group_incl(everyone, count, members.data(), &chosen);
    MPI_Comm_create_group(MPI_COMM_WORLD, chosen, TAG + 2, &assembled);
    MPI_Group_free(&chosen);
    MPI_Group_free(&everyone);
    return assembled;
}

/* Whether TRIREME_HARNESS_NCCL_FAULT holds up a call that was first tried at `first_try`. */
bool is_held_up(group &ranks, double first_try)
{
    if (has_fault("NCCL", "slow"))
        return clock_seconds() - first_try < SLOW_SECONDS;
    if (has_fault("NCCL", "crash"))
        abort();
    if (has_fault("NCCL", "error"))
        ranks.state = ncclRemoteError;
    return has_fault("NCCL", "error") || has_fault("NCCL", "stall");
}

int library_version()
{
    return (int)setting("TRIREME_HARNESS_NCCL_VERSION", WINDOWS_WAIT_SINCE);
}

void require_same_call(const group &ranks, const signature &mine)
{
    static const char *const names[] = {"a registration", "an all-reduce", "an all-gather",
                                        "a reduce-scatter"};
    std::vector<char> all = gather(ranks, &mine, sizeof mine);
    for (int rank = 0; rank < ranks.size; rank++) {
        const signature &other = ((const signature *)all.data())[rank];
        REQUIRE(memcmp(&other, &mine, sizeof mine) == 0,
                "collectives differ between ranks: rank %d is in %s of %ld, rank %d in %s of %ld (or their "
                "types, "
                "windows or capture differ)",
                ranks.rank, names[mine.kind], mine.count, rank, names[other.kind], other.count);
    }
}

/* Each addition rounds, and the order is not the ranks'. */
void sum(const group &ranks, const void *source, void *target, size_t count, dtype type)
{
    std::vector<char> all = gather(ranks, source, count * dtype_size(type));
    const auto *floats = (const float *)all.data();
    for (size_t i = 0, rank = 0, size = ranks.size; i < count; i++, rank = rank + 1 < size ? rank + 1 : 0) {
        float total = 0;
        for (size_t step = rank; step < rank + size; step++) {
            size_t index = (step < size ? step : step - size) * count + i;
            if (type == DTYPE_FLOAT32) {
                ((float *)target)[i] = total += floats[index];
                continue;
            }
            dtype_store(target, type, i, total + dtype_load(all.data(), type, index));
            total = dtype_load(target, type, i);
        }
    }
    if (has_fault("NCCL", "wrong_sum"))
        dtype_store(target, type, count - 1, dtype_load(target, type, count - 1) + 1);
}

} // namespace

struct ncclComm {
    std::shared_ptr<group> ranks = std::make_shared<group>();
    int device = current_device();
    bool spans_hosts = false;
    std::set<int64_t> connected;
    const char *window = nullptr;
    size_t window_bytes = 0;
};

static void require_usable(ncclComm_t comm)
{
    REQUIRE(comm->device == current_device(), "an NCCL communicator is used on another device");
    REQUIRE(!comm->ranks->spoiled, "a communicator is used after a capture of its collectives has failed");
}

/* NCCL reads a variable once, so what is set after the first communicator does not count. */
static bool registers_captured_buffers()
{
    static const bool registers = setting("NCCL_GRAPH_REGISTER", 1) != 0;
    return registers;
}

static ncclResult_t enqueue_collective(ncclComm_t comm, cudaStream_t stream, signature call,
                                       const void *source,
                                       const std::function<void(const group &)> &move_data)
{
    REQUIRE(group_depth == 0, "a collective inside a group has no double");
    require_usable(comm);
    call.captured = is_capturing(stream);
    REQUIRE(!call.captured || !comm->spans_hosts || !registers_captured_buffers(),
            "a captured collective registers its buffers across hosts, which can hang");
    REQUIRE(!call.captured || comm->connected.count(call.kind),
            "a collective is captured before it has run once");
    comm->connected.insert(call.kind);
    bool in_window = source >= comm->window && source < comm->window + comm->window_bytes;
    call.window_offset = in_window ? (const char *)source - comm->window : -1;
    if (in_window)
        trace("a collective in a symmetric window");
    if (call.captured)
        trace("a captured collective");

    auto run = [ranks = comm->ranks, call, move_data, first_try = 0.0]() mutable {
        if (ranks->aborted)
            return true;
        first_try = first_try > 0 ? first_try : clock_seconds();
        if (is_held_up(*ranks, first_try))
            return false;
        if (call.kind != TRANSFERS)
            require_same_call(*ranks, call);
        move_data(*ranks);
        return true;
    };
    bool overlaps =
        in_window && (library_version() < WINDOWS_WAIT_SINCE || has_fault("NCCL", "early_window"));
    (overlaps ? enqueue_overlapping
              : enqueue)(stream, {run, true, nullptr, [ranks = comm->ranks] { ranks->spoiled = true; }});
    return ncclSuccess;
}

static dtype summed_type(ncclDataType_t datatype, ncclRedOp_t op)
{
    REQUIRE(op == ncclSum && (datatype == ncclFloat32 || datatype == ncclBfloat16),
            "this reduction has no double");
    return datatype == ncclFloat32 ? DTYPE_FLOAT32 : DTYPE_BFLOAT16;
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    dtype type = summed_type(datatype, op);
    size_t bytes = recvcount * dtype_size(type);
    REQUIRE(is_device(sendbuff, bytes * comm->ranks->size) && is_device(recvbuff, bytes),
            "a reduce-scatter overruns its allocation");
    trace("a reduce-scatter");
    return enqueue_collective(
        comm, stream, {REDUCE_SCATTER, (int64_t)recvcount, datatype, 0, 0}, sendbuff,
        [=](const group &ranks) {
            std::vector<char> all(bytes * ranks.size);
            sum(ranks, sendbuff, all.data(), recvcount * ranks.size, type);
            memcpy(recvbuff, &all[has_fault("NCCL", "wrong_piece") ? 0 : bytes * ranks.rank], bytes);
        });
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    dtype type = summed_type(datatype, op);
    REQUIRE(is_device(sendbuff, count * dtype_size(type)) && is_device(recvbuff, count * dtype_size(type)),
            "an all-reduce overruns its allocation");
    trace("an all-reduce");
    return enqueue_collective(comm, stream, {ALL_REDUCE, (int64_t)count, datatype, 0, 0}, sendbuff,
                              [=](const group &ranks) { sum(ranks, sendbuff, recvbuff, count, type); });
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream)
{
    const char *all = (const char *)recvbuff;
    size_t total = sendcount * comm->ranks->size;
    REQUIRE(datatype == ncclUint8, "an all-gather of type %d has no double", datatype);
    REQUIRE(is_device(sendbuff, sendcount) && is_device(all, total), "an all-gather overruns its allocation");
    REQUIRE(sendbuff < all || sendbuff >= all + total || sendbuff == all + sendcount * comm->ranks->rank,
            "an all-gather in place does not send from this rank's offset");
    return enqueue_collective(
        comm, stream, {ALL_GATHER, (int64_t)sendcount, datatype, 0, 0}, sendbuff,
        [=](const group &ranks) { memcpy(recvbuff, gather(ranks, sendbuff, sendcount).data(), total); });
}

ncclResult_t ncclGroupStart()
{
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd()
{
    REQUIRE(group_depth > 0, "an NCCL group is ended that never began");
    if (--group_depth > 0 || grouped_transfers.empty())
        return ncclSuccess;
    std::vector<transfer> transfers = std::exchange(grouped_transfers, {});
    const transfer first = transfers.front();
    int unmatched = 0;
    for (const transfer &each : transfers) {
        REQUIRE(each.comm == first.comm && each.stream == first.stream,
                "a group of several communicators or streams has no double");
        if (each.peer == each.comm->ranks->rank)
            unmatched += each.is_send ? 1 : -1;
    }
    REQUIRE(unmatched == 0, "a rank's send to itself and the receive are not in one group");
    trace(transfers.size() > 1 ? "grouped sends" : first.is_send ? "a send" : "a receive");
    bool captured = is_capturing(first.stream);
    return enqueue_collective(first.comm, first.stream, {TRANSFERS, 0, 0, 0, 0}, first.data,
                              [=](const group &ranks) { move_transfers(ranks, transfers, captured); });
}

static ncclResult_t add_transfer(transfer call, size_t count)
{
    REQUIRE(call.type == ncclUint8 || call.type == ncclFloat32, "a send of type %d has no double", call.type);
    call.bytes = count * (call.type == ncclUint8 ? 1 : sizeof(float));
    REQUIRE(call.peer >= 0 && call.peer < call.comm->ranks->size, "NCCL has no rank %d", call.peer);
    REQUIRE(is_device(call.data, call.bytes), "a send or receive overruns its allocation");
    ncclGroupStart();
    grouped_transfers.push_back(call);
    return ncclGroupEnd();
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return add_transfer({comm, stream, true, (void *)sendbuff, 0, datatype, peer}, count);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return add_transfer({comm, stream, false, recvbuff, 0, datatype, peer}, count);
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = library_version();
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    for (char &byte : uniqueId->internal)
        byte = (char)next_random();
    int maker = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &maker);
    memcpy(uniqueId->internal, &maker, sizeof maker);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
    REQUIRE(config->magic == initial.magic, "an NCCL config does not start from NCCL_CONFIG_INITIALIZER");
    REQUIRE(setting("NCCL_COMM_BLOCKING", config->blocking) != 0,
            "a non-blocking communicator starts a thread for each collective outside a graph");
    REQUIRE(group_depth == 0, "a communicator is made inside a group");
    registers_captured_buffers();
    while (has_fault("NCCL", "stall_at_start"))
        pause();
    if (has_fault("NCCL", "refusal"))
        return ncclInvalidUsage;
    *comm = new ncclComm;
    group &ranks = *(*comm)->ranks;
    ranks.world = assemble(commId, nranks, rank);
    ranks.rank = rank;
    ranks.size = nranks;

    struct identity {
        ncclUniqueId id;
        size_t host, device;
    };
    const char *host = getenv("NCCL_HOSTID");
    identity mine = {commId, std::hash<std::string>()(host ? host : "") ^ host_number(),
                     (size_t)current_device()};
    std::vector<char> all = gather(ranks, &mine, sizeof mine);
    for (int other = 0; other < nranks; other++) {
        const identity &theirs = ((const identity *)all.data())[other];
        REQUIRE(memcmp(&theirs.id, &commId, sizeof commId) == 0, "ranks %d and %d have different ids", rank,
                other);
        REQUIRE(other == rank || theirs.host != mine.host || theirs.device != mine.device,
                "ranks %d and %d share a GPU, which NCCL refuses", rank, other);
        (*comm)->spans_hosts |= theirs.host != mine.host;
    }
    const char *interfaces = getenv("NCCL_SOCKET_IFNAME");
    if (!interfaces || strcmp(interfaces, "lo") != 0)
        trace("an NCCL listener beyond loopback");
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    return ncclCommInitRankConfig(comm, nranks, commId, rank, &config);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    *asyncError = comm->ranks->state;
    return ncclSuccess;
}

#ifdef NCCL_WIN_REQUIRED_ALIGNMENT
ncclResult_t ncclMemAlloc(void **ptr, size_t size)
{
    require_no_capture("ncclMemAlloc");
    *ptr = allocate_device(size);
    if (!*ptr)
        return ncclUnhandledCudaError;
    nccl_allocations[(const char *)*ptr] = size;
    return ncclSuccess;
}

ncclResult_t ncclMemFree(void *ptr)
{
    REQUIRE(nccl_allocations.erase((const char *)ptr) == 1, "ncclMemFree is given other memory");
    return cudaFree(ptr) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int winFlags)
{
    auto allocation = nccl_allocations.find((const char *)buff);
    REQUIRE(allocation != nccl_allocations.end() && size <= allocation->second &&
                (uintptr_t)buff % NCCL_WIN_REQUIRED_ALIGNMENT == 0,
            "a window is misaligned, or is not from ncclMemAlloc");
    require_same_call(*comm->ranks, {REGISTER, (int64_t)size, winFlags, 0, 0});
    if (has_fault("NCCL", "window_refusal")) {
        comm->ranks->spoiled = true;
        return ncclUnhandledCudaError;
    }
    comm->window = (const char *)buff;
    comm->window_bytes = size;
    *win = (ncclWindow_t)buff;
    return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win)
{
    REQUIRE((const char *)win == comm->window, "an unknown window is deregistered");
    comm->window = nullptr;
    comm->window_bytes = 0;
    return ncclSuccess;
}
#endif

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    require_usable(comm);
    synchronize_device("ncclCommFinalize");
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    REQUIRE(comm->ranks->state == ncclSuccess, "a communicator that has failed is destroyed, not aborted");
    return ncclCommAbort(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    comm->ranks->aborted = true;
    synchronize_device("ncclCommAbort");
    REQUIRE(comm->ranks.use_count() == 1, "a communicator ends before the graphs that refer to it");
    MPI_Comm_free(&comm->ranks->world);
    delete comm;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError    ? "remote process exited or there was a network error"
           : result == ncclInvalidUsage ? "invalid usage (run with NCCL_DEBUG=WARN for details)"
                                        : "unhandled error";
}

const char *ncclGetLastError(ncclComm_t)
{
    return "";
}
