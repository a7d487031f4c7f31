/* The host's side of sampling: its scratch memory, what a step's draws need on the device, and the launches.
 */
#include <stdlib.h>

#include "kernels/cuda/backend.h"

static int32_t sampling_chunks(const struct cuda_backend *cuda)
{
    return DIVIDE_UP(cuda->widest_vocabulary, SAMPLING_CHUNK);
}

size_t cuda_sampling_start(struct cuda_backend *cuda)
{
    const struct backend_options *options = &cuda->options;
    size_t shards = (size_t)options->collectives->count;
    size_t slots = (size_t)options->max_slots;
    size_t draws = (size_t)backend_most_draws(options);
    cuda->widest_vocabulary = cuda_widest_vocabulary(options, options->collectives->count);
    size_t summary_bytes = draws * (size_t)sampling_chunks(cuda) * sizeof(struct chunk_summary);
    size_t logit_bytes = cuda_buffer_bytes(cuda, SCRATCH_GATHERED_LOGITS) / shards;
    size_t tally_bytes = cuda_buffer_bytes(cuda, SCRATCH_TALLIES) / slots;
    cuda->summaries = cuda_scratch(cuda, shards, summary_bytes);
    cuda->gathered_logits = cuda_buffer(cuda, SCRATCH_GATHERED_LOGITS);
    cuda->samples = cuda_scratch(cuda, draws, sizeof(struct sample));
    cuda->lists = cuda_buffer(cuda, SCRATCH_LOGPROB_LISTS);
    cuda->last_sampled = cuda_scratch(cuda, slots, sizeof(int32_t));
    cuda->tallies = cuda_buffer(cuda, SCRATCH_TALLIES);
    cuda->adjustments = cuda_buffer(cuda, SCRATCH_ADJUSTMENTS);
    cuda->host_tallies = memory_new(tally_bytes, 1);
    cuda->host_adjustments = memory_new(cuda_buffer_bytes(cuda, SCRATCH_ADJUSTMENTS), 1);
    cuda->vocabulary = cuda_scratch(cuda, shards, sizeof(struct range));
    if (!cuda->failed)
        cuda_upload(&cuda->base, cuda->vocabulary, options->vocabulary, shards * sizeof(struct range));
    return MAX(summary_bytes, logit_bytes);
}

void cuda_sampling_stop(struct cuda_backend *cuda)
{
    free(cuda->host_tallies);
    free(cuda->host_adjustments);
}

/* Appends to `host_adjustments`, and returns where that will be on the device. */
static const void *stage(struct cuda_backend *cuda, size_t *staged, const void *source, size_t bytes)
{
    size_t start = *staged;
    memcpy(cuda->host_adjustments + start, source, bytes);
    *staged += bytes;
    return cuda->adjustments + start;
}

static void start_tallies(struct cuda_backend *cuda, const struct batch_draw *draw)
{
    size_t count = (size_t)cuda_own_vocabulary(cuda).count;
    tally_history(cuda->host_tallies, cuda_own_vocabulary(cuda), draw);
    cuda_upload(&cuda->base, cuda->tallies + (size_t)draw->slot * count, cuda->host_tallies,
                count * sizeof(tally_t));
}

