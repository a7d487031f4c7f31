/* CUDA graphs of decoding steps. All are recorded at start, so a capture that fails can only cost speed: the
 * shards then agree to launch eagerly. A graph holds the forward function up to the logits. Transfers between
 * stages and sampling are enqueued around it, so one graph serves any stage's pace and any sampling options.
 */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cuda/backend.h"

enum {
    LARGEST_BUCKET = 1024, /* beyond it, a step is long enough to hide its launches */
    COMPARED_ROWS = 3,     /* which a bucket pads */
};

/* Of a logprob. NCCL may add in another order in a graph, and 16-bit roundings then fall differently in every
 * later layer. A shard that sums with no other must give the same bits. */
static const float SUMMED_TOLERANCE = 0.25F;

static const int32_t base_model_slots[COMPARED_ROWS] = {0};

int32_t cuda_largest_bucket(const struct cuda_backend *cuda)
{
    return MIN(MIN(cuda->options.max_slots, cuda->options.max_rows), LARGEST_BUCKET);
}

/* 1, 2, 4, 8, then multiples of 8 up to 64, of 16 up to 128, and so on. */
int32_t cuda_bucket_for(const struct cuda_backend *cuda, int32_t rows)
{
    int32_t power = 1;
    while (power < rows)
        power *= 2;
    int32_t multiple = MIN(power, MAX(power / 8, 8));
    return MIN(ROUND_UP(rows, multiple), cuda_largest_bucket(cuda));
}

/* A forward-only task has no decoding steps. */
bool cuda_uses_graphs(const struct cuda_backend *cuda)
{
    return !cuda->options.compute.enforce_eager && !cuda->through_host && cuda->options.max_vectors == 0 &&
           cuda_may_use(cuda, VARIANT_GRAPHS);
}

cudaGraphExec_t cuda_capture(struct cuda_backend *cuda, enqueue_function enqueue, void *context,
                             struct error *refusal)
{
    if (cuda->failed)
        return NULL;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    /* In the global mode, NCCL's own threads could not allocate meanwhile. */
    CUDA_TRY(cuda, cudaStreamBeginCapture(cuda->stream, cudaStreamCaptureModeThreadLocal));
    if (!cuda->failed) {
        cuda->recording = true;
        enqueue(cuda, context);
        cuda->recording = false;
        cuda_check(cuda, cudaStreamEndCapture(cuda->stream, &graph), "capturing a graph");
    }
    CUDA_TRY(cuda, cudaGraphInstantiate(&executable, graph, 0));
    CUDA_TRY(cuda, cudaGraphUpload(executable, cuda->stream));
    if (graph)
        cudaGraphDestroy(graph);
    if (!cuda->failed)
        return executable;
    if (executable)
        cudaGraphExecDestroy(executable);
    cuda_forgive(cuda, refusal);
    return NULL;
}

void cuda_graphs_stop(struct cuda_backend *cuda)
{
    struct step_graphs *graphs = &cuda->graphs;
    for (int32_t bucket = 0; graphs->recorded && bucket <= cuda_largest_bucket(cuda); bucket++) {
        for (size_t adapted = 0; adapted < COUNT_OF(*graphs->recorded); adapted++) {
            if (graphs->recorded[bucket][adapted])
                cudaGraphExecDestroy(graphs->recorded[bucket][adapted]);
        }
    }
    free(graphs->recorded);
    free(graphs->transfers.items);
    *graphs = (struct step_graphs){0};
}

int32_t cuda_bucket_of_step(const struct cuda_backend *cuda, const struct batch *batch,
                            forward_function forward, const void *model)
{
    bool has_graph = forward == cuda->graphs.forward && model == cuda->graphs.model && batch->row_count > 0 &&
                     batch->row_count == batch->run_count && batch->row_count <= cuda_largest_bucket(cuda);
    return has_graph ? cuda_bucket_for(cuda, batch->row_count) : 0;
}

void cuda_note_transfer(struct cuda_backend *cuda, struct stage_transfer transfer)
{
    CHECK(transfer.bytes % (size_t)cuda->step.batch.row_count == 0);
    transfer.bytes /= (size_t)cuda->step.batch.row_count;
    ARRAY_PUSH(&cuda->graphs.transfers, transfer);
}

/* Padding does not travel. What lies in its rows reaches no KV page and no draw. */
static void transfer_rows(struct cuda_backend *cuda, int32_t rows, bool sends)
{
    for (size_t i = 0; i < cuda->graphs.transfers.count; i++) {
        struct stage_transfer transfer = cuda->graphs.transfers.items[i];
        transfer.bytes *= (size_t)rows;
        if (transfer.is_send == sends)
            cuda_transfer(cuda, transfer);
    }
}

void cuda_replay(struct cuda_backend *cuda, const struct batch *batch)
{
    struct batch draws = cuda->step.batch;
    draws.draw_count = batch->draw_count;
    transfer_rows(cuda, batch->row_count, false);
    CUDA_TRY(cuda,
             cudaGraphLaunch(cuda->graphs.recorded[draws.row_count][batch->adapters != NULL], cuda->stream));
    transfer_rows(cuda, batch->row_count, true);
    if (cuda->graphs.logits)
        cuda_sample(&cuda->base, &draws, cuda->graphs.logits);
}

