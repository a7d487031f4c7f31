#include "launcher/options.h"

#include "common/memory.h"
#include "launcher/option_rows.h"
#include "launcher/vllm_flags.h"

#define SERVER(member) AT(coordinator.member)
#define ENGINE(member) AT(coordinator.engine.member)

/* Choices stand in the order of their enums. */
static const struct option table[] = {
    {.help = "Server"},
    OPTION("config", "FILE", TEXT, AT(config), NULL, "more flags, as YAML; the command line wins"),
    OPTION("host", "HOST", TEXT, SERVER(host), "127.0.0.1", "the address to listen on"),
    OPTION("port", "PORT", INTEGER, SERVER(port), "8000", "the port; 0 takes a free one", RANGE(0, 65535)),
    OPTION("served-model-name", "NAME...", TEXTS, SERVER(served_names), NULL,
           "what requests call the model (MODEL)"),

    {.help = "Model"},
    OPTION("model", "MODEL", TEXT, SERVER(model), NULL, "another way to give MODEL",
           ONLY(COMMAND_SERVE | COMMAND_PULL)),
    OPTION("revision", "REVISION", TEXT, SERVER(revision), NULL, "a hub model's branch, tag or commit (main)",
           ONLY(COMMAND_SERVE | COMMAND_PULL)),
    OPTION("download-dir", "FOLDER", TEXT, AT(download_folder), NULL,
           "the hub's cache, in place of HF_HUB_CACHE", ONLY(COMMAND_SERVE | COMMAND_PULL)),
    OPTION("tokenizer", "MODEL", TEXT, SERVER(tokenizer), NULL,
           "take the tokenizer and chat template from here"),
    OPTION("chat-template", "TEMPLATE", TEXT, SERVER(chat_template), NULL,
           "a Jinja file, or the template itself"),
    OPTION("default-chat-template-kwargs", "JSON", TEXT, SERVER(template_variables), NULL,
           "variables for the template, unless a request sets them"),
    OPTION("generation-config", "auto|vllm|FOLDER", TEXT, SERVER(generation_source), "auto",
           "the sampling defaults: the model's, none, or a folder's"),
    OPTION("override-generation-config", "JSON", TEXT, SERVER(generation_override), NULL,
           "overrules keys of generation_config.json"),
    OPTION("hf-overrides", "JSON", TEXT, SERVER(task.overrides), NULL, "overrules keys of config.json"),
    OPTION("dtype", "auto|float32=float|float16=half|bfloat16", CHOICE, ENGINE(dtype), "auto",
           "the precision; auto follows the checkpoint"),
    OPTION("quantization", "none|int8|int4|fp8|gptq=gptq_marlin|awq=awq_marlin|compressed-tensors", CHOICE,
           ENGINE(quantization), "none",
           "int8, int4 and fp8 are made at load; a quantized checkpoint needs no flag", .alias = "-q"),
    OPTION("max-model-len", "TOKENS", AUTOMATIC, ENGINE(max_context), "auto",
           "prompt plus output; auto fits it to memory", RANGE(2, 1 << 26)),
    OPTION("load-format", "auto|safetensors|dummy", CHOICE, ENGINE(load_format), "auto",
           "dummy makes random weights from config.json"),

    {.help = "Task"},
    OPTION("task",
           "auto|generate|embed=embedding|classify=seq_cls|reward=prm|score=reranker|"
           "generative_reranker|token_classify",
           CHOICE, SERVER(task.task), "auto", "what the model is served for; auto asks its folder"),
    OPTION("convert", "auto|none|embed|classify|reward", CHOICE, SERVER(task.convert), "auto",
           "another way to give --task"),
    OPTION("runner", "auto|generate|pooling", CHOICE, SERVER(task.runner), "auto",
           "pooling makes a generative model embed"),
    OPTION("pooler-config", "JSON", TEXT, SERVER(task.pooler), NULL,
           "overrules the folder's pooling and activation", .alias = "--override-pooler-config"),

    {.help = "Replies"},
    OPTION("response-role", "ROLE", TEXT, SERVER(api.response_role), "assistant",
           "the role of a chat's reply"),
    OPTION("return-tokens-as-token-ids", NULL, SWITCH, SERVER(api.tokens_as_ids), NULL,
           "spell tokens in logprobs as token_id:N"),
    OPTION("enable-force-include-usage", NULL, SWITCH, SERVER(api.force_usage), NULL,
           "send the usage in every stream"),

    {.help = "Tools and reasoning"},
    OPTION("tool-call-parser", "auto|hermes|llama3_json|mistral", CHOICE, SERVER(call_format), "auto",
           "auto asks the chat template"),
    OPTION("reasoning-parser", "auto|none|qwen3=deepseek_r1", CHOICE, SERVER(reasoning_parser), "auto",
           "whether <think> is split from content"),

    {.help = "Layout"},
    OPTION("tensor-parallel-size", "SHARDS", AUTOMATIC, ENGINE(layout.tensor_shards), "auto",
           "auto uses every rank or slot, else the fewest GPUs that fit, or 1", RANGE(1, 4096),
           .alias = "-tp"),
    OPTION("tensor-parallel-size", "RANKS", AUTOMATIC, ENGINE(layout.tensor_shards), "auto",
           "how many to start; auto is one for each slot or GPU, or 1", RANGE(1, 4096), .alias = "-tp",
           ONLY(COMMAND_DOCTOR)),
    OPTION("pipeline-parallel-size", "STAGES", INTEGER, ENGINE(layout.stages), "1",
           "split the layers over stages of -tp shards each", RANGE(1, 1024), .alias = "-pp"),
    OPTION("data-parallel-size", "REPLICAS", INTEGER, AT(replicas), "1", "whole copies of the model",
           RANGE(1, 1024), .alias = "-dp"),
    OPTION("tensor-split", "SHARE,...", SHARES, ENGINE(layout.shares), NULL,
           "unequal parts for unequal devices, such as 3,2,2", RANGE(1e-6, 1e15)),
    OPTION("hostfile", "FILE", TEXT, AT(hostfile), NULL, "the hosts to start shards on, in Open MPI's form",
           ONLY(COMMAND_SERVE | COMMAND_DOCTOR)),
    OPTION("deterministic", NULL, SWITCH, ENGINE(deterministic), NULL,
           "the same bits for any layout on CPUs, and under any load on GPUs"),
    OPTION("device", "auto|cpu|cuda", CHOICE, ENGINE(device), "auto", "where to compute",
           ONLY(COMMAND_SERVE | COMMAND_DOCTOR)),
    OPTION("threads", "COUNT", AUTOMATIC, ENGINE(threads), "auto",
           "per shard; auto is its share of the cores", RANGE(1, 1024)),
    OPTION("cpu-kernels", "auto|scalar|avx2|avx512|neon", CHOICE, ENGINE(cpu_kernels), "auto",
           "the instruction set"),
    OPTION("disable-custom-all-reduce", NULL, SWITCH, ENGINE(mpi_collectives), NULL,
           "use MPI, not shared memory, within one host"),

    {.help = "Memory"},
    OPTION("kv-cache-memory-bytes", "BYTES", BYTES, ENGINE(kv_bytes), "auto",
           "each shard's KV cache, such as 512M or 2G", RANGE(1, 0x1p50)),
    OPTION("kv-cache-dtype", "auto|fp8=fp8_e4m3", CHOICE, ENGINE(fp8_kv), "auto", "auto follows --dtype"),
    OPTION("gpu-memory-utilization", "SHARE", NUMBER, ENGINE(gpu_memory_utilization), "0.9",
           "how much of each GPU's memory to use", RANGE(0.001, 1)),
    OPTION("enforce-eager", NULL, SWITCH, ENGINE(enforce_eager), NULL, "use no CUDA graphs"),

    {.help = "Scheduler"},
    OPTION("max-num-seqs", "COUNT", INTEGER, ENGINE(max_sequences), "256", "sequences that run at once",
           RANGE(1, 1 << 14)),
    OPTION("max-num-batched-tokens", "TOKENS", AUTOMATIC, ENGINE(max_rows), "auto",
           "tokens per step; auto is 512 on a CPU, 8192 on a GPU", RANGE(1, 1 << 18)),
    OPTION("enable-prefix-caching", NULL, SWITCH, SERVER(prefix_caching), "true", "reuse shared prefixes"),

    {.help = "Faults"},
    OPTION("step-timeout", "SECONDS", NUMBER, ENGINE(step_timeout), "60",
           "give up shards that are silent or stuck for so long", RANGE(0.5, 1e6)),
    OPTION("group-timeout", "SECONDS", NUMBER, SERVER(limits.group_timeout), "300",
           "give up when no shards come, or their start makes no progress", RANGE(0.1, 1e9)),
    OPTION("max-restarts", "COUNT", INTEGER, SERVER(limits.max_restarts), "6",
           "give up after so many failed restarts in a row", RANGE(0, 1e9)),
    OPTION("shutdown-timeout", "SECONDS", NUMBER, SERVER(shutdown_timeout), "300",
           "how long requests may go on after SIGTERM", RANGE(0, 1e9)),

    {.help = "Link"},
    OPTION("link-listen", "HOST:PORT", TEXT, AT(link_listen), NULL,
           "let groups of shards join here, with the secret in TRIREME_LINK_TOKEN"),
    OPTION("connect-timeout", "SECONDS", NUMBER, AT(connect_timeout), "60",
           "how long to wait for the coordinator", RANGE(0.1, 1e6), ONLY(COMMAND_SHARD)),
    OPTION("coordinator", "HOST:PORT", TEXT, AT(link_address), NULL, "the coordinator's --link-listen",
           ONLY(COMMAND_SHARD)),
};

struct option_table options_for(enum command command)
{
    static ARRAY(struct option) rows;
    struct option_table others = vllm_flags();
    for (size_t i = rows.count; i < COUNT_OF(table) + others.count; i++)
        ARRAY_PUSH(&rows, i < COUNT_OF(table) ? table[i] : others.options[i - COUNT_OF(table)]);
    return (struct option_table){rows.items, rows.count,
                                 command == COMMAND_COORDINATOR ? COMMAND_SERVE : command};
}
