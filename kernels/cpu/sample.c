/* Sampling across shards. Each shard boils its slice of a row down to a summary, and the summaries are
 * gathered and merged. Only a row with a cut is gathered whole, to find its cutoff first; and, with
 * `deterministic`, a row whose logprobs are wanted, so that its softmax does not depend on the split. */
#include <float.h>
#include <math.h>

#include "base/mask_scan.h"
#include "kernels/adjustments.h"
#include "kernels/cpu/cutoff.h"
#include "kernels/cpu/tuned.h"
#include "kernels/noise.h"

/* Up to a slice divided by this, scoring tokens one by one is quicker than bounding all their scores. */
#define FEW_TOKENS_DIVISOR 64

/* Its logits are those that the draw's logprobs are made from, and are not yet scaled. In memory, each
 * summary is followed by room for the step's longest list. */
struct summary {
    double total; /* of exp((logit - peak) * the draw's scale) */
    float peak;
    float score; /* the winner's; minus infinity if this shard has no candidate */
    struct token_logprob winner;
    int32_t top_count;
    struct token_logprob top[];
};

struct sample_thread {
    int32_t *indexes;             /* [shards * widest] */
    struct candidate *candidates; /* [shards * widest] */
    float *bounds;                /* [widest] */
    float *adjusted;              /* [widest] */
};

/* Why a row was gathered. */
struct inquiry {
    int32_t draw;
    bool cutoff;
    bool normalizer;
};

struct sample_scratch {
    size_t widest;
    float *cutoffs;            /* [draws] */
    double *normalizers;       /* [draws] NaN unless taken from the whole row */
    char *mine;                /* [draws] summaries */
    char *everyone;            /* [shards, draws] */
    struct inquiry *inquiries; /* [threads] */
    float *gathered;           /* [threads, shards * widest] */
    float *padded;             /* [widest] */
    struct sample_thread *threads;
};

struct sample_job {
    const struct tuned *tuned;
    const struct batch *batch;
    const float *logits;
    size_t summary_bytes;
    int32_t inquiry_count;
};

static size_t summary_bytes(int32_t longest_list)
{
    return sizeof(struct summary) + (size_t)longest_list * sizeof(struct token_logprob);
}

static struct summary *summary_at(const struct sample_job *job, char *all, size_t index)
{
    return (struct summary *)(all + index * job->summary_bytes);
}

void tuned_sample_init(struct tuned *tuned)
{
    size_t draws = (size_t)backend_most_draws(&tuned->host.options);
    size_t shards = (size_t)tuned->host.options.collectives->count;
    size_t threads = (size_t)tuned->threads;
    size_t widest = (size_t)host_backend_widest_vocabulary(&tuned->host);
    size_t largest_summary = summary_bytes(backend_longest_list(&tuned->host.options));
    struct sample_scratch scratch = {
        .widest = widest,
        .cutoffs = tuned_allocate(tuned, draws, sizeof(float)),
        .normalizers = tuned_allocate(tuned, draws, sizeof(double)),
        .mine = tuned_allocate(tuned, draws, largest_summary),
        .everyone = tuned_allocate(tuned, shards * draws, largest_summary),
        .inquiries = tuned_allocate(tuned, threads, sizeof(struct inquiry)),
        .gathered = tuned_allocate(tuned, threads * shards * widest, sizeof(float)),
        .padded = tuned_allocate(tuned, widest, sizeof(float)),
        .threads = tuned_allocate(tuned, threads, sizeof(struct sample_thread)),
    };
    for (size_t i = 0; scratch.threads && i < threads; i++)
        scratch.threads[i] = (struct sample_thread){
            tuned_allocate(tuned, shards * widest, sizeof(int32_t)),
            tuned_allocate(tuned, shards * widest, sizeof(struct candidate)),
            tuned_allocate(tuned, widest, sizeof(float)), tuned_allocate(tuned, widest, sizeof(float))};
    tuned->sample = tuned_allocate(tuned, 1, sizeof scratch);
    if (tuned->sample)
        *tuned->sample = scratch;
}