unsigned cuda_upload_adjustments(struct cuda_backend *cuda, struct batch_draw *draws, int32_t count)
{
    struct range words = cuda_mask_words(cuda_own_vocabulary(cuda));
    unsigned needs = 0;
    size_t staged = 0;
    for (int32_t i = 0; i < count; i++) {
        struct batch_draw *draw = &draws[i];
        if ((!draw->is_given && sampling_cuts(draw->sampling)) || draw->sampling.logprobs > 0)
            needs |= DRAWS_NEED_WHOLE_LOGITS;
        if (draw->depth > 0)
            needs |= DRAWS_NEED_ACCEPTING;
        if (draw->listed) {
            CHECK(draw->sampling.logprobs > 0 && draw->sampling.logprobs <= SAMPLING_MAX_LISTED);
            draw->listed =
                stage(cuda, &staged, draw->listed, (size_t)draw->sampling.logprobs * sizeof *draw->listed);
        }
        if (!draw_is_adjusted(draw))
            continue;
        needs |= DRAWS_NEED_ADJUSTING | (draw_takes_two_passes(draw) ? DRAWS_NEED_SECOND_PASS : 0);
        CHECK(draw->bias_count <= SAMPLING_MAX_BIASES);
        if (draw->history)
            start_tallies(cuda, draw);
        if (draw->mask)
            draw->mask =
                stage(cuda, &staged, draw->mask + words.first, (size_t)words.count * sizeof *draw->mask);
        if (draw->bias_count > 0)
            draw->biases =
                stage(cuda, &staged, draw->biases, (size_t)draw->bias_count * sizeof *draw->biases);
    }
    cuda_upload(&cuda->base, cuda->adjustments, cuda->host_adjustments, staged);
    return needs;
}

/* Shards exchange a few bytes for each chunk of the vocabulary, and the logits only if a draw needs them. */
static void run_pass(struct cuda_backend *cuda, struct sampling_pass pass, const float *logits)
{
    const struct collectives *shards = cuda->options.collectives;
    size_t summary_count = (size_t)pass.draw_count * (size_t)pass.chunks;
    size_t logit_count = (size_t)pass.draw_count * (size_t)cuda->widest_vocabulary;
    bool whole = cuda->step.draw_needs & DRAWS_NEED_WHOLE_LOGITS;
    bool adjusts = cuda->step.draw_needs & DRAWS_NEED_ADJUSTING && !pass.is_second;
    /* The order of a row's sums follows its layout, which must not then depend on the other draws. */
    bool gathers_logits = whole && (shards->count > 1 || adjusts || cuda->options.compute.deterministic);

    struct summarize_arguments summarize = {
        .pass = pass,
        .logits = logits,
        .summaries = cuda->summaries + summary_count * (size_t)shards->rank,
        .copy = gathers_logits ? cuda->gathered_logits + logit_count * (size_t)shards->rank : NULL,
        .copy_width = cuda->widest_vocabulary,
        .adjusts = adjusts};
    CUDA_TRY(cuda, launch_summarize(&summarize, cuda_queue(cuda)));
    cuda_gather_shards(cuda, cuda->summaries, summary_count * sizeof(struct chunk_summary));

    struct choose_arguments choose = {.pass = pass,
                                      .summaries = cuda->summaries,
                                      .logits = whole ? logits : NULL,
                                      .vocabulary = cuda->vocabulary,
                                      .last_sampled = cuda->last_sampled,
                                      .shards = shards->count,
                                      .width = pass.vocabulary.count};
    if (gathers_logits) {
        cuda_gather_shards(cuda, cuda->gathered_logits, logit_count * sizeof(float));
        choose.logits = cuda->gathered_logits;
        choose.width = cuda->widest_vocabulary;
    }
    CUDA_TRY(cuda, launch_choose(&choose, cuda_queue(cuda)));
}

void cuda_sample(struct backend *backend, const struct batch *batch, const float *logits)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (cuda->recording)
        cuda->graphs.logits = logits;
    if (cuda->recording || batch->draw_count == 0)
        return;
    struct sampling_pass pass = {.draws = batch->draws,
                                 .samples = cuda->samples,
                                 .lists = cuda->lists,
                                 .tallies = cuda->tallies,
                                 .vocabulary = cuda_own_vocabulary(cuda),
                                 .draw_count = batch->draw_count,
                                 .chunks = sampling_chunks(cuda),
                                 .longest_list = cuda->step.longest_list};
    run_pass(cuda, pass, logits);
    if (cuda->step.draw_needs & DRAWS_NEED_ACCEPTING)
        CUDA_TRY(cuda, launch_keep_accepted(&(struct keep_accepted_arguments){pass, cuda->last_sampled},
                                            cuda_queue(cuda)));
    pass.is_second = true;
    if (cuda->step.draw_needs & DRAWS_NEED_SECOND_PASS)
        run_pass(cuda, pass, logits);
}
