/* The life of a step: one upload, the forward function or a graph of it, one download, one event. Two steps
 * may be in flight, each with its own pinned buffers. All shards of a stage see the same batches, so they
 * agree without a word on which steps are graphs. */
#include "base/clock.h"
#include "kernels/cuda/backend.h"

static size_t vector_bytes(const struct cuda_backend *cuda, int32_t count)
{
    return (size_t)count * (size_t)cuda->options.vector_width * sizeof(float);
}

static size_t list_bytes(int32_t draws, int32_t longest_list)
{
    return (size_t)draws * (size_t)longest_list * sizeof(struct token_logprob);
}

void cuda_steps_start(struct cuda_backend *cuda)
{
    size_t capacity = cuda_step_input_capacity(cuda);
    cuda->step_input = cuda_scratch(cuda, capacity, 1);
    for (int i = 0; i < CUDA_STEPS_IN_FLIGHT; i++) {
        struct step_buffers *buffers = &cuda->buffers[i];
        buffers->input = cuda_pinned(cuda, capacity);
        buffers->samples =
            cuda_pinned(cuda, (size_t)backend_most_draws(&cuda->options) * sizeof(struct sample));
        buffers->lists = cuda_pinned(
            cuda, list_bytes(backend_most_draws(&cuda->options), backend_longest_list(&cuda->options)));
        if (cuda->options.max_vectors > 0)
            buffers->vectors = cuda_pinned(cuda, vector_bytes(cuda, cuda->options.max_vectors));
        CUDA_TRY(cuda, cudaEventCreateWithFlags(&buffers->done, cudaEventDisableTiming));
    }
}

void cuda_steps_stop(struct cuda_backend *cuda)
{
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

void cuda_warm_up(struct cuda_backend *cuda, forward_function forward, void *model)
{
    int32_t largest = 0;
    for (int32_t rows = 1; rows > 0; rows = cuda_any_bucket_rows(cuda, rows + 1)) {
        warm_up(cuda, rows, false, forward, model);
        largest = rows;
    }
    if (cuda->options.max_rows > largest)
        warm_up(cuda, cuda->options.max_rows, false, forward, model);
    if (cuda->options.max_lora_rank > 0)
        warm_up(cuda, 1, true, forward, model);
}

/* Kernels load, NCCL connects and linear layers get their plans at first use. All three take memory or time,
 * and none belongs inside a graph, so each bucket runs once here; and once more if a variant gave way. */
bool cuda_prepare(struct backend *backend, forward_function forward, void *model, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_wait_for_stream(cuda);
    cuda->tuning = true;
    for (bool again = cuda_shards_agree(cuda); again; again = cuda_settle_variants(cuda))
        cuda_warm_up(cuda, forward, model);
    cuda->tuning = false;
    return cuda_report(cuda, error);
}

static void transfer_or_note(struct cuda_backend *cuda, struct stage_transfer transfer)
{
    (cuda->recording ? cuda_note_transfer : cuda_transfer)(cuda, transfer);
}

void cuda_send(struct backend *backend, const void *data, size_t bytes)
{
    transfer_or_note(cuda_of(backend), (struct stage_transfer){(void *)data, bytes, .is_send = true});
}

void cuda_receive(struct backend *backend, void *data, size_t bytes)
{
    transfer_or_note(cuda_of(backend), (struct stage_transfer){data, bytes, .is_send = false});
}

/* With a `bucket` the step is padded to it, and then it may be replayed. */
static void enqueue_step(struct cuda_backend *cuda, const struct batch *batch, struct step_bucket bucket,
                         bool replays, forward_function forward, void *model)
{
    struct step_buffers *buffers = &cuda->buffers[cuda->submitted % CUDA_STEPS_IN_FLIGHT];
    upload_input(cuda, buffers->input, cuda_pack_step(cuda, batch, bucket, buffers->input));
    if (replays) {
        cuda_replay(cuda, batch, bucket);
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
    buffers->longest_list = cuda->step.longest_list;
    if (buffers->longest_list > 0)
        CUDA_TRY(cuda, cudaMemcpyAsync(buffers->lists, cuda->lists,
                                       list_bytes(batch->draw_count, buffers->longest_list),
                                       cudaMemcpyDeviceToHost, cuda->stream));
    CUDA_TRY(cuda, cudaEventRecord(buffers->done, cuda->stream));
}

static void take_samples(const struct step_buffers *buffers, struct sample *samples)
{
    for (int32_t i = 0; i < buffers->draw_count; i++)
        samples[i] = (struct sample){buffers->samples[i].chosen, buffers->samples[i].top_count,
                                     buffers->lists + (size_t)i * buffers->longest_list};
}

void cuda_submit(struct backend *backend, const struct batch *batch, forward_function forward, void *model)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(cuda->submitted - cuda->collected < CUDA_STEPS_IN_FLIGHT);
    struct step_bucket bucket = cuda_bucket_of_step(cuda, batch, forward, model);
    enqueue_step(cuda, batch, bucket, bucket.rows > 0, forward, model);
    if (cuda->submitted++ == cuda->collected)
        cuda->oldest_started = clock_seconds();
}

void cuda_run_now(struct cuda_backend *cuda, const struct batch *batch, bool replays, struct sample *samples)
{
    CHECK(cuda->submitted == 0);
    forward_function forward = cuda->graphs.forward;
    void *model = cuda->graphs.model;
    enqueue_step(cuda, batch, cuda_bucket_of_step(cuda, batch, forward, model), replays, forward, model);
    cuda_wait(cuda, cuda->buffers[0].done);
    take_samples(&cuda->buffers[0], samples);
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
    take_samples(buffers, samples);
    backend->vectors = buffers->vectors;
    return STEP_DONE;
}