static void apply_tallies(float *logits, const tally_t *tallies, int32_t count,
                          const struct sampling *sampling)
{
    enum {
        STRIDE = 32 /* nearly all tallies are zero, and are passed over this many at a time */
    };
    static const tally_t zeros[STRIDE];
    for (int32_t first = 0; first < count; first += STRIDE) {
        if (first + STRIDE <= count && memcmp(tallies + first, zeros, sizeof zeros) == 0)
            continue;
        for (int32_t i = first; i < MIN(first + STRIDE, count); i++)
            logits[i] = penalize(logits[i], tallies[i], sampling);
    }
}

/* A proposed token has another tally than the slot's, so its logit is worked out apart. */
static void apply_penalties(float *logits, const tally_t *tallies, struct range vocabulary,
                            const struct batch_draw *draw)
{
    struct {
        int32_t index;
        float logit;
    } proposed[SAMPLING_MAX_PROPOSALS];
    int32_t count = 0;
    for (int32_t back = 0; back < draw->depth; back++) {
        int32_t token = draw[-back].proposal;
        int32_t index = token - vocabulary.first;
        if (index < 0 || index >= vocabulary.count)
            continue;
        proposed[count].index = index;
        proposed[count++].logit =
            penalize(logits[index], tally_with_proposals(tallies[index], draw, token), &draw->sampling);
    }
    apply_tallies(logits, tallies, vocabulary.count, &draw->sampling);
    for (int32_t i = 0; i < count; i++)
        logits[proposed[i].index] = proposed[i].logit;
}

/* The compiler vectorizes this loop. */
static void apply_mask_word(float *values, uint32_t word)
{
#define FOUR_BITS(first) 1U << (first), 2U << (first), 4U << (first), 8U << (first)
    static const uint32_t bits[MASK_WORD_BITS] = {FOUR_BITS(0),  FOUR_BITS(4),  FOUR_BITS(8),  FOUR_BITS(12),
                                                  FOUR_BITS(16), FOUR_BITS(20), FOUR_BITS(24), FOUR_BITS(28)};
    for (int32_t i = 0; i < MASK_WORD_BITS; i++) {
        float value = values[i];
        values[i] = word & bits[i] ? value : -INFINITY;
    }
}

/* `values` has one for each token of this shard's slice. Those that the mask bars become minus infinity. */
static void apply_mask(float *values, const uint32_t *mask, struct range vocabulary)
{
    int32_t end = vocabulary.first + vocabulary.count;
    for (int32_t token = vocabulary.first; token < end;) {
        float *value = values + (token - vocabulary.first);
        if (token % MASK_WORD_BITS == 0 && end - token >= MASK_WORD_BITS) {
            if (mask[token / MASK_WORD_BITS] != UINT32_MAX)
                apply_mask_word(value, mask[token / MASK_WORD_BITS]);
            token += MASK_WORD_BITS;
        } else {
            *value = mask_allows(mask, token) ? *value : -INFINITY;
            token++;
        }
    }
}

/* out = this shard's logits as the draw sees them */
static void adjust(const struct tuned *tuned, const struct batch_draw *draw, const float *raw, float *out)
{
    const struct range vocabulary = tuned->host.vocabulary;
    memcpy(out, raw, vocabulary.count * sizeof *out);
    for (int32_t i = 0; i < draw->bias_count; i++) {
        int32_t index = draw->biases[i].token - vocabulary.first;
        if (index >= 0 && index < vocabulary.count)
            out[index] += draw->biases[i].bias;
    }
    if (draw_is_penalized(draw))
        apply_penalties(out, host_backend_tallies(&tuned->host, draw->slot), vocabulary, draw);
    if (draw->mask)
        apply_mask(out, draw->mask, vocabulary);
}

/* Closes the gaps between the shards' slices, so that every split gives the same row. Returns its length. */
static size_t join_slices(const struct tuned *tuned, float *row)
{
    const struct backend_options *options = &tuned->host.options;
    size_t length = 0;
    for (int32_t rank = 0; rank < options->collectives->count; rank++) {
        size_t start = rank * tuned->sample->widest;
        if (start != length)
            memmove(row + length, row + start, options->vocabulary[rank].count * sizeof *row);
        length += (size_t)options->vocabulary[rank].count;
    }
    return length;
}

