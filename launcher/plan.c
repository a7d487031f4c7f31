#include "launcher/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "coordinator/api/image_rules.h"
#include "coordinator/drafter_choice.h"
#include "hub/base.h"
#include "launcher/option_rows.h"

#define DEFAULT_SEQUENCE_LENGTH 2048
#define HARDWARE(member) AT(plan.hardware.member)
#define SIZE(flag, member, short_flag)                                                          \
    OPTION(flag, "COUNT", AUTOMATIC, AT(plan.wishes.member), "auto", "consider only this size", \
           RANGE(1, HARDWARE_MAX_DEVICES), .alias = (short_flag))

static const struct option own[] = {
    {.help = "Devices (this machine's unless given)"},
    OPTION("devices", "[COUNTx]KIND,...", TEXT, HARDWARE(devices), NULL,
           "h100, h200, gb200, b200, b300, a100, a100-40gb, l40s, l4, rtxpro6000, rtx4090 or cpu"),
    OPTION("devices-per-host", "COUNT", AUTOMATIC, HARDWARE(per_host), "auto", "auto is 8 GPUs, or 1 CPU",
           RANGE(1, HARDWARE_MAX_DEVICES)),
    OPTION("device-memory", "BYTES,...", TEXT, AT(plan.device_memory), NULL,
           "one size for all, or one for each"),
    OPTION("memory-bandwidth", "GB/S", NUMBER, HARDWARE(memory_gbps), NULL, "of each device",
           RANGE(0.001, 1e6)),
    OPTION("teraflops", "RATE", NUMBER, HARDWARE(teraflops), NULL, "of each device", RANGE(0.001, 1e6)),
    OPTION("link-bandwidth", "GB/S", NUMBER, HARDWARE(link_gbps), NULL,
           "a device's, one way, within its host", RANGE(0.001, 1e6)),
    OPTION("network-bandwidth", "GB/S", NUMBER, HARDWARE(network_gbps), NULL, "the same between hosts",
           RANGE(0.001, 1e6)),

    {.help = "Plan"},
    SIZE("tensor-parallel-size", tensor_shards, "-tp"),
    SIZE("pipeline-parallel-size", stages, "-pp"),
    SIZE("data-parallel-size", replicas, "-dp"),
    OPTION("sequence-length", "TOKENS", AUTOMATIC, AT(plan.sequence_length), "auto",
           "of each running sequence; auto is at most 2048", RANGE(1, 1 << 26)),
    OPTION("json", NULL, SWITCH, AT(plan.json), NULL, "print JSON, with every shard of every layout"),

    {.help = "As for serve"},
};

static const char *const borrowed[] = {"model",
                                       "revision",
                                       "task",
                                       "hf-overrides",
                                       "dtype",
                                       "quantization",
                                       "max-model-len",
                                       "decode-context-parallel-size",
                                       "tensor-split",
                                       "enable-expert-parallel",
                                       "device",
                                       "deterministic",
                                       "kv-cache-dtype",
                                       "kv-cache-memory-bytes",
                                       "gpu-memory-utilization",
                                       "max-loras",
                                       "max-lora-rank",
                                       "lora-saved-modules",
                                       "mm-processor-kwargs",
                                       "limit-mm-per-prompt",
                                       "language-model-only",
                                       "image-cache-tokens",
                                       "max-num-seqs",
                                       "speculative-decoding",
                                       "speculative-config",
                                       "max-num-batched-tokens"};

struct option_table plan_option_table(void)
{
    static struct option rows[COUNT_OF(own) + COUNT_OF(borrowed)];
    memcpy(rows, own, sizeof own);
    size_t count = COUNT_OF(own);
    struct option_table server = options_for(COMMAND_SERVE);
    for (const struct option *row = server.options; row < server.options + server.count; row++)
        for (size_t i = 0; row->name && i < COUNT_OF(borrowed); i++)
            if (strcmp(row->name, borrowed[i]) == 0)
                rows[count++] = *row;
    return (struct option_table){rows, count, COMMAND_SERVE};
}

