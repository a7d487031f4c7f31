/* How device memory reaches the other shards: by NCCL on the compute stream, or through pinned host memory
 * where shards share a GPU, which NCCL refuses. */
#include <stdlib.h>

#include "base/log.h"
#include "comm/nccl/group.h"
#include "kernels/cuda/backend.h"

/* Up to this many values from all shards together, an ordered sum is bound by latency. */
static const size_t GATHERED_SUM_COUNT = (size_t)1 << 20;

struct gpu_identity {
    cudaUUID_t uuid;
    uint64_t host; /* NCCL takes ranks with different NCCL_HOSTID for different hosts */
};

void cuda_find_sharers(struct cuda_backend *cuda)
{
    struct collectives *shards = collectives_job(cuda->options.collectives);
    struct gpu_identity mine = {cuda->properties.uuid, nccl_host_id()};
    struct gpu_identity *all = memory_new((size_t)shards->count, sizeof *all);
    shards->all_gather(shards, &mine, all, sizeof mine);
    for (int32_t rank = 0; rank < shards->count; rank++) {
        cuda->sharers += memcmp(&all[rank].uuid, &mine.uuid, sizeof mine.uuid) == 0;
        for (int32_t other = 0; other < rank; other++)
            cuda->through_host |= memcmp(&all[rank], &all[other], sizeof mine) == 0;
    }
    free(all);
}

static bool orders_sums(const struct cuda_backend *cuda)
{
    return cuda_orders_sums(&cuda->options, cuda->options.collectives->count);
}

static size_t piece_of(const struct cuda_backend *cuda, size_t count)
{
    return cuda_sum_piece(count, cuda->options.collectives->count);
}

/* The values that the largest sum takes, with the padding of its pieces. */
static size_t sum_capacity(const struct cuda_backend *cuda)
{
    return piece_of(cuda, backend_largest_sum(&cuda->options)) * (size_t)cuda->options.collectives->count;
}

/* A window that NCCL refuses leaves the group without a buffer, until the shards settle and start it anew. */
static void start_sums(struct cuda_backend *cuda)
{
    struct collectives *shards = cuda->options.collectives;
    size_t bytes = cuda_buffer_bytes(cuda, SCRATCH_SUMS);
    struct error reason;
    cuda->nccl = nccl_group_create(shards, cuda_deadline_seconds(cuda), &reason);
    cuda->has_window = cuda->nccl && cuda_may_use(cuda, VARIANT_WINDOW_SUM) && nccl_windows_are_sound(shards);
    if (cuda->has_window && !nccl_group_make_window(cuda->nccl, shards, bytes, &reason))
        cuda_replace(cuda, VARIANT_WINDOW_SUM, "%s", reason.message);
    else if (!cuda->nccl ||
             (!cuda->has_window && !nccl_group_make_buffer(cuda->nccl, shards, bytes, &reason)))
        cuda_fail(cuda, "%s", reason.message);
    if (orders_sums(cuda) && !cuda->inbox)
        cuda->inbox = cuda_buffer(cuda, SCRATCH_INBOX);
}

/* Pinned memory of at least so many bytes, or NULL after a failure. What is replaced stays allocated, since a
 * copy may still use it. */
static char *host_room(struct cuda_backend *cuda, size_t bytes)
{
    if (bytes > cuda->host_exchange_bytes) {
        bytes = MAX(bytes, 2 * cuda->host_exchange_bytes);
        char *larger = cuda_pinned(cuda, bytes);
        if (!larger)
            return NULL;
        cuda->host_exchange = larger;
        cuda->host_exchange_bytes = bytes;
    }
    return cuda->host_exchange;
}

/* A team within a stage has a communicator of its own. */
static void start_team(struct cuda_backend *cuda)
{
    struct collectives *shards = cuda->options.collectives;
    struct error reason;
    cuda->team = shards->team == shards
                     ? cuda->nccl
                     : nccl_group_create(shards->team, cuda_deadline_seconds(cuda), &reason);
    if (!cuda->team)
        cuda_fail(cuda, "%s", reason.message);
}