static void bar_below(float *logits, size_t count, float cutoff)
{
    for (size_t i = 0; cutoff > -FLT_MAX && i < count; i++)
        logits[i] = logits[i] < cutoff ? -INFINITY : logits[i];
}

static void study_row(void *argument, int32_t item, int32_t thread)
{
    const struct sample_job *job = argument;
    const struct tuned *tuned = job->tuned;
    const struct sample_scratch *scratch = tuned->sample;
    float *row = scratch->gathered + item * scratch->widest * tuned->host.options.collectives->count;
    size_t count = join_slices(tuned, row);
    struct inquiry inquiry = scratch->inquiries[item];
    const struct batch_draw *draw = &job->batch->draws[inquiry.draw];
    if (inquiry.cutoff)
        scratch->cutoffs[inquiry.draw] =
            cutoff_find(tuned->kernels, &draw->sampling, row, count, scratch->threads[thread].indexes,
                        scratch->threads[thread].candidates);
    if (!inquiry.normalizer)
        return;
    if (draw_reports_processed(draw))
        bar_below(row, count, scratch->cutoffs[inquiry.draw]);
    float peak = tuned->kernels->largest(row, count);
    float scale = draw_logprob_scale(draw);
    scratch->normalizers[inquiry.draw] =
        peak + log(tuned->kernels->sum_exponentials(row, count, peak, scale)) / scale;
}

static void study_gathered_rows(struct sample_job *job)
{
    pool_run(job->tuned->pool, job->inquiry_count, study_row, job);
    job->inquiry_count = 0;
}

/* Shards may have unequal numbers of threads: each gathers the same rows in the same order all the same. */
static void gather_row(struct sample_job *job, struct inquiry inquiry)
{
    const struct tuned *tuned = job->tuned;
    const struct sample_scratch *scratch = tuned->sample;
    struct collectives *collectives = tuned->host.options.collectives;
    size_t count = (size_t)tuned->host.vocabulary.count;
    const float *raw = job->logits + inquiry.draw * count;
    if (inquiry.cutoff || draw_reports_processed(&job->batch->draws[inquiry.draw]))
        adjust(tuned, &job->batch->draws[inquiry.draw], raw, scratch->padded);
    else
        memcpy(scratch->padded, raw, count * sizeof *raw);
    collectives->all_gather(collectives, scratch->padded,
                            scratch->gathered + job->inquiry_count * scratch->widest * collectives->count,
                            scratch->widest * sizeof(float));
    scratch->inquiries[job->inquiry_count++] = inquiry;
    if (job->inquiry_count == tuned->threads)
        study_gathered_rows(job);
}

static void study_whole_rows(struct sample_job *job)
{
    const struct tuned *tuned = job->tuned;
    for (int32_t i = 0; i < job->batch->draw_count; i++) {
        const struct batch_draw *draw = &job->batch->draws[i];
        tuned->sample->cutoffs[i] = -FLT_MAX;
        tuned->sample->normalizers[i] = NAN;
        bool cutoff = !draw->is_given && sampling_cuts(draw->sampling);
        bool normalizer =
            tuned->host.options.compute.deterministic && draw->sampling.logprobs != SAMPLING_NO_LOGPROBS;
        bool together = cutoff && normalizer && (!draw_is_adjusted(draw) || draw_reports_processed(draw));
        if (cutoff)
            gather_row(job, (struct inquiry){i, .cutoff = true, .normalizer = together});
        if (normalizer && !together)
            gather_row(job, (struct inquiry){i, .normalizer = true});
    }
    study_gathered_rows(job);
}

/* Keeps the `limit` largest. Entries come in order of id, or ranked with later ids, so a tie leaves the lower
 * first. */
static void insert_top(struct sample *sample, int32_t limit, struct token_logprob entry)
{
    if (sample->top_count == limit && entry.logprob <= sample->top[limit - 1].logprob)
        return;
    int32_t place = MIN(sample->top_count, limit - 1);
    sample->top_count = place + 1;
    for (; place > 0 && sample->top[place - 1].logprob < entry.logprob; place--)
        sample->top[place] = sample->top[place - 1];
    sample->top[place] = entry;
}

