/* The back end's first failure, and every wait for the GPU. A collective whose peer is gone never finishes,
 * so no wait blocks in the driver: each polls its event, NCCL's asynchronous error and a deadline. Long
 * steps leave marks on the stream, and each mark that the GPU passes starts the deadline again. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "comm/nccl/group.h"
#include "kernels/cuda/backend.h"

/* Sleeping costs at least 50 microseconds, which matters only to short waits. */
static const double SPIN_SECONDS = 0.02;
static const double DEFAULT_DEADLINE_SECONDS = 300;

void cuda_fail(struct cuda_backend *cuda, const char *format, ...)
{
    if (cuda->failed)
        return;
    cuda->failed = true;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cuda->failure.message, sizeof cuda->failure.message, format, arguments);
    va_end(arguments);
    error_prefix(&cuda->failure, "%s", cuda->base.device);
}

bool cuda_forgive(struct cuda_backend *cuda, struct error *reason)
{
    if (!cuda->failed || cuda->is_beyond_repair)
        return false;
    *reason = cuda->failure;
    cuda->failed = false;
    cuda->failure = (struct error){""};
    return true;
}

bool cuda_check(struct cuda_backend *cuda, cudaError_t status, const char *call)
{
    cuda_forget_rounding(cuda);
    if (status == cudaErrorNoKernelImageForDevice)
        cuda_fail(cuda,
                  "this build has no code for compute capability %d.%d; add it to CMAKE_CUDA_ARCHITECTURES",
                  cuda->properties.major, cuda->properties.minor);
    else if (status != cudaSuccess)
        cuda_fail(cuda, "%.*s failed: %s", (int)strcspn(call, "("), call, cudaGetErrorString(status));
    return status == cudaSuccess;
}

/* Start-up may load kernels and connect peers, so it gets minutes whatever a step is allowed. A stage cannot
 * tell a slow neighbour from a dead one, and leaves that to the coordinator, which sees them all. */
double cuda_deadline_seconds(const struct cuda_backend *cuda)
{
    if (cuda->submitted == 0)
        return cuda->options.start_timeout > 0 ? cuda->options.start_timeout : DEFAULT_DEADLINE_SECONDS;
    if (cuda->options.collectives->stage_count > 1)
        return INFINITY;
    return cuda->options.compute.step_timeout > 0 ? cuda->options.compute.step_timeout
                                                  : DEFAULT_DEADLINE_SECONDS;
}

static void note_progress(struct cuda_backend *cuda)
{
    cuda->progressed_at = clock_seconds();
    cuda->options.collectives->note_progress();
}

/* A failure shows at the step's own event. */
static void pass_marks(struct cuda_backend *cuda)
{
    for (; cuda->marks_passed < cuda->marks_made; cuda->marks_passed++) {
        if (cudaEventQuery(cuda->marks[cuda->marks_passed % CUDA_MARKS]) != cudaSuccess)
            return;
        note_progress(cuda);
    }
}

/* It looks at the earlier marks too, because once the driver's queue is full, launches keep the GPU's pace
 * and nothing else polls. */
void cuda_mark_progress(struct cuda_backend *cuda)
{
    if (cuda->failed || !cuda->marks_wanted)
        return;
    pass_marks(cuda);
    if (cuda->marks_made - cuda->marks_passed == CUDA_MARKS)
        return;
    CUDA_TRY(cuda, cudaEventRecord(cuda->marks[cuda->marks_made++ % CUDA_MARKS], cuda->stream));
}

static bool is_healthy(struct nccl_group *group, struct error *reason)
{
    return !group || nccl_group_healthy(group, reason);
}

enum step_state cuda_poll(struct cuda_backend *cuda, cudaEvent_t event, double started)
{
    if (cuda->failed)
        return STEP_FAILED;
    cudaError_t status = cudaEventQuery(event);
    pass_marks(cuda);
    struct error reason;
    if (!is_healthy(cuda->nccl, &reason) || !is_healthy(cuda->pipeline, &reason) ||
        !is_healthy(cuda->team, &reason))
        cuda_fail(cuda, "%s", reason.message);
    else if (status == cudaSuccess)
        note_progress(cuda);
    else if (status != cudaErrorNotReady)
        cuda_check(cuda, status, "work on the GPU");
    else if (clock_seconds() - MAX(started, cuda->progressed_at) > cuda_deadline_seconds(cuda))
        cuda_fail(cuda, "the GPU made no progress for %g s; another shard may be gone, so see their logs",
                  cuda_deadline_seconds(cuda));
    cuda->is_beyond_repair = cuda->failed;
    if (cuda->failed)
        return STEP_FAILED;
    return status == cudaSuccess ? STEP_DONE : STEP_RUNNING;
}

bool cuda_wait(struct cuda_backend *cuda, cudaEvent_t event)
{
    double started = clock_seconds();
    while (cuda_poll(cuda, event, started) == STEP_RUNNING) {
        if (clock_seconds() - started > SPIN_SECONDS)
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
    return !cuda->failed;
}

bool cuda_wait_for_stream(struct cuda_backend *cuda)
{
    CUDA_TRY(cuda, cudaEventRecord(cuda->idle, cuda->stream));
    return cuda_wait(cuda, cuda->idle);
}

void cuda_timer_start(struct cuda_backend *cuda)
{
    CUDA_TRY(cuda, cudaEventRecord(cuda->timer_start, cuda->stream));
}

double cuda_timer_stop(struct cuda_backend *cuda)
{
    float milliseconds = 0;
    CUDA_TRY(cuda, cudaEventRecord(cuda->timer_stop, cuda->stream));
    cuda_wait(cuda, cuda->timer_stop);
    CUDA_TRY(cuda, cudaEventElapsedTime(&milliseconds, cuda->timer_start, cuda->timer_stop));
    return milliseconds * 1e-3;
}

bool cuda_shards_agree(struct cuda_backend *cuda)
{
    struct collectives *shards = collectives_job(cuda->options.collectives);
    struct error *failures = memory_new((size_t)shards->count, sizeof *failures);
    shards->all_gather(shards, &cuda->failure, failures, sizeof *failures);
    for (int32_t rank = 0; rank < shards->count; rank++) {
        if (failures[rank].message[0])
            cuda_fail(cuda, "shard %d failed: %s", rank, failures[rank].message);
    }
    free(failures);
    cuda->is_beyond_repair = cuda->failed;
    return !cuda->failed;
}

bool cuda_report(struct cuda_backend *cuda, struct error *error)
{
    if (!cuda_shards_agree(cuda))
        *error = cuda->failure;
    return !cuda->failed;
}
