/* The start-up check of the kernels. Each case of kernels/check/ runs on a small back end of its own, on this
 * shard's GPU, so that it needs no other shard and leaves nothing behind. Products, sums and graphs are
 * checked where they are chosen: in linear_plans.c, exchange_check.c and graphs.c. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/check/cases.h"
#include "kernels/cuda/backend.h"

/* The cases multiply with the plainest kernel, so that a faulty product does not fail them too. */
static const unsigned FAST_PRODUCTS = VARIANT_BIT(VARIANT_THIN_PRODUCT) |
                                      VARIANT_BIT(VARIANT_QUANTIZED_PRODUCT) | VARIANT_BIT(VARIANT_BLAS) |
                                      VARIANT_BIT(VARIANT_ORDERED_PRODUCT);

static const unsigned OF_PREFILL =
    VARIANT_BIT(VARIANT_PREFILL_ATTENTION) | VARIANT_BIT(VARIANT_SPLIT_ATTENTION);
static const unsigned OF_MIXTURES = VARIANT_BIT(VARIANT_EXPERT_PRODUCT) | VARIANT_BIT(VARIANT_FUSION);

struct kernel_check {
    const char *name;
    const struct trial_case *tried;
    const void *detail;
    unsigned suspects; /* a VARIANT_BIT for each variant that it runs, or would if others were replaced */
    unsigned spared;   /* those that it does without, since it needs them only to read its results */
};

void cuda_note_check(struct cuda_backend *cuda, const char *name, double started)
{
    struct cuda_checks *checks = &cuda->checks;
    int32_t index = 0;
    while (index < checks->count && strcmp(checks->items[index].name, name) != 0)
        index++;
    CHECK(index < CUDA_MAX_CHECKS);
    checks->count = MAX(checks->count, index + 1);
    checks->items[index].name = name;
    checks->items[index].seconds += clock_seconds() - started;
}

/* False, with the reason, if the results are wrong. Not being able to try at all fails the back end. */
static bool passes(struct cuda_backend *cuda, const struct kernel_check *check, unsigned without,
                   struct error *reason)
{
    struct trial_setup setup;
    struct error obstacle;
    trial_set_up(&setup, &cuda->options, check->tried, check->detail);
    struct backend *subject = cuda_create_for_check(
        &setup.options, cuda->replaced | without | check->spared | FAST_PRODUCTS, &obstacle);
    if (!subject) {
        cuda_fail(cuda, "the start-up check of %s cannot go on: %s%s%s", check->name, reason->message,
                  reason->message[0] ? "; after that, " : "", obstacle.message);
        return false;
    }
    cuda_of(subject)->is_for_check = true;
    bool is_right = trial_compare(&setup, subject, check->tried, check->detail, reason);
    subject->ops->destroy(subject);
    return is_right;
}

/* Tries the check without some of its suspects, the fewest first, and replaces those that it passes without.
 */
static void find_culprits(struct cuda_backend *cuda, const struct kernel_check *check, struct error *reason)
{
    unsigned suspects = check->suspects & ~cuda->replaced;
    struct error first = *reason;
    for (int count = 1; count <= __builtin_popcount(suspects); count++) {
        for (unsigned some = suspects; some && !cuda->failed; some = (some - 1) & suspects) {
            if (__builtin_popcount(some) != count || !passes(cuda, check, some, reason))
                continue;
            for (enum variant variant = 0; variant < VARIANT_COUNT; variant++)
                if (some & VARIANT_BIT(variant))
                    cuda_replace(cuda, variant, "%s", first.message);
            return;
        }
    }
    cuda_fail(cuda, "the start-up check of %s failed, and there is no plainer variant: %s; " CUDA_REPORT_HINT,
              check->name, reason->message);
}

static void run_check(struct cuda_backend *cuda, struct kernel_check check)
{
    double started = clock_seconds();
    struct error reason = {""};
    if (!cuda->failed && !passes(cuda, &check, 0, &reason))
        find_culprits(cuda, &check, &reason);
    cuda_note_check(cuda, check.name, started);
    cuda->options.collectives->note_progress();
}

static void check_paged_attention(struct cuda_backend *cuda, const struct attention_shape *shape)
{
    run_check(cuda, (struct kernel_check){"prefill attention", &trial_prefill_attention, shape,
                                          .suspects = OF_PREFILL});
    run_check(cuda, (struct kernel_check){"decode attention", &trial_decode_attention, shape,
                                          .suspects = OF_PREFILL | VARIANT_BIT(VARIANT_DECODE_ATTENTION)});
}

/* In a team, gathered runs take the kernels of a shard that is alone, with the KV heads of its own queries.
 */
