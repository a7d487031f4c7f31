#include "launcher/vllm_flags.h"

#include "base/log.h"
#include "base/memory.h"
#include "launcher/option_rows.h"

#define REFUSED(flag, value, reason) IGNORED(flag, value, TEXT, reason, .harmless = "")
#define OFF .harmless = "false"

#define OTHER_HOSTS "hosts come from --hostfile or mpirun"
#define ONE_GRAMMAR_ENGINE "there is one grammar engine, and it has no settings"
#define NO_PYTHON "no Python code is run"

static const struct option rows[] = {
    {.help = "Accepted from vLLM's command lines, without effect"},
    IGNORED("trust-remote-code", NULL, SWITCH, "a model's code is never run"),
    IGNORED("code-revision", "REVISION", TEXT, "a model's code is never run"),
    IGNORED("seed", "SEED", TEXT, "a request without a seed gets a random one"),
    IGNORED("max-logprobs", "COUNT", TEXT, "a request may ask for up to 20"),
    IGNORED("enable-auto-tool-choice", NULL, SWITCH, "tool calls are always parsed"),
    IGNORED("enable-reasoning", NULL, SWITCH, "--reasoning-parser decides"),
    IGNORED("enable-prompt-tokens-details", NULL, SWITCH, "usage always counts cached tokens"),
    IGNORED("enable-tokenizer-info-endpoint", NULL, SWITCH, "/tokenizer_info is always served"),
    IGNORED("guided-decoding-backend", "NAME", TEXT, ONE_GRAMMAR_ENGINE),
    IGNORED("enable-lora", NULL, SWITCH, "any flag that names adapters turns them on"),
    IGNORED("enable-prompt-adapter", NULL, SWITCH, "any flag that names adapters turns them on"),
    IGNORED("max-cpu-loras", "COUNT", TEXT, "adapters that are not resident are read from their files"),
    IGNORED("max-prompt-adapters", "COUNT", TEXT, "prompt adapters take no slots"),
    IGNORED("max-prompt-adapter-token", "TOKENS", TEXT, "prompt adapters take no slots"),
    IGNORED("fully-sharded-loras", NULL, SWITCH, "adapters are split so that they add no collective"),
    IGNORED("lora-dtype", "DTYPE", TEXT, "adapters follow --dtype"),
    IGNORED("enable-chunked-prefill", NULL, SWITCH, "long prompts are always read in chunks"),
    IGNORED("scheduling-policy", "NAME", TEXT, "requests wait by priority, then by arrival"),
    IGNORED("async-scheduling", NULL, SWITCH, "planning always overlaps the running step"),
    IGNORED("num-scheduler-steps", "COUNT", TEXT, "planning always overlaps the running step"),
    IGNORED("stream-interval", "TOKENS", TEXT, "each token is sent at once"),
    IGNORED("compilation-config", "JSON", TEXT, "the kernels are compiled already"),
    IGNORED("max-seq-len-to-capture", "TOKENS", TEXT, "a CUDA graph serves any length"),
    IGNORED("block-size", "TOKENS", TEXT, "a KV page always holds 16 tokens"),
    IGNORED("num-gpu-blocks-override", "COUNT", TEXT, "--kv-cache-memory-bytes sizes the pool"),
    IGNORED("swap-space", "GIB", TEXT, "a preempted sequence is computed again"),
    IGNORED("cpu-offload-gb", "GIB", TEXT, "weights stay on their device; -tp and -pp spread them"),
    IGNORED("kv-transfer-config", "JSON", TEXT, "KV pages never leave a replica"),
    IGNORED("distributed-executor-backend", "NAME", TEXT, "shards run under MPI"),
    IGNORED("distributed-timeout-seconds", "SECONDS", TEXT, "--step-timeout and --group-timeout apply"),
    IGNORED("master-addr", "HOST", TEXT, OTHER_HOSTS),
    IGNORED("master-port", "PORT", TEXT, OTHER_HOSTS),
    IGNORED("uvicorn-log-level", "LEVEL", TEXT, "the log has no levels to choose"),

    {.help = "Accepted from vLLM's command lines with these values only"},
    IGNORED("logprobs-mode", "raw_logprobs", TEXT, "logprobs are the model's own, before penalties and cuts",
            .harmless = "raw_logprobs"),
    IGNORED("tokenizer-mode", "auto|hf|slow", TEXT, "tokenizer.json is always used",
            .harmless = "auto|hf|slow"),
    IGNORED("config-format", "auto|hf", TEXT, "config.json is always used", .harmless = "auto|hf"),
    IGNORED("chat-template-content-format", "auto|string", TEXT, "a text model's template gets strings",
            .harmless = "auto|string"),
    IGNORED("structured-outputs-config", "JSON", TEXT, ONE_GRAMMAR_ENGINE,
            .harmless = "backend|disable_fallback"),
    IGNORED("nnodes", "1", TEXT, OTHER_HOSTS, .harmless = "1"),
    IGNORED("node-rank", "0", TEXT, OTHER_HOSTS, .harmless = "0"),

    {.help = "Refused, with the reason"},
    IGNORED("headless", NULL, SWITCH, "`trireme shard` joins another host's coordinator", OFF),
    IGNORED("disable-sliding-window", NULL, SWITCH, "a model's window always applies", OFF),
    IGNORED("calculate-kv-scales", NULL, SWITCH, "an FP8 KV cache has no scales", OFF),
    REFUSED("rope-scaling", "JSON", "put rope_scaling in --hf-overrides"),
    REFUSED("rope-theta", "BASE", "put rope_theta in --hf-overrides"),
    REFUSED("tokenizer-revision", "REVISION", "give --tokenizer the folder that `trireme pull` prints"),
    REFUSED("hf-token", "TOKEN", "set HF_TOKEN"),
    REFUSED("uds", "PATH", "the server listens on TCP only"),
    REFUSED("middleware", "CLASS", NO_PYTHON),
    REFUSED("logits-processors", "CLASS", NO_PYTHON),
    REFUSED("tool-parser-plugin", "FILE", NO_PYTHON),
};

struct option_table vllm_flags(void)
{
    return (struct option_table){rows, COUNT_OF(rows), COMMAND_SERVE};
}

void vllm_flags_announce(const struct option_notes *given)
{
    for (int32_t i = 0; i < given->count; i++)
        log_info("--%s has no effect: %s", given->items[i]->name, given->items[i]->help);
}