/* Each size is parsed as the value of a flag, to take the same suffixes. */
static bool parse_sizes(const char *list, struct hardware_options *hardware, struct error *error)
{
    static const struct option row = OPTION("device-memory", "BYTES", BYTES, 0, NULL, "", RANGE(1, 0x1p50));
    char *copy = memory_duplicate_string(list);
    bool ok = true;
    for (char *rest = copy; ok && rest;) {
        char flag[] = "--device-memory";
        char *arguments[] = {flag, strsep(&rest, ",")};
        ok = hardware->memory_count < HARDWARE_MAX_DEVICES
                 ? option_parse((struct option_table){&row, 1, COMMAND_SERVE}, 2, arguments,
                                &hardware->memory[hardware->memory_count++], NULL, error)
                 : FAIL(error, "--device-memory has more than %d sizes", HARDWARE_MAX_DEVICES);
    }
    free(copy);
    return ok;
}

static bool add_drafter(const char *text, const char *folder, struct link_setup *setup, struct error *error)
{
    struct speculative_config config = {0};
    bool ok = !setup->options.speculates || (speculative_config_read(&config, text, error) &&
                                             drafter_choose(&config, folder, HUB_CONFIG, setup, error));
    speculative_config_free(&config);
    return ok;
}

static bool read_model(const struct options *options, struct question *question, struct error *error)
{
    struct link_setup *setup = &question->setup;
    setup->options = options->coordinator.engine;
    if (setup->options.max_lora_rank == 0)
        setup->options.max_lora_rank = ADAPTERS_USUAL_RANK;
    struct generation_config generation;
    char *folder =
        hub_resolve_base(options->coordinator.model, options->coordinator.revision, HUB_CONFIG, NULL, error);
    struct task_settings settings = {0};
    bool ok = folder && task_settings_load(&settings, folder, &options->coordinator.task, &setup->model,
                                           &generation, error);
    struct image_rules images;
    ok = ok && image_rules_load(&images, folder, &setup->model, &options->coordinator.api, error);
    task_settings_free(&settings);
    ok =
        ok && model_config_choose_context(&setup->model, setup->options.max_context, error) &&
        quantization_config_resolve(&setup->model.quantization, &setup->options.quantization, false, error) &&
        add_drafter(options->coordinator.speculative_config, folder, setup, error);
    free(folder);
    if (!ok)
        return false;
    int32_t context = setup->options.max_context ? setup->options.max_context : setup->model.max_context;
    int32_t length = options->plan.sequence_length;
    question->sequence_length = length ? length : MIN(context, DEFAULT_SEQUENCE_LENGTH);
    return length <= context ||
           FAIL(error, "--sequence-length is %d; the context is %d, so that is the most", length, context);
}

static bool make_plan(const struct options *options, struct question *question, struct answer *answer,
                      struct error *error)
{
    struct hardware_options hardware = options->plan.hardware;
    struct layout_wishes wishes = options->plan.wishes;
    wishes.shares = options->coordinator.engine.layout.shares;
    wishes.team_shards = options->coordinator.engine.layout.team_shards;
    struct layout least = {wishes.tensor_shards, MAX(wishes.stages, 1), .shares = wishes.shares};
    layout_follow_shares(&least);
    int32_t cpu_shards = MAX(least.tensor_shards ? least.tensor_shards : wishes.team_shards, 1) *
                         least.stages * MAX(wishes.replicas, 1);
    return (!options->plan.device_memory || parse_sizes(options->plan.device_memory, &hardware, error)) &&
           hardware_describe(&hardware, options->coordinator.engine.device, cpu_shards, &question->hardware,
                             error) &&
           read_model(options, question, error) && planner_answer(question, &wishes, answer, error);
}

int plan_command(const struct options *options)
{
    struct question *question = memory_new(1, sizeof *question);
    struct answer answer = {0};
    struct error error;
    bool ok = make_plan(options, question, &answer, &error);
    if (ok) {
        struct buffer out = {0};
        (options->plan.json ? planner_write_json : planner_write_table)(&out, question, &answer);
        fputs(out.data, stdout);
        buffer_free(&out);
        fflush(stdout);
        ok = answer.recommended || FAIL(&error, "no layout fits these devices");
    }
    if (!ok)
        log_error("%s", error.message);
    planner_free(&answer);
    free(question);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