static void check_attention(struct cuda_backend *cuda, const struct attention_shape *shape)
{
    struct attention_shape alone = *shape;
    struct head_layout *heads = &alone.heads;
    alone.team = (struct team){0};
    heads->kv.first = heads->queries.first / heads->group_size;
    heads->kv.count =
        DIVIDE_UP(heads->queries.first + heads->queries.count, heads->group_size) - heads->kv.first;
    run_check(cuda,
              (struct kernel_check){"RoPE", &trial_rope, &alone, VARIANT_BIT(VARIANT_FUSION), OF_PREFILL});
    check_paged_attention(cuda, &alone);
    alone.team = shape->team;
    if (team_divides(&shape->team))
        check_paged_attention(cuda, &alone);
}

static void check_latent(struct cuda_backend *cuda, const struct latent *latent)
{
    unsigned of_absorbed = VARIANT_BIT(VARIANT_LATENT_ATTENTION) | VARIANT_BIT(VARIANT_HEAD_PRODUCT) |
                           VARIANT_BIT(VARIANT_SPLIT_ATTENTION);
    struct latent_shape alone = latent->shape;
    alone.team = (struct team){0};
    if (alone.heads == 0)
        return;
    run_check(cuda, (struct kernel_check){"latent attention", &trial_latent_short_runs, &latent->shape,
                                          .suspects = of_absorbed});
    if (latent->stretch_tokens > 0)
        run_check(cuda, (struct kernel_check){"latent attention", &trial_latent_long_runs, &alone,
                                              .suspects = VARIANT_BIT(VARIANT_EXPANDED_LATENTS)});
}

static void check_sparse(struct cuda_backend *cuda, const struct sparse_shape *shape)
{
    run_check(cuda, (struct kernel_check){"caches of entries", &trial_entries, .detail = shape});
    if (shape->most_selected > 0)
        run_check(cuda, (struct kernel_check){"the indexer", &trial_selection, shape,
                                              .suspects = VARIANT_BIT(VARIANT_INDEXER_SCORES)});
    if (shape->heads > 0 || team_all_heads(&shape->team).count > 0)
        run_check(cuda, (struct kernel_check){"sparse attention", &trial_sparse_attention, shape,
                                              .suspects = VARIANT_BIT(VARIANT_SPARSE_ATTENTION) |
                                                          VARIANT_BIT(VARIANT_SPLIT_ATTENTION)});
}

/* Whether this is the warm-up's first call of its kind, after the check was run. */
static bool is_unchecked(struct cuda_backend *cuda, enum late_check kind)
{
    bool is_new = cuda->checking && cuda->tuning && !cuda->recording && !cuda->checked_late[kind];
    cuda->checked_late[kind] |= is_new;
    /* Freeing a case's memory would wait for the stream too, but without a deadline. */
    return is_new && cuda_wait_for_stream(cuda);
}

void cuda_check_head_product(struct cuda_backend *cuda, const struct head_product *product)
{
    if (product->heads > 0 && is_unchecked(cuda, product->to_columns ? LATE_KEY_PRODUCT : LATE_VALUE_PRODUCT))
        run_check(cuda, (struct kernel_check){"the per-head product", &trial_head_product, product,
                                              .suspects = VARIANT_BIT(VARIANT_HEAD_PRODUCT)});
}

void cuda_check_streams(struct cuda_backend *cuda, const struct stream_mixing *mixing)
{
    if (!mixing->is_last && is_unchecked(cuda, LATE_STREAMS))
        run_check(cuda, (struct kernel_check){"hyper-connections", &trial_streams, .detail = mixing});
}

static void check_recurrence(struct cuda_backend *cuda, const struct recurrence_shape *shape)
{
    if (shape->groups == 0)
        return;
    run_check(cuda, (struct kernel_check){"recurrent layers, decoding", &trial_recurrent_decoding,
                                          .detail = shape});
    run_check(cuda, (struct kernel_check){"recurrent layers, prefill", &trial_recurrent_prefill, shape,
                                          .suspects = VARIANT_BIT(VARIANT_CHUNKED_RECURRENCE)});
}

static struct weight_example example_of(const struct weight *weight)
{
    struct weight_example example = {weight->matrix.shape, .is_reordered = weight->matrix.sources};
    if (weight->mixture) {
        const struct expert_routing *own = &weight->mixture->routing;
        struct weight_shape first = weight->mixture->gate_up.shape;
        example.routing = (struct expert_routing){own->experts, own->per_token, own->width,
                                                  .renormalize = own->renormalize};
        example.hidden = first.inputs;
        example.shape.activation = first.gated ? first.activation : ACTIVATION_SILU;
    }
    return example;
}