/* One draw's view of this shard's slice. */
struct contest {
    const struct batch_draw *draw;
    const float *logits;  /* after biases and penalties */
    const uint32_t *mask; /* NULL if the draw has none, or if it has been applied to `logits` */
    float cutoff;
    uint64_t stream; /* of the noise */
};

/* Lists the tokens that the mask and the cutoff leave. Gives up, and returns false, if the mask allows more
 * than `most`. */
static bool list_allowed(const struct contest *contest, struct range vocabulary, size_t most,
                         int32_t *indexes, size_t *found)
{
    size_t allowed = 0;
    *found = 0;
    int32_t end = mask_words(vocabulary.first + vocabulary.count);
    for (int32_t word = vocabulary.first / MASK_WORD_BITS;
         allowed <= most && (word = mask_next_word(contest->mask, word, end)) < end; word++) {
        for (uint32_t bits = contest->mask[word]; bits; bits &= bits - 1, allowed++) {
            int32_t index = word * MASK_WORD_BITS + __builtin_ctz(bits) - vocabulary.first;
            if (index >= 0 && index < vocabulary.count && contest->logits[index] >= contest->cutoff)
                indexes[(*found)++] = index;
        }
    }
    return allowed <= most;
}

/* Lists the tokens that the mask allows and whose entry in `values` is at least `floor`. */
static size_t list_at_least(const struct tuned *tuned, const struct contest *contest, const float *values,
                            float floor, int32_t *indexes)
{
    const struct range vocabulary = tuned->host.vocabulary;
    size_t found = tuned->kernels->find_at_least(indexes, values, (size_t)vocabulary.count, floor);
    if (!contest->mask)
        return found;
    size_t kept = 0;
    for (size_t i = 0; i < found; i++)
        if (mask_allows(contest->mask, vocabulary.first + indexes[i]))
            indexes[kept++] = indexes[i];
    return kept;
}

/* Finds the first token that the mask allows and that has the largest entry in `values` among those, and puts
 * it in `scratch->indexes[0]`. `peak` is the largest entry of all. Only if the mask bars that one is it
 * applied to the whole row, in `scratch->bounds`. False if no allowed entry reaches `floor`. */
static bool find_highest(const struct tuned *tuned, const struct contest *contest, const float *values,
                         float peak, float floor, const struct sample_thread *scratch)
{
    if (peak < floor)
        return false;
    size_t found = list_at_least(tuned, contest, values, peak, scratch->indexes);
    if (found > 0 || !contest->mask)
        return found > 0;
    size_t count = (size_t)tuned->host.vocabulary.count;
    if (values != scratch->bounds)
        memcpy(scratch->bounds, values, count * sizeof *values);
    apply_mask(scratch->bounds, contest->mask, tuned->host.vocabulary);
    peak = tuned->kernels->largest(scratch->bounds, count);
    return peak >= floor && tuned->kernels->find_at_least(scratch->indexes, scratch->bounds, count, peak) > 0;
}

static float score_of(const struct contest *contest, int32_t first_token, int32_t index)
{
    float temperature = contest->draw->sampling.temperature;
    return temperature == 0 ? contest->logits[index]
                            : noise_score(contest->logits[index], 1 / temperature,
                                          noise_bits(contest->stream, first_token + index));
}

/* Lists the tokens whose upper bound reaches the score of one likely token. */
static size_t list_by_bounds(const struct tuned *tuned, const struct contest *contest,
                             const struct sample_thread *scratch)
{
    const struct cpu_kernels *kernels = tuned->kernels;
    const struct range vocabulary = tuned->host.vocabulary;
    size_t count = (size_t)vocabulary.count;
    kernels->bound_scores(scratch->bounds, contest->logits, vocabulary.count, contest->cutoff,
                          1 / contest->draw->sampling.temperature, contest->stream, vocabulary.first);
    if (!find_highest(tuned, contest, scratch->bounds, kernels->largest(scratch->bounds, count), -FLT_MAX,
                      scratch))
        return 0;
    float to_beat = score_of(contest, vocabulary.first, scratch->indexes[0]);
    return list_at_least(tuned, contest, scratch->bounds, to_beat - 0.01F - fabsf(to_beat) * 0x1p-20F,
                         scratch->indexes);
}

