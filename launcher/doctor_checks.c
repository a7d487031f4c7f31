#include "launcher/doctor_checks.h"

#include <stdio.h>

#include "base/clock.h"
#include "kernels/cuda/latent_scratch.h"
#include "model/families/family.h"
#include "shard/serve/start.h"

/* Together these models use every type, head size, recurrent rule and weight format that has a kernel of its
 * own. Some have a second layer: a recurrent one, or one with larger heads. */
static const struct sample_model {
    const char *name;
    enum dtype dtype;
    int32_t head_size;
    enum weight_format quantization;
    bool adapters, experts, slides, encoder, latent;
    struct compute_settings compute;
    int32_t large_head_size, value_shortfall;
    struct recurrence_shape recurrence; /* of one rank */
} samples[] = {
    {"bfloat16 with adapters, heads of 128 and DeltaNet", DTYPE_BFLOAT16, 128, .adapters = true,
     .recurrence = {RECURRENCE_DELTA, 1, 1, 128, 128, 4}},
    {"FP8 weights and KV cache, heads of 128 and 192", DTYPE_BFLOAT16, 128, WEIGHT_FP8,
     .compute.kv_cache_dtype = KV_CACHE_FP8, .large_head_size = 192, .value_shortfall = 64},
    {"int4 experts in float16, heads of 64 and Mamba-2", DTYPE_FLOAT16, 64, WEIGHT_INT4, .experts = true,
     .recurrence = {RECURRENCE_MAMBA, 1, 2, 128, 64, 4}},
    {"int8 with sliding windows, heads of 256 and 512", DTYPE_BFLOAT16, 256, WEIGHT_INT8, .slides = true,
     .large_head_size = 512},
    {"--deterministic experts, heads of 96", DTYPE_BFLOAT16, 96, .experts = true,
     .compute.deterministic = true},
    {"an encoder in float16, heads of 64", DTYPE_FLOAT16, 64, .encoder = true},
    {"latent attention in bfloat16", DTYPE_BFLOAT16, LATENT_ROTATED, .latent = true},
};

enum {
    HIDDEN_SIZE = 128,
    CONTEXT = 32,
    SEQUENCES = 4,
};

static void add_second_layer(const struct sample_model *sample, int32_t ranks,
                             struct family_settings *settings)
{
    if (sample->recurrence.groups > 0) {
        settings->recurrent = (struct recurrent_spec){sample->recurrence, .most_step = 1};
        settings->recurrent.shape.groups *= ranks;
        settings->recurrent.order = sample->recurrence.rule == RECURRENCE_MAMBA ? ORDER_MAMBA : ORDER_APART;
        settings->mixers[settings->layers++] = MIXER_RECURRENT;
    }
    if (sample->large_head_size > 0) {
        settings->sliding_attention = settings->attention;
        settings->sliding_rope = settings->rope;
        settings->slides[0] = settings->has_sliding_rope = true;
        settings->attention.head_size = sample->large_head_size;
        settings->attention.value_shortfall = sample->value_shortfall;
        settings->layers++;
    }
}