static void connect_shards(struct cuda_backend *cuda)
{
    struct collectives *shards = cuda->options.collectives;
    cuda->through_host |= !cuda_may_use(cuda, VARIANT_NCCL);
    if (cuda->through_host) {
        size_t gather = cuda->largest_gather * (size_t)(shards->count + 1);
        host_room(cuda, MAX(sum_capacity(cuda) * sizeof(float), gather));
        return;
    }
    if (shards->count > 1)
        start_sums(cuda);
    if (shards->count > 1 && cuda->options.team_shards > 1 && cuda_shards_agree(cuda))
        start_team(cuda);
    if (shards->stage_count > 1 && cuda_shards_agree(cuda)) {
        struct error reason;
        cuda->pipeline = nccl_group_create_pipeline(shards, cuda_deadline_seconds(cuda), &reason);
        if (!cuda->pipeline)
            cuda_fail(cuda, "%s", reason.message);
    }
}

static void disconnect_shards(struct cuda_backend *cuda, bool abruptly)
{
    if (cuda->pipeline)
        nccl_group_destroy(cuda->pipeline, abruptly);
    if (cuda->team && cuda->team != cuda->nccl)
        nccl_group_destroy(cuda->team, abruptly);
    if (cuda->nccl)
        nccl_group_destroy(cuda->nccl, abruptly);
    cuda->pipeline = cuda->team = cuda->nccl = NULL;
    cuda->has_window = false;
}

void cuda_exchange_start(struct cuda_backend *cuda)
{
    struct collectives *job = collectives_job(cuda->options.collectives);
    if (cuda->through_host && job->rank == 0)
        log_warning(
            "some shards share a GPU, so all exchange through host memory and use no CUDA graphs; for "
            "speed, start no more shards on a host than it has GPUs");
    if (job->count > 1)
        nccl_set_defaults(cuda->options.collectives);
    connect_shards(cuda);
}

void cuda_exchange_restart(struct cuda_backend *cuda)
{
    cuda_wait_for_stream(cuda);
    if (!cuda_shards_agree(cuda))
        return;
    disconnect_shards(cuda, true);
    connect_shards(cuda);
}

void cuda_exchange_stop(struct cuda_backend *cuda)
{
    disconnect_shards(cuda, cuda->failed);
}

static void copy(struct cuda_backend *cuda, void *target, const void *source, size_t bytes,
                 enum cudaMemcpyKind kind)
{
    CUDA_TRY(cuda, cudaMemcpyAsync(target, source, bytes, kind, cuda->stream));
}

/* NCCL's order of additions depends on a value's place and on the count, so here it only moves the terms. A
 * small sum is made whole by every shard. Of a large one each makes a piece, which moves as many bytes as a
 * ring does. Both add in rank order. */
static const float *sum_in_rank_order(struct cuda_backend *cuda, const float *values, size_t count)
{
    const struct collectives *shards = cuda->options.collectives;
    float *buffer = nccl_group_buffer(cuda->nccl);
    float *own_terms = buffer + sum_capacity(cuda);
    size_t padded = ROUND_UP(count, 8);
    if (padded * (size_t)shards->count <= MIN(sum_capacity(cuda), GATHERED_SUM_COUNT)) {
        copy(cuda, own_terms, values, count * sizeof *values, cudaMemcpyDeviceToDevice);
        cuda_gather_pieces(cuda, own_terms, buffer, padded * sizeof *values);
        struct ordered_sum_arguments whole = {buffer, cuda->inbox, (int64_t)padded, shards->count};
        CUDA_TRY(cuda, launch_ordered_sum(&whole, cuda_queue(cuda)));
        return cuda->inbox;
    }
    size_t piece = piece_of(cuda, count);
    struct error reason;
    if (!cuda->failed &&
        !nccl_group_deal(cuda->nccl, values, count, cuda->inbox, piece, cuda->stream, &reason))
        cuda_fail(cuda, "%s", reason.message);
    struct ordered_sum_arguments mine = {cuda->inbox, own_terms, (int64_t)piece, shards->count};
    CUDA_TRY(cuda, launch_ordered_sum(&mine, cuda_queue(cuda)));
    cuda_gather_pieces(cuda, own_terms, buffer, piece * sizeof *values);
    return buffer;
}