/* Lists in `indexes`, in order of id, a few tokens among which the winner is. A grammar's mask mostly allows
 * either very few tokens or nearly all, and in neither case is the row copied. */
static size_t find_contenders(const struct tuned *tuned, const struct contest *contest, float peak,
                              const struct sample_thread *scratch)
{
    size_t few = (size_t)tuned->host.vocabulary.count / FEW_TOKENS_DIVISOR;
    size_t found;
    if (contest->mask && list_allowed(contest, tuned->host.vocabulary, few, scratch->indexes, &found))
        return found;
    if (contest->draw->sampling.temperature == 0)
        return find_highest(tuned, contest, contest->logits, peak, contest->cutoff, scratch) ? 1 : 0;
    if (contest->cutoff > -FLT_MAX &&
        (found = list_at_least(tuned, contest, contest->logits, contest->cutoff, scratch->indexes)) < few)
        return found;
    return list_by_bounds(tuned, contest, scratch);
}

/* Sets this shard's candidate and its score, if it has one. */
static void nominate(const struct tuned *tuned, const struct batch_draw *draw, const float *raw, float cutoff,
                     const struct sample_thread *scratch, struct summary *summary)
{
    const struct range vocabulary = tuned->host.vocabulary;
    struct contest contest = {draw, raw, draw->mask, cutoff,
                              noise_stream(draw->sampling.key, draw->position)};
    float peak = summary->peak;
    if (draw_is_penalized(draw) || draw->bias_count > 0) {
        adjust(tuned, draw, raw, scratch->adjusted);
        contest.logits = scratch->adjusted;
        contest.mask = NULL;
        peak = tuned->kernels->largest(contest.logits, (size_t)vocabulary.count);
    }
    if (!isfinite(peak) || peak < cutoff)
        return;
    size_t found = find_contenders(tuned, &contest, peak, scratch);
    for (size_t i = 0; i < found; i++) {
        int32_t index = scratch->indexes[i];
        float score = score_of(&contest, vocabulary.first, index);
        if (score > summary->score) {
            summary->score = score;
            summary->winner = (struct token_logprob){vocabulary.first + index, raw[index]};
        }
    }
}

/* Lists this shard's likeliest tokens; or the draw's own list, with minus infinity for other shards' tokens.
 */
static void list_tokens(const struct tuned *tuned, const struct batch_draw *draw, const float *logits,
                        int32_t *indexes, struct summary *summary)
{
    const struct range vocabulary = tuned->host.vocabulary;
    int32_t wanted = draw->sampling.logprobs;
    struct sample list = {.top = summary->top};
    for (int32_t i = 0; draw->listed && i < wanted; i++) {
        int32_t index = draw->listed[i] - vocabulary.first;
        list.top[list.top_count++] = (struct token_logprob){
            draw->listed[i],
            index >= 0 && index < vocabulary.count && logits[index] > -INFINITY ? logits[index] : -INFINITY};
    }
    size_t found = wanted > 0 && !draw->listed ? cutoff_find_largest(tuned->kernels, (size_t)wanted, logits,
                                                                     (size_t)vocabulary.count, indexes)
                                               : 0;
    for (size_t i = 0; i < found; i++)
        insert_top(&list, wanted, (struct token_logprob){vocabulary.first + indexes[i], logits[indexes[i]]});
    summary->top_count = list.top_count;
}

