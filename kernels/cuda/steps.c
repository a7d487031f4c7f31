/* The life of a step: one upload, the forward function or a graph of it, one download, one event. Two steps
 * may be in flight, each with its own pinned buffers. All shards see the same batches, so they agree without
 * a word on which steps are graphs, and on when each graph is recorded. Transfers between
 * pipeline stages stay outside the graphs, so stages need agree on neither. */
#include <stdlib.h>

#include "common/clock.h"
#include "kernels/cuda/backend.h"

enum {
    LARGEST_BUCKET = 1024 /* beyond it, a step is long enough to hide its launches */
};

static int32_t largest_bucket(const struct cuda_backend *cuda)
{
    return MIN(MIN(cuda->options.max_slots, cuda->options.max_rows), LARGEST_BUCKET);
}

/* 1, 2, 4, 8, then multiples of 8 up to 64, of 16 up to 128, and so on. */
static int32_t bucket_for(const struct cuda_backend *cuda, int32_t rows)
{
    int32_t power = 1;
    while (power < rows)
        power *= 2;
    int32_t multiple = MIN(power, MAX(power / 8, 8));
    return MIN(ROUND_UP(rows, multiple), largest_bucket(cuda));
}

static size_t vector_bytes(const struct cuda_backend *cuda, int32_t count)
{
    return (size_t)count * (size_t)cuda->options.vector_width * sizeof(float);
}

void cuda_steps_start(struct cuda_backend *cuda)
{
    size_t capacity = cuda_step_input_capacity(cuda);
    cuda->step_input = cuda_scratch(cuda, capacity, 1);
    cuda->graphs = memory_new((size_t)largest_bucket(cuda) + 1, sizeof *cuda->graphs);
    for (int i = 0; i < CUDA_STEPS_IN_FLIGHT; i++) {
        struct step_buffers *buffers = &cuda->buffers[i];
        buffers->input = cuda_pinned(cuda, capacity);
        buffers->samples = cuda_pinned(cuda, (size_t)cuda->options.max_slots * sizeof(struct sample));
        if (cuda->options.max_vectors > 0)
            buffers->vectors = cuda_pinned(cuda, vector_bytes(cuda, cuda->options.max_vectors));
        CUDA_TRY(cuda, cudaEventCreateWithFlags(&buffers->done, cudaEventDisableTiming));
    }
}

void cuda_steps_stop(struct cuda_backend *cuda)
{
    for (int32_t bucket = 0; cuda->graphs && bucket <= largest_bucket(cuda); bucket++) {
        for (size_t variant = 0; variant < COUNT_OF(*cuda->graphs); variant++) {
            if (cuda->graphs[bucket][variant])
                cudaGraphExecDestroy(cuda->graphs[bucket][variant]);
        }
    }
    free(cuda->graphs);
    free(cuda->around_graphs.items);
    for (int i = 0; i < CUDA_STEPS_IN_FLIGHT; i++) {
        if (cuda->buffers[i].done)
            cudaEventDestroy(cuda->buffers[i].done);
    }
}

static void upload_input(struct cuda_backend *cuda, const char *input, size_t bytes)
{
    CUDA_TRY(cuda, cudaMemcpyAsync(cuda->step_input, input, bytes, cudaMemcpyHostToDevice, cuda->stream));
}

static void warm_up(struct cuda_backend *cuda, int32_t rows, bool adapted, forward_function forward,
                    void *model)
{
    char *input = cuda->buffers[0].input;
    upload_input(cuda, input, cuda_pack_warm_up(cuda, rows, adapted, input));
    cuda->step.draw_needs = DRAWS_NEED_ALL; /* which does all that any other step does */
    forward(model, &cuda->step.batch);
    cuda_wait_for_stream(cuda);
}

/* Kernels load, NCCL connects and linear layers get their plans at first use. All three take memory or time,
 * and none belongs inside a graph, so each bucket runs once here. */
bool cuda_prepare(struct backend *backend, forward_function forward, void *model, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_wait_for_stream(cuda);
    if (cuda_shards_agree(cuda)) {
        cuda->tuning = true;
        for (int32_t rows = 1; rows <= largest_bucket(cuda); rows = bucket_for(cuda, rows) + 1)
            warm_up(cuda, bucket_for(cuda, rows), false, forward, model);
        if (cuda->options.max_rows > largest_bucket(cuda))
            warm_up(cuda, cuda->options.max_rows, false, forward, model);
        if (cuda->options.max_lora_rank > 0)
            warm_up(cuda, 1, true, forward, model);
        cuda->tuning = false;
    }
    if (!cuda_shards_agree(cuda)) {
        *error = cuda->failure;
        return false;
    }
    /* A forward-only task has no decoding steps to record. */
    if (!cuda->options.enforce_eager && !cuda->through_host && cuda->options.max_vectors == 0) {
        cuda->graph_forward = forward;
        cuda->graph_model = model;
    }
    return true;
}