/* Into NCCL's buffer. Returns the type that they have there. */
static enum dtype stage_terms(struct cuda_backend *cuda, const float *values, size_t count)
{
    bool narrows = count >= CUDA_NARROW_SUM_COUNT && cuda->base.activation_dtype == DTYPE_BFLOAT16 &&
                   !cuda->options.compute.deterministic;
    struct convert_arguments arguments = {.target = nccl_group_buffer(cuda->nccl),
                                          .source = values,
                                          .target_dtype = narrows ? DTYPE_BFLOAT16 : DTYPE_FLOAT32,
                                          .source_dtype = DTYPE_FLOAT32,
                                          .count = (int64_t)count};
    CUDA_TRY(cuda, launch_convert(&arguments, cuda_queue(cuda)));
    return arguments.target_dtype;
}

bool cuda_scatters_sums(const struct cuda_backend *cuda, int32_t rows)
{
    return cuda->nccl && rows >= CUDA_LEAST_SCATTERED_ROWS && cuda->base.activation_dtype != DTYPE_FLOAT32 &&
           !cuda->options.compute.deterministic && !(cuda->settled & VARIANT_BIT(VARIANT_SCATTERED_SUM));
}

enum dtype cuda_scatter_sum(struct cuda_backend *cuda, float *values, size_t count, size_t piece)
{
    cuda_mark_progress(cuda);
    enum dtype dtype = stage_terms(cuda, values, count);
    struct error reason;
    if (!cuda->failed && !nccl_group_scatter_sum(cuda->nccl, values, piece, dtype, cuda->stream, &reason))
        cuda_fail(cuda, "%s", reason.message);
    return dtype;
}

void cuda_gather_pieces(struct cuda_backend *cuda, const void *mine, void *all, size_t bytes)
{
    struct error reason;
    if (!cuda->failed && !nccl_group_gather(cuda->nccl, mine, all, bytes, cuda->stream, &reason))
        cuda_fail(cuda, "%s", reason.message);
}

const void *cuda_sum_shards(struct cuda_backend *cuda, float *values, size_t count, enum dtype *sum_dtype)
{
    struct collectives *shards = cuda->options.collectives;
    *sum_dtype = DTYPE_FLOAT32;
    cuda_mark_progress(cuda);
    if (shards->count == 1 || count == 0)
        return values;
    if (cuda->through_host) {
        /* A shard that has failed still takes part, so that the others reach the end of the step. */
        copy(cuda, cuda->host_exchange, values, count * sizeof *values, cudaMemcpyDeviceToHost);
        cuda_wait_for_stream(cuda);
        shards->all_reduce(shards, (float *)cuda->host_exchange, count);
        copy(cuda, values, cuda->host_exchange, count * sizeof *values, cudaMemcpyHostToDevice);
        return values;
    }
    if (orders_sums(cuda))
        return sum_in_rank_order(cuda, values, count);

    *sum_dtype = stage_terms(cuda, values, count);
    struct error reason;
    if (!cuda->failed && !nccl_group_sum(cuda->nccl, count, *sum_dtype, cuda->stream, &reason))
        cuda_fail(cuda, "%s", reason.message);
    return nccl_group_buffer(cuda->nccl);
}