static void enqueue_forward(struct cuda_backend *cuda, void *unused)
{
    (void)unused;
    cuda->graphs.transfers.count = 0;
    cuda->graphs.forward(cuda->graphs.model, &cuda->step.batch);
}

static void record_bucket(struct cuda_backend *cuda, int32_t bucket, bool adapted)
{
    struct batch padding = {.adapters = adapted ? base_model_slots : NULL};
    struct error refusal = {""};
    cuda_pack_step(cuda, &padding, bucket, cuda->buffers[0].input);
    cuda->graphs.recorded[bucket][adapted] = cuda_capture(cuda, enqueue_forward, NULL, &refusal);
    if (refusal.message[0])
        cuda_replace(cuda, VARIANT_GRAPHS, "%s", refusal.message);
    cuda->options.collectives->note_progress();
}

/* Whether the eager step's likeliest token is about as likely in the replay. */
static bool is_alike(const struct sample *eager, const struct sample *replayed, float tolerance)
{
    if (eager->top_count == 0)
        return replayed->top_count == 0; /* the weights give no finite logit */
    for (int32_t i = 0; i < replayed->top_count; i++)
        if (replayed->top[i].token == eager->chosen.token)
            return fabsf(replayed->top[i].logprob - eager->chosen.logprob) <= tolerance;
    return false;
}

/* The replay goes first, so that it cannot pass on what the eager step has left in memory. */
static void compare_step(struct cuda_backend *cuda, int32_t position, bool adapted)
{
    int32_t tables = cuda_page_tables(cuda);
    int32_t pages = cuda->pools.items[cuda->pools.count - 1]->pages;
    int32_t rows = MIN(MIN(cuda_largest_bucket(cuda), pages / tables), COMPARED_ROWS);
    int32_t tokens[COMPARED_ROWS];
    int32_t positions[COMPARED_ROWS];
    int32_t kv_rows[MAX_PAGE_TABLES * COMPARED_ROWS];
    int32_t page_shifts[MAX_PAGE_TABLES * COMPARED_ROWS];
    int32_t counting[MAX_PAGE_TABLES * COMPARED_ROWS];
    struct batch_run runs[COMPARED_ROWS];
    struct batch_draw draws[COMPARED_ROWS];
    for (int32_t row = 0; row < rows; row++) {
        tokens[row] = (int32_t)(random_at((uint64_t)position, (uint64_t)row) %
                                (uint64_t)MAX(cuda->options.vocabulary[0].count, 1));
        positions[row] = position;
        runs[row] = (struct batch_run){row, 1, position, row};
        draws[row] = (struct batch_draw){{.top_p = 1, .logprobs = SAMPLING_MAX_LOGPROBS}, .slot = row};
    }
    for (int32_t page = 0; page < tables * rows; page++) {
        counting[page] = page;
        kv_rows[page] = page * KV_PAGE_TOKENS + position;
        page_shifts[page] = page / rows * rows;
    }
    struct batch batch = {rows,    rows, tables * rows, rows,     tokens,        positions,
                          kv_rows, runs, counting,      counting, .draws = draws};
    batch.page_shifts = tables > 1 ? page_shifts : NULL;
    batch.adapters = batch.draw_adapters = adapted ? base_model_slots : NULL;

    struct sample replayed[COMPARED_ROWS];
    struct sample eager[COMPARED_ROWS];
    cuda_run_now(cuda, &batch, true, replayed);
    cuda_run_now(cuda, &batch, false, eager);
    float tolerance = cuda->options.collectives->count > 1 ? SUMMED_TOLERANCE : 0;
    for (int32_t row = 0; !cuda->failed && cuda->graphs.logits && row < rows; row++) {
        if (!is_alike(&eager[row], &replayed[row], tolerance))
            cuda_replace(cuda, VARIANT_GRAPHS,
                         "a replay gave token %d with a logprob of %g, where the eager step gives %d with %g",
                         replayed[row].chosen.token, replayed[row].chosen.logprob, eager[row].chosen.token,
                         eager[row].chosen.logprob);
    }
}

bool cuda_record(struct backend *backend, forward_function forward, void *model, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (!cuda_uses_graphs(cuda))
        return true;
    int32_t largest = cuda_largest_bucket(cuda);
    bool has_adapters = cuda->options.max_lora_rank > 0;
    cuda->graphs = (struct step_graphs){.forward = forward, .model = model};
    cuda->graphs.recorded = memory_new((size_t)largest + 1, sizeof *cuda->graphs.recorded);
    for (int32_t rows = 1; rows <= largest; rows = cuda_bucket_for(cuda, rows) + 1)
        for (int adapted = 0; adapted <= has_adapters && cuda_uses_graphs(cuda); adapted++)
            record_bucket(cuda, cuda_bucket_for(cuda, rows), adapted);
    cuda_settle_variants(cuda);

    if (cuda->checking && !cuda->failed && cuda_uses_graphs(cuda)) {
        double started = clock_seconds();
        /* The second step has other inputs than the first, which a graph must not have kept. */
        compare_step(cuda, 0, false);
        compare_step(cuda, 1, false);
        if (has_adapters)
            compare_step(cuda, 1, true);
        cuda_settle_variants(cuda);
        cuda_note_check(cuda, "a replayed graph", started);
    }
    return cuda_report(cuda, error);
}
