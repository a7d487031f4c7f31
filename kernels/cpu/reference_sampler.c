#include "kernels/cpu/reference_sampler.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/noise.h"

struct ranked {
    int32_t token;
    float logit;
};

static int by_logit_then_id(const void *left, const void *right)
{
    const struct ranked *a = left;
    const struct ranked *b = right;
    return a->logit != b->logit ? (a->logit > b->logit ? -1 : 1) : a->token - b->token;
}

static float adjust(const struct host_backend *host, const struct batch_draw *draw, int32_t token,
                    float logit)
{
    for (int32_t i = 0; i < draw->bias_count; i++)
        logit += draw->biases[i].token == token ? draw->biases[i].bias : 0;
    if (draw_is_penalized(draw)) {
        tally_t tally = host_backend_tallies(host, draw->slot)[token - host->vocabulary.first];
        logit = penalize(logit, tally_with_proposals(tally, draw, token), &draw->sampling);
    }
    return !draw->mask || mask_allows(draw->mask, token) ? logit : -INFINITY;
}

/* Ranks the whole vocabulary, as `draw` adjusts it unless that is NULL. Returns how many tokens have a logit
 * above minus infinity, or 0 if one is infinite. */
static int32_t rank_tokens(struct reference_sampler *sampler, const float *logits,
                           const struct batch_draw *draw)
{
    const struct backend_options *options = &sampler->host->options;
    size_t widest = (size_t)host_backend_widest_vocabulary(sampler->host);
    float *all = sampler->gathered + widest;
    const struct range own = sampler->host->vocabulary;
    for (int32_t i = 0; i < own.count; i++)
        sampler->gathered[i] = draw ? adjust(sampler->host, draw, own.first + i, logits[i]) : logits[i];
    options->collectives->all_gather(options->collectives, sampler->gathered, all, widest * sizeof(float));

    int32_t count = 0;
    for (int32_t rank = 0; rank < options->collectives->count; rank++, all += widest)
        for (int32_t i = 0; i < options->vocabulary[rank].count; i++)
            if (all[i] > -INFINITY)
                sampler->ranking[count++] = (struct ranked){options->vocabulary[rank].first + i, all[i]};
    qsort(sampler->ranking, (size_t)count, sizeof *sampler->ranking, by_logit_then_id);
    return count > 0 && isinf(sampler->ranking[0].logit) ? 0 : count;
}

static double total_weight(const struct ranked *ranking, int32_t count, double temperature)
{
    double total = 0;
    for (int32_t i = 0; i < count; i++)
        total += exp(((double)ranking[i].logit - ranking[0].logit) / temperature);
    return total;
}

static int32_t with_ties(const struct ranked *ranking, int32_t count, int32_t kept)
{
    while (kept < count && ranking[kept].logit == ranking[kept - 1].logit)
        kept++;
    return kept;
}

/* How many tokens the filters leave. */
static int32_t count_kept(const struct ranked *ranking, int32_t count, const struct sampling *sampling)
{
    if (sampling->temperature == 0)
        return count;
    if (sampling->top_k > 0 && sampling->top_k < count)
        count = with_ties(ranking, count, sampling->top_k);
    if (sampling->top_p < 1) {
        double wanted = sampling->top_p * total_weight(ranking, count, sampling->temperature);
        int32_t kept = 0;
        do
            wanted -= exp(((double)ranking[kept++].logit - ranking[0].logit) / sampling->temperature);
        while (wanted > 0 && kept < count);
        count = with_ties(ranking, count, kept);
    }
    while (ranking[count - 1].logit < min_p_floor(sampling, ranking[0].logit))
        count--;
    return count;
}

static const struct ranked *draw_token(const struct ranked *ranking, int32_t count,
                                       const struct batch_draw *draw)
{
    const struct sampling *sampling = &draw->sampling;
    if (sampling->temperature == 0)
        return ranking;
    uint64_t stream = noise_stream(sampling->key, draw->position);
    const struct ranked *winner = ranking;
    float best = -INFINITY;
    for (const struct ranked *entry = ranking; entry < ranking + count; entry++) {
        float score = noise_score(entry->logit, 1 / sampling->temperature, noise_bits(stream, entry->token));
        if (score > best || (score == best && entry->token < winner->token)) {
            best = score;
            winner = entry;
        }
    }
    return winner;
}

/* `ranking` has the tokens that count for the logprobs. */
static void add_logprobs(const struct ranked *ranking, int32_t count, const struct batch_draw *draw,
                         int32_t token, struct sample *result)
{
    double scale = draw_logprob_scale(draw);
    double normalizer = draw->sampling.logprob_mode & LOGPROBS_AS_LOGITS
                            ? 0
                            : ranking[0].logit * scale + log(total_weight(ranking, count, 1 / scale));
    int32_t wanted = draw->sampling.logprobs;
    for (int32_t i = 0; draw->listed && i < wanted; i++)
        result->top[result->top_count++] = (struct token_logprob){draw->listed[i], -INFINITY};
    for (int32_t place = 0; place < count; place++) {
        struct token_logprob entry = {ranking[place].token,
                                      (float)(ranking[place].logit * scale - normalizer)};
        if (entry.token == token)
            result->chosen = entry;
        if (!draw->listed && place < wanted)
            result->top[result->top_count++] = entry;
        for (int32_t i = 0; draw->listed && i < wanted; i++)
            if (draw->listed[i] == entry.token)
                result->top[i] = entry;
    }
}

static void sample_one(struct reference_sampler *sampler, const struct batch_draw *draw, const float *logits,
                       struct sample *result)
{
    int32_t count = rank_tokens(sampler, logits, draw);
    if (count == 0)
        return;
    int32_t kept = draw->is_given ? count : count_kept(sampler->ranking, count, &draw->sampling);
    int32_t token = draw->is_given ? draw->given_token : draw_token(sampler->ranking, kept, draw)->token;
    if (draw->sampling.logprobs == SAMPLING_NO_LOGPROBS) {
        result->chosen.token = token;
        return;
    }
    if (draw_reports_processed(draw))
        count = kept;
    else if (draw_is_adjusted(draw))
        count = rank_tokens(sampler, logits, NULL);
    add_logprobs(sampler->ranking, count, draw, token, result);
}

void reference_sampler_init(struct reference_sampler *sampler, struct host_backend *host)
{
    size_t widest = (size_t)host_backend_widest_vocabulary(host);
    size_t shards = (size_t)host->options.collectives->count;
    sampler->host = host;
    sampler->gathered = memory_new((1 + shards) * widest, sizeof *sampler->gathered);
    sampler->ranking = memory_new(shards * widest, sizeof *sampler->ranking);
}

void reference_sampler_free(struct reference_sampler *sampler)
{
    free(sampler->gathered);
    free(sampler->ranking);
}

void reference_sampler_draw(struct reference_sampler *sampler, const struct batch *batch, const float *logits)
{
    struct host_backend *host = sampler->host;
    if (batch_defers_draws(batch))
        return;
    host_backend_start_samples(host, batch);
    for (int32_t i = 0; i < batch->draw_count; i++, logits += host->vocabulary.count)
        sample_one(sampler, &batch->draws[i], logits, &host->samples[i]);
    host_backend_keep_samples(host, batch);
}