/* In place, through `group` or else through the host. */
static void gather_among(struct cuda_backend *cuda, struct collectives *shards, struct nccl_group *group,
                         char *all, size_t bytes)
{
    char *mine = all + bytes * (size_t)shards->rank;
    struct error reason;
    if (group) {
        if (!cuda->failed && !nccl_group_gather(group, mine, all, bytes, cuda->stream, &reason))
            cuda_fail(cuda, "%s", reason.message);
        return;
    }
    size_t total = bytes * (size_t)shards->count;
    char *host = host_room(cuda, total + bytes);
    if (!host)
        return;
    copy(cuda, host + total, mine, bytes, cudaMemcpyDeviceToHost);
    cuda_wait_for_stream(cuda);
    shards->all_gather(shards, host + total, host, bytes);
    copy(cuda, all, host, total, cudaMemcpyHostToDevice);
}

void cuda_gather_shards(struct cuda_backend *cuda, void *all, size_t bytes)
{
    if (cuda->options.collectives->count > 1)
        gather_among(cuda, cuda->options.collectives, cuda->nccl, all, bytes);
}

void cuda_team_gather(struct cuda_backend *cuda, void *all, size_t bytes)
{
    cuda_mark_progress(cuda);
    gather_among(cuda, cuda->options.collectives->team, cuda->team, all, bytes);
}

/* The host's all-to-all takes parts of one size. */
static void deal_through_host(struct cuda_backend *cuda, const char *sent, const size_t *starts,
                              char *received)
{
    struct collectives *members = cuda->options.collectives->team;
    size_t count = (size_t)members->count;
    size_t own = starts[members->rank + 1] - starts[members->rank];
    size_t most = 0;
    for (size_t member = 0; member < count; member++)
        most = MAX(most, starts[member + 1] - starts[member]);
    char *host = host_room(cuda, 2 * count * most);
    if (!host)
        return;
    for (size_t member = 0; member < count; member++)
        if (starts[member + 1] > starts[member])
            copy(cuda, host + member * most, sent + starts[member], starts[member + 1] - starts[member],
                 cudaMemcpyDeviceToHost);
    cuda_wait_for_stream(cuda);
    members->all_to_all(members, host, host + count * most, most);
    for (size_t member = 0; own > 0 && member < count; member++)
        copy(cuda, received + member * own, host + (count + member) * most, own, cudaMemcpyHostToDevice);
}

void cuda_team_deal(struct cuda_backend *cuda, const void *sent, const size_t *starts, void *received)
{
    struct error reason;
    if (!cuda->team)
        deal_through_host(cuda, sent, starts, received);
    else if (!cuda->failed &&
             !nccl_group_deal_parts(cuda->team, sent, starts, received, cuda->stream, &reason))
        cuda_fail(cuda, "%s", reason.message);
}

static void transfer_through_host(struct cuda_backend *cuda, struct stage_transfer transfer)
{
    struct collectives *shards = cuda->options.collectives;
    char *host = host_room(cuda, transfer.bytes);
    if (!host)
        return;
    if (transfer.is_send)
        copy(cuda, host, transfer.data, transfer.bytes, cudaMemcpyDeviceToHost);
    cuda_wait_for_stream(cuda); /* before a receive too: an upload may still be reading the buffer */
    if (transfer.is_send) {
        shards->send(shards, host, transfer.bytes);
        return;
    }
    shards->receive(shards, host, transfer.bytes);
    copy(cuda, transfer.data, host, transfer.bytes, cudaMemcpyHostToDevice);
}

void cuda_transfer(struct cuda_backend *cuda, struct stage_transfer transfer)
{
    cuda_forget_rounding(cuda);
    int32_t stage = cuda->options.collectives->stage;
    struct error reason;
    if (cuda->through_host)
        transfer_through_host(cuda, transfer);
    else if (!cuda->failed &&
             !(transfer.is_send ? nccl_group_send(cuda->pipeline, stage + 1, transfer.data, transfer.bytes,
                                                  cuda->stream, &reason)
                                : nccl_group_receive(cuda->pipeline, stage - 1, transfer.data, transfer.bytes,
                                                     cuda->stream, &reason)))
        cuda_fail(cuda, "%s", reason.message);
}