static void summarize(void *argument, int32_t item, int32_t thread)
{
    const struct sample_job *job = argument;
    const struct tuned *tuned = job->tuned;
    const struct batch_draw *draw = &job->batch->draws[item];
    const struct range vocabulary = tuned->host.vocabulary;
    size_t count = (size_t)vocabulary.count;
    const float *logits = job->logits + item * count;
    const struct sample_thread *scratch = &tuned->sample->threads[thread];
    float cutoff = tuned->sample->cutoffs[item];
    struct summary *summary = summary_at(job, tuned->sample->mine, (size_t)item);

    *summary = (struct summary){.peak = tuned->kernels->largest(logits, count), .score = -INFINITY};
    if (!isfinite(summary->peak))
        return;
    int32_t given = draw->given_token - vocabulary.first;
    if (!draw->is_given) {
        nominate(tuned, draw, logits, cutoff, scratch, summary);
    } else if (given >= 0 && given < vocabulary.count && logits[given] > -INFINITY) {
        summary->winner = (struct token_logprob){draw->given_token, logits[given]};
        summary->score = 0;
    }
    if (draw->sampling.logprobs == SAMPLING_NO_LOGPROBS)
        return;
    if (draw_reports_processed(draw)) {
        adjust(tuned, draw, logits, scratch->adjusted);
        bar_below(scratch->adjusted, count, cutoff);
        logits = scratch->adjusted;
        summary->peak = tuned->kernels->largest(logits, count);
        if (summary->score == -INFINITY)
            return;
        summary->winner.logprob = logits[summary->winner.token - vocabulary.first];
    }
    summary->total = tuned->kernels->sum_exponentials(logits, count, summary->peak, draw_logprob_scale(draw));
    list_tokens(tuned, draw, logits, scratch->indexes, summary);
}

static void merge_list(const struct batch_draw *draw, const struct summary *summary, struct sample *result)
{
    for (int32_t i = 0; i < summary->top_count; i++) {
        if (!draw->listed)
            insert_top(result, draw->sampling.logprobs, summary->top[i]);
        else if (i == result->top_count)
            result->top[result->top_count++] = summary->top[i];
        else
            result->top[i].logprob = fmaxf(result->top[i].logprob, summary->top[i].logprob);
    }
}

static void merge(const struct sample_job *job, size_t index, struct sample *result)
{
    const struct sample_scratch *scratch = job->tuned->sample;
    const struct batch_draw *draw = &job->batch->draws[index];
    size_t draws = (size_t)job->batch->draw_count;
    size_t end = draws * job->tuned->host.options.collectives->count;
    float peak = -INFINITY;
    const struct summary *best = summary_at(job, scratch->everyone, index);
    for (size_t i = index; i < end; i += draws) {
        const struct summary *summary = summary_at(job, scratch->everyone, i);
        peak = fmaxf(peak, summary->peak);
        best = summary->score > best->score ? summary : best;
    }
    if (!isfinite(peak) || best->score == -INFINITY)
        return;
    result->chosen.token = best->winner.token;
    if (draw->sampling.logprobs == SAMPLING_NO_LOGPROBS)
        return;

    double scale = draw_logprob_scale(draw);
    double total = 0;
    for (size_t i = index; i < end; i += draws) {
        const struct summary *summary = summary_at(job, scratch->everyone, i);
        total += summary->total * exp(((double)summary->peak - peak) * scale);
        merge_list(draw, summary, result);
    }
    double normalizer = draw->sampling.logprob_mode & LOGPROBS_AS_LOGITS ? 0
                        : isnan(scratch->normalizers[index])             ? peak + log(total) / scale
                                                                         : scratch->normalizers[index];
    result->chosen.logprob = (float)((best->winner.logprob - normalizer) * scale);
    for (int32_t i = 0; i < result->top_count; i++)
        result->top[i].logprob = (float)((result->top[i].logprob - normalizer) * scale);
}

void tuned_sample(struct backend *backend, const struct batch *batch, const float *logits)
{
    struct tuned *tuned = (struct tuned *)backend;
    struct collectives *collectives = tuned->host.options.collectives;
    const struct sample_scratch *scratch = tuned->sample;
    size_t draws = (size_t)batch->draw_count;
    if (batch_defers_draws(batch))
        return;
    struct sample_job job = {tuned, batch, logits,
                             .summary_bytes =
                                 summary_bytes(draws_longest_list(batch->draws, batch->draw_count))};

    host_backend_start_samples(&tuned->host, batch);
    study_whole_rows(&job);
    pool_run(tuned->pool, batch->draw_count, summarize, &job);
    collectives->all_gather(collectives, scratch->mine, scratch->everyone, draws * job.summary_bytes);
    for (size_t i = 0; i < draws; i++)
        merge(&job, i, &tuned->host.samples[i]);
    host_backend_keep_samples(&tuned->host, batch);
}