static bool are_routed_alike(struct weight_example one, struct weight_example other)
{
    struct expert_routing a = one.routing;
    struct expert_routing b = other.routing;
    return a.experts == b.experts && a.per_token == b.per_token && a.width == b.width &&
           a.renormalize == b.renormalize &&
           (a.experts == 0 || one.shape.activation == other.shape.activation);
}

/* Whether two weights are read by the same code. */
static bool are_alike(struct weight_example one, struct weight_example other)
{
    struct weight_shape a = one.shape;
    struct weight_shape b = other.shape;
    return a.format == b.format && are_routed_alike(one, other) && one.is_reordered == other.is_reordered &&
           a.inputs % QUANTIZE_GROUP == b.inputs % QUANTIZE_GROUP &&
           (a.scale_span == b.scale_span || (a.scale_span >= a.inputs && b.scale_span >= b.inputs));
}

static void check_weights(struct cuda_backend *cuda)
{
    ARRAY(struct weight_example) seen = {0};
    for (size_t i = 0; i < cuda->weights.count; i++) {
        struct weight_example example = example_of(cuda->weights.items[i]);
        bool is_new = example.shape.inputs > 0;
        for (size_t earlier = 0; is_new && earlier < seen.count; earlier++)
            is_new = !are_alike(example, seen.items[earlier]);
        if (!is_new)
            continue;
        ARRAY_PUSH(&seen, example);
        if (example.shape.format != WEIGHT_FLOAT)
            run_check(cuda,
                      (struct kernel_check){"quantized weights", &trial_weight_format, .detail = &example});
        if (example.routing.experts > 0)
            run_check(cuda,
                      (struct kernel_check){"experts", &trial_experts, &example, .suspects = OF_MIXTURES});
    }
    free(seen.items);
}

/* A model's mixtures are nearly always all alike. */
static bool routes_like(const struct mixture *one, const struct mixture *other)
{
    struct expert_routing a = one->routing;
    struct expert_routing b = other->routing;
    return a.experts == b.experts && a.per_token == b.per_token && a.scoring == b.scoring &&
           a.groups == b.groups && a.function.form == b.function.form && a.scales_input == b.scales_input &&
           !a.token_experts == !b.token_experts;
}

static void check_routing(struct cuda_backend *cuda)
{
    for (size_t i = 0; i < cuda->mixtures.count; i++) {
        const struct mixture *mixture = cuda->mixtures.items[i];
        if (i > 0 && routes_like(mixture, cuda->mixtures.items[i - 1]))
            continue;
        struct mixture_example example = {mixture->routing,
                                          mixture->held.count > 0 ? mixture->gate_up.shape.inputs
                                                                  : mixture->router.shape.inputs,
                                          .gate_limit = mixture->gate_up.shape.gate_limit,
                                          .lacks_experts = mixture->held.count < mixture->routing.experts};
        run_check(cuda, (struct kernel_check){"experts", &trial_routing, &example, .suspects = OF_MIXTURES});
    }
}

static void check_kernels(struct cuda_backend *cuda)
{
    const struct backend_options *options = &cuda->options;
    run_check(cuda, (struct kernel_check){"embeddings and norms", .tried = &trial_rows});
    for (int32_t i = 0; i < cuda->kind_count; i++) {
        if (cuda->kinds[i].is_of_team)
            continue;
        if (cuda->kinds[i].latent)
            check_latent(cuda, cuda->kinds[i].latent);
        else
            check_attention(cuda, &cuda->kinds[i].shape);
    }
    if (options->whole_runs.rows > 0)
        run_check(cuda, (struct kernel_check){"encoder attention", &trial_whole_attention, NULL,
                                              .suspects = VARIANT_BIT(VARIANT_WHOLE_ATTENTION)});
    for (size_t i = 0; i < cuda->sparses.count; i++)
        check_sparse(cuda, &cuda->sparses.items[i]->shape);
    for (size_t i = 0; i < cuda->recurrences.count; i++)
        check_recurrence(cuda, &cuda->recurrences.items[i]->shape);
    check_weights(cuda);
    check_routing(cuda);
    cuda_check_fused_rounding(cuda);
    if (options->max_lora_rank > 0)
        run_check(cuda, (struct kernel_check){"adapters", .tried = &trial_adapters});
    run_check(cuda, options->max_vectors > 0 ? (struct kernel_check){"pooling", .tried = &trial_pooling}
                                             : (struct kernel_check){"sampling", .tried = &trial_sampling});
}

bool cuda_run_start_check(struct backend *backend, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    if (!cuda_start_check_is_wanted())
        return true;
    cuda->checking = cuda->tuning = true;
    cuda_wait_for_stream(cuda);
    check_kernels(cuda);
    cuda_settle_variants(cuda);
    cuda_check_exchange(cuda);
    return cuda_report(cuda, error);
}