/* Each rank gets one KV head, and one block of the MLP and of the vocabulary. */
static struct model_config config_of(const struct sample_model *sample, int32_t ranks)
{
    struct family_settings settings = {.layers = 1,
                                       .hidden_size = HIDDEN_SIZE,
                                       .norms.epsilon = 1e-5,
                                       .attention = {.query_heads = (sample->encoder ? 1 : 2) * ranks,
                                                     .kv_heads = ranks,
                                                     .head_size = sample->head_size,
                                                     .window = CONTEXT / 2,
                                                     .score_cap = sample->slides ? 50 : 0},
                                       .slides = {sample->slides},
                                       .rope = {.base = 10000, .amplitude = 1},
                                       .mlp.width = PARTITION_BLOCK * ranks,
                                       .experts = {.count = sample->experts ? 4 : 0, .per_token = 2}};
    struct model_config model = {.vocabulary_size = PARTITION_BLOCK * ranks,
                                 .max_context = CONTEXT,
                                 .dtype = sample->dtype,
                                 .pad_token = -1};
    if (sample->encoder) {
        settings.norms = (struct norm_spec){NORM_OF_STREAM, 1e-5, .layer_norm = true};
        settings.attention.reach = REACH_WHOLE_RUN;
        settings.attention.unrotated = sample->head_size;
        settings.mlp.form = MLP_PLAIN;
        settings.mlp.activation = ACTIVATION_GELU;
        model.encoder = model.embedding.learned_positions = true;
        model.task =
            (struct task_config){TASK_EMBED, HIDDEN_SIZE, .pooling_count = 1, .poolings = {POOLING_MEAN}};
    }
    if (sample->latent) {
        settings.mixers[0] = MIXER_LATENT;
        settings.latent = (struct latent_spec){.heads = 2 * ranks,
                                               .query_rank = HIDDEN_SIZE,
                                               .rank = LATENT_RANK,
                                               .rotated = LATENT_ROTATED,
                                               .unrotated = LATENT_UNROTATED,
                                               .value_size = LATENT_VALUE,
                                               .pairs = PAIRS_ADJACENT,
                                               .scale = 0.07F,
                                               .epsilon = 1e-6F};
    }
    add_second_layer(sample, ranks, &settings);
    struct error unused;
    CHECK(family_list_layers(NULL, &settings, &model.stack, &unused));
    return model;
}

static struct link_setup setup_of(const struct sample_model *sample, const struct collectives *ranks)
{
    struct compute_settings compute = sample->compute;
    compute.gpu_memory_utilization = 1;
    /* Only a back end with such long steps checks the kernels that expand latent vectors. */
    int32_t rows = sample->latent ? CUDA_LEAST_EXPANDED_ROWS : CONTEXT;
    return (struct link_setup){.options = {.compute = compute,
                                           .device = DEVICE_CUDA,
                                           .load_format = LOAD_DUMMY,
                                           .quantization = sample->quantization,
                                           .threads = 1,
                                           .max_sequences = SEQUENCES,
                                           .max_rows = rows,
                                           .max_loras = sample->adapters,
                                           .max_lora_rank = 8,
                                           .kv_bytes = 2 * MIB,
                                           .layout = layout_even(ranks->count, 1)},
                               .model = config_of(sample, ranks->count),
                               .seat = {ranks->seat, ranks->seats, ranks->seats}};
}

static void print_verdict(const struct sample_model *sample, const struct cuda_checks *checks,
                          const struct replacements *replaced, double seconds)
{
    printf("%s: %s; started in %.2f s\n", sample->name,
           replaced->count > 0 ? "FAULTS"
           : checks->count > 0 ? "right"
                               : "not checked",
           seconds);
    for (const struct replacement *each = replaced->items; each < replaced->items + replaced->count; each++)
        printf("    Warning: replaced %s by %s: %s\n", each->variant, each->replaced_by, each->reason);
    for (int32_t i = 0; i < checks->count; i++)
        printf("    %-30s %7.0f ms\n", checks->items[i].name, checks->items[i].seconds * 1e3);
    fflush(stdout);
}

bool doctor_check_gpus(struct collectives *ranks, const struct cuda_plugin *plugin, struct error *error)
{
    if (ranks->rank == 0)
        puts("\nThe start-up check, on small models with random weights");
    int32_t faulty = 0;
    for (const struct sample_model *sample = samples; sample < samples + COUNT_OF(samples); sample++) {
        struct link_setup setup = setup_of(sample, ranks);
        struct started started;
        double began = clock_seconds();
        bool ok = start_once(&started, &setup, ranks, error);
        if (ok && ranks->rank == 0)
            print_verdict(sample, plugin->list_checks(started.model.backend), &started.report.replaced,
                          clock_seconds() - began);
        faulty += started.report.replaced.count > 0;
        start_undo(&started);
        if (!ok) {
            error_prefix(error, "%s", sample->name);
            return false;
        }
    }
    return faulty == 0 ||
           FAIL(error,
                "the start-up check replaced a variant in %d of %zu models; a server would give right "
                "answers, but more slowly",
                faulty, COUNT_OF(samples));
}