static void transfer_or_note(struct cuda_backend *cuda, struct stage_transfer transfer)
{
    if (!cuda->recording) {
        cuda_transfer(cuda, transfer);
        return;
    }
    CHECK(transfer.bytes % (size_t)cuda->step.batch.row_count == 0);
    transfer.bytes /= (size_t)cuda->step.batch.row_count;
    ARRAY_PUSH(&cuda->around_graphs, transfer);
}

void cuda_send(struct backend *backend, const void *data, size_t bytes)
{
    transfer_or_note(cuda_of(backend), (struct stage_transfer){(void *)data, bytes, .is_send = true});
}

void cuda_receive(struct backend *backend, void *data, size_t bytes)
{
    transfer_or_note(cuda_of(backend), (struct stage_transfer){data, bytes, .is_send = false});
}

/* Padding does not travel. What lies in its rows reaches no KV page and no draw. */
static void transfer_rows(struct cuda_backend *cuda, int32_t rows, bool sends)
{
    for (size_t i = 0; i < cuda->around_graphs.count; i++) {
        struct stage_transfer transfer = cuda->around_graphs.items[i];
        transfer.bytes *= (size_t)rows;
        if (transfer.is_send == sends)
            cuda_transfer(cuda, transfer);
    }
}

static void record_graph(struct cuda_backend *cuda, cudaGraphExec_t *executable)
{
    /* In the global mode, NCCL's own threads could not allocate meanwhile. */
    CUDA_TRY(cuda, cudaStreamBeginCapture(cuda->stream, cudaStreamCaptureModeThreadLocal));
    if (cuda->failed)
        return;
    cuda->around_graphs.count = 0;
    cuda->recording = true;
    cuda->graph_forward(cuda->graph_model, &cuda->step.batch);
    cuda->recording = false;
    cudaGraph_t graph = NULL;
    cuda_check(cuda, cudaStreamEndCapture(cuda->stream, &graph), "recording a CUDA graph");
    CUDA_TRY(cuda, cudaGraphInstantiate(executable, graph, 0));
    if (graph)
        cudaGraphDestroy(graph);
    if (cuda->failed)
        error_format(&cuda->failure, "%s; --enforce-eager runs without graphs", cuda->failure.message);
}

void cuda_submit(struct backend *backend, const struct batch *batch, forward_function forward, void *model)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(cuda->submitted - cuda->collected < CUDA_STEPS_IN_FLIGHT);
    struct step_buffers *buffers = &cuda->buffers[cuda->submitted % CUDA_STEPS_IN_FLIGHT];
    bool is_graph = forward == cuda->graph_forward && model == cuda->graph_model && batch->row_count > 0 &&
                    batch->row_count == batch->run_count && batch->row_count <= largest_bucket(cuda);
    int32_t bucket = is_graph ? bucket_for(cuda, batch->row_count) : 0;

    upload_input(cuda, buffers->input, cuda_pack_step(cuda, batch, bucket, buffers->input));
    if (is_graph) {
        cudaGraphExec_t *graph = &cuda->graphs[bucket][2 * cuda->step.draw_needs + (batch->adapters != NULL)];
        if (!*graph)
            record_graph(cuda, graph);
        transfer_rows(cuda, batch->row_count, false);
        CUDA_TRY(cuda, cudaGraphLaunch(*graph, cuda->stream));
        transfer_rows(cuda, batch->row_count, true);
    } else {
        cuda->marks_wanted = true;
        forward(model, &cuda->step.batch);
        cuda->marks_wanted = false;
    }

    buffers->draw_count = batch->draw_count;
    if (batch->draw_count > 0)
        CUDA_TRY(cuda, cudaMemcpyAsync(buffers->samples, cuda->samples,
                                       (size_t)batch->draw_count * sizeof(struct sample),
                                       cudaMemcpyDeviceToHost, cuda->stream));
    CUDA_TRY(cuda, cudaEventRecord(buffers->done, cuda->stream));
    if (cuda->submitted++ == cuda->collected)
        cuda->oldest_started = clock_seconds();
}

void cuda_return_vectors(struct backend *backend, const struct batch *batch, const float *vectors)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(batch->vector_count <= cuda->options.max_vectors);
    CUDA_TRY(cuda,
             cudaMemcpyAsync(cuda->buffers[cuda->submitted % CUDA_STEPS_IN_FLIGHT].vectors, vectors,
                             vector_bytes(cuda, batch->vector_count), cudaMemcpyDeviceToHost, cuda->stream));
}

enum step_state cuda_collect(struct backend *backend, bool wait, struct sample *samples, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(cuda->collected < cuda->submitted);
    const struct step_buffers *buffers = &cuda->buffers[cuda->collected % CUDA_STEPS_IN_FLIGHT];
    if (wait)
        cuda_wait(cuda, buffers->done);
    else if (cuda_poll(cuda, buffers->done, cuda->oldest_started) == STEP_RUNNING)
        return STEP_RUNNING;

    cuda->collected++;
    cuda->oldest_started = clock_seconds();
    if (cuda->failed) {
        *error = cuda->failure;
        return STEP_FAILED;
    }
    if (buffers->draw_count > 0)
        memcpy(samples, buffers->samples, (size_t)buffers->draw_count * sizeof *samples);
    backend->vectors = buffers->vectors;
    return STEP_DONE;
}
