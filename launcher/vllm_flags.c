/* The lists follow vLLM 0.36, and keep the flags of earlier releases that command lines still have. Each word
 * is a flag:
 *
 *     name          a switch             name:true       a switch that may not be turned off
 *     name=         takes a value        name=a|b        only these values
 *     name=...      takes several        name={a|b}      only these keys
 *     name={}       takes JSON           name=!a|b       all values but these; likewise {!a|b}
 *     -x,name       has a short form too
 *
 * A flag that gets a row in options.c leaves these lists. */
#include "launcher/vllm_flags.h"

#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "launcher/option_rows.h"

struct group {
    const char *reason;
    const char *flags;
};

#define ONE_GRAMMAR_ENGINE "there is one grammar engine, and it has no settings"
#define NO_PYTHON "no Python code is run"
#define OWN_KERNELS "Trireme chooses among its own kernels"
#define ONE_COORDINATOR "one coordinator routes among all replicas, and `trireme shard` joins it"
#define NO_CLIENT_CERTIFICATES "there are no client certificates; let a proxy check them"

static const struct group without_effect[] = {
    /* Models and loading */
    {"a model's code is never run", "trust-remote-code code-revision= model-impl="},
    {"only the files that the model needs are downloaded", "ignore-patterns=..."},
    {"each shard reads its own slices of the safetensors files",
     "safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size= "
     "model-loader-extra-config={} use-tqdm-on-load release-weight-page-cache pt-load-map-location={} "
     "shuffle-safetensors-files max-parallel-loading-workers= enable-ep-weight-filter model-share-config={}"},
    {"no format that Trireme reads is deprecated", "allow-deprecated-quantization"},
    {"weights stay on their device; -tp and -pp spread them",
     "cpu-offload-gb= cpu-offload-params=... offload-backend= offload-group-size= offload-num-in-group= "
     "offload-prefetch-step= offload-params=..."},
    {"with --enable-admin-routes, /sleep always gives all of a device's memory back",
     "enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=... "
     "enable-nccl-comm-suspend"},
    {"weight transfer over NCCL is not supported; use /update_weights_from_disk or adapters",
     "weight-transfer-config={}"},
    {"no model that Trireme runs has such layers", "engram-config={} kv-sharing-fast-prefill enable-hc-sp"},

    /* Kernels */
    {"the kernels are compiled already", "-cc,compilation-config={} -O,optimization-level= ir-op-priority={} "
                                         "jit-monitor-mode= jit-monitor-verbose"},
    {OWN_KERNELS,
     "attention-backend= moe-backend= linear-backend= sparse-indexer-topk-backend= mamba-backend= "
     "mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend= kda-prefill-backend= "
     "kda-decode-backend= mm-encoder-attn-backend= enable-flashinfer-autotune kernel-config={} monokernel "
     "use-replayssm replayssm-buffer-len= lora-split-k-reduction= specialize-active-lora performance-mode= "
     "enable-flash-late-interaction disable-cascade-attn"},
    {"it is for vLLM's hardware plug-ins", "additional-config={}"},
    {"Trireme chooses which CUDA graphs to record",
     "cudagraph-capture-sizes=... cuda-graph-sizes=... max-cudagraph-capture-size= max-seq-len-to-capture="},
    {"a recurrent layer's state is always float32",
     "mamba-cache-dtype= mamba-ssm-cache-dtype= enable-mamba-cache-stochastic-rounding "
     "mamba-cache-philox-rounds="},
    {"sampling noise has one precision", "use-fp64-gumbel"},

    /* Caches */
    {"a KV page always holds 16 tokens", "block-size= prefix-match-unit="},
    {"the KV pool is allocated once, and --kv-cache-memory-bytes sizes it",
     "num-gpu-blocks-override= enable-extensible-kv-cache enable-cumem-allocator"},
    {"each kind of layer keeps its cache by its own rule",
     "disable-hybrid-kv-cache-manager mamba-block-size= mamba-cache-mode= "
     "enable-mamba-shared-prefix-checkpoint prefix-cache-retention-interval= swa-bounded-replay"},
    {"the caches have their own hashes", "prefix-caching-hash-algo= mm-hasher-algorithm="},
    {"a preempted sequence is computed again", "swap-space="},
    {"KV pages never leave a replica",
     "kv-transfer-config={} max-num-inflight-kv-loads= max-async-kv-loads-per-step="},
    {"there are no KV connectors", "kv-offloading-backend="},
    {"no cache events are published", "kv-events-config={} ec-events-config={}"},

    /* Scheduling */
    {"long prompts are always read in chunks, and share a step's rows",
     "enable-chunked-prefill disable-chunked-mm-input long-prefill-token-threshold= "
     "long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills= "
     "pp-microbatch-min-tokens= prefill-schedule-interval= enable-prefill-hold prefill-hold-ttft-weight= "
     "prefill-hold-max-wait="},
    {"--max-num-seqs and --max-num-batched-tokens size a step",
     "max-num-active-seqs= max-num-scheduled-tokens="},
    {"requests wait by priority, then by arrival",
     "scheduling-policy= cache-aware-admission-window= cache-aware-admission-threshold="},
    {"a sequence starts when its tokens fit the KV pool", "scheduler-reserve-full-isl watermark="},
    {"planning always overlaps the running step",
     "async-scheduling async-scheduling-depth= num-scheduler-steps="},

    /* Shards */
    {"shards run under MPI",
     "distributed-executor-backend= -dpb,data-parallel-backend= ray-workers-use-nsight "
     "enable-shm-tensor-arena mm-tensor-ipc="},
    {"a CPU shard binds itself to neighbouring cores, and mpirun can bind the others",
     "numa-bind numa-bind-nodes=... numa-bind-cpus=..."},
    {"--step-timeout and --group-timeout apply",
     "distributed-timeout-seconds= cpu-distributed-timeout-seconds= all2all-timeout-seconds= "
     "data-parallel-coordinator-startup-timeout-seconds= watchdog-config={}"},
    {"lost shards are always replaced, and their requests go on",
     "enable-fault-tolerance fault-tolerance-config={}"},
    {ONE_COORDINATOR,
     "-dpa,data-parallel-address= -dpp,data-parallel-rpc-port= dp-sync-interval= "
     "disable-nccl-for-dp-synchronization data-parallel-supervisor-port= dp-supervisor-probe-interval-s= "
     "dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= "
     "headless-client-handshake-address="},
    {"experts stay where they are placed, and their outputs meet in one all-reduce",
     "all2all-backend= enable-eplb eplb-config={} expert-placement-strategy= enable-elastic-ep "
     "elastic-ep-max-dp-size="},
    {"a step is not cut into microbatches",
     "enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule="},
    {"-dcp divides the KV cache in one way",
     "dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size="},
    {"each shard samples from its slice of the vocabulary", "enable-batch-sharded-sampling"},

    /* Adapters */
    {"any flag that names adapters turns them on", "enable-lora enable-prompt-adapter"},
    {"adapters that are not resident are read from their files", "max-cpu-loras="},
    {"prompt adapters take no slots", "max-prompt-adapters= max-prompt-adapter-token="},
    {"adapters are split so that they add no collective", "fully-sharded-loras"},
    {"adapters follow --dtype", "lora-dtype="},
    {"an adapter is applied whole, or refused",
     "enable-lora-embedding-modules enable-tower-connector-lora max-expert-lora-rank= "
     "enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels="},

    /* Images */
    {"the server fetches no URL and opens no file that a request names",
     "allowed-local-media-path= allowed-media-domains=..."},
    {"--image-cache-tokens and --max-image-memory size what is kept of images",
     "mm-processor-cache-gb= mm-processor-cache-type= mm-shm-cache-max-object-size-mb= "
     "mm-shm-cache-buffer-name= disable-mm-preprocessor-cache encoder-cache-size= ec-manager-config={} "
     "skip-mm-profiling"},
    {"the coordinator prepares images on the CPU",
     "mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize"},
    {"the vision tower has one layout, and follows --dtype",
     "mm-encoder-tp-mode= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= "
     "mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap"},
    {"videos are not taken", "video-pruning-rate= video-pruning-method="},

    /* Requests and replies */
    {"a request without a seed gets a random one", "seed="},
    {"/inference/v1/generate is always served", "enable-scale-out"},
    {"tool calls are always parsed", "enable-auto-tool-choice"},
    {"--reasoning-parser decides", "enable-reasoning"},
    {"usage always counts cached tokens", "enable-prompt-tokens-details"},
    {"/tokenizer_info is always served", "enable-tokenizer-info-endpoint"},
    {"every reply has an X-Request-Id", "enable-request-id-headers"},
    {"a request that uses this gets 400",
     "trust-request-chat-template enable-prompt-embeds enable-mm-embeds enable-prompt-token-ids"},
    {"replies have no system_fingerprint", "fingerprint-mode= fingerprint-value="},
    {"Cohere's routes and formats are not served", "cohere-is-reasoning-model cohere-format="},
    {"there is no Swagger page", "disable-fastapi-docs enable-offline-docs"},
    {ONE_GRAMMAR_ENGINE, "guided-decoding-backend="},
    {"each token is sent at once", "stream-interval="},
    {"only Responses and Messages streams are kept alive, by --stream-keep-alive",
     "sse-keep-alive-interval="},
    {"the coordinator has a fixed number of worker threads", "renderer-num-workers="},
    {NO_PYTHON, "endpoint-plugin-stop-timeout="},

    /* Logs and metrics */
    {"the log has no levels to choose", "log-level= uvicorn-log-level= logging-config={} log-error-stack"},
    {"replies are never logged", "enable-log-outputs enable-log-deltas"},
    {"--disable-log-requests turns off the lines of all routes", "disable-access-log-for-endpoints="},
    {"the metrics, statistics and traces have a fixed content",
     "show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets={} "
     "cudagraph-metrics enable-mfu-metrics enable-logging-iteration-details aggregate-engine-logging "
     "enable-server-load-tracking collect-detailed-traces=..."},
    {"there is no built-in profiler", "profiler-config={} enable-layerwise-nvtx-tracing"},
    {"vLLM's environment variables are not checked", "fail-on-environ-validation"},
};

static const struct group with_some_values[] = {
    {"the tokenizer and the chat template are those of the Hugging Face layout",
     "tokenizer-mode=auto|hf|slow|deepseek_v32|deepseek_v4"},
    {"config.json is always used", "config-format=auto|hf"},
    {"a text model's template gets strings", "chat-template-content-format=auto|string"},
    {ONE_GRAMMAR_ENGINE, "structured-outputs-config={backend|disable_fallback}"},
    {OWN_KERNELS ", and the model's config says what a token attends to",
     "-ac,attention-config={!use_non_causal}"},
    {"videos and audio are not taken, and images are decoded in one way", "media-io-kwargs={video|audio}"},
    {"a request may always have mm_processor_kwargs, within --max-image-pixels",
     "trust-request-mm-kwargs:true"},
    {"a tool is enforced if it is strict, or if tool_choice demands a call", "tool-strict-level=auto"},
    {"a Messages request turns thinking off as reasoning_effort \"none\" does",
     "anthropic-disabled-thinking-effort=auto|none"},
    {"replies carry no metrics; /metrics has them", "per-request-spec-decode-metrics=none"},
    {"an origin in --allowed-origins may use every method and header",
     "allowed-methods=[\"*\"] allowed-headers=[\"*\"]"},
    {NO_CLIENT_CERTIFICATES, "ssl-cert-reqs=0"},
    {"one coordinator always serves HTTP", "-asc,api-server-count=!0"},
    {"a prompt is not divided among shards; use -tp and -dcp", "-pcp,prefill-context-parallel-size=1"},
    {NO_PYTHON, "worker-cls=auto"},
};

static const struct group refused[] = {
    /* These would change answers. */
    {"a model's window always applies", "disable-sliding-window"},
    {"an FP8 KV cache has no scales", "calculate-kv-scales"},
    {"--kv-cache-dtype applies to all layers", "kv-cache-dtype-skip-layers=..."},
    {"--quantization has no settings", "quantization-config={}"},
    {"put rope_scaling in --hf-overrides", "rope-scaling={}"},
    {"put rope_theta in --hf-overrides", "rope-theta="},
    {"config.json is the model's own; change its keys with --hf-overrides", "hf-config-path="},
    {"give --tokenizer the folder that `trireme pull` prints", "tokenizer-revision="},
    {"the tokenizer is always loaded; a request may send token ids anyway", "skip-tokenizer-init"},
    {"put suppress_tokens in --override-generation-config", "masked-token-ids=..."},
    {"text is not watermarked", "watermark-config={}"},
    {"diffusion models are not served", "-dc,diffusion-config={}"},
    {"--reasoning-parser decides where reasoning starts and ends", "reasoning-config={}"},
    {"reasoning_effort reaches the chat template as it is", "reasoning-effort-map={}"},
    {"a request's tools reach the chat template whatever its tool_choice",
     "exclude-tools-when-tool-choice-none"},
    {"the server runs no tools", "tool-server="},
    {"an adapter is applied whole, and only to requests that name it",
     "lora-target-modules=... default-mm-loras={}"},
    {"the chat template decides where images stand", "interleave-mm-strings"},
    {"replies cannot carry this", "enable-return-routed-experts return-sampling-mask aux-output-config={} "
                                  "enable-per-request-metrics"},
    {"a request cannot dictate its tokens", "enable-trace-replay"},
    {NO_PYTHON, "middleware= logits-processors=... tool-parser-plugin= reasoning-parser-plugin= "
                "io-processor-plugin= model-class-overrides={} worker-extension-cls= scheduler-cls="},

    /* These say who may connect, or limit what a client can make the server do. */
    {"set HF_TOKEN", "hf-token="},
    {"the server listens on TCP only", "uds="},
    {"there is no gRPC", "grpc grpc-port="},
    {NO_CLIENT_CERTIFICATES, "ssl-ca-certs="},
    {"the ciphers are those that OpenSSL's configuration allows", "ssl-ciphers="},
    {"the certificate is read once, at start", "enable-ssl-refresh"},
    {"browsers send the key in a header, and no cookies", "allow-credentials"},
    {"use --max-header-bytes", "h11-max-incomplete-event-size= h11-max-header-count="},
    {"use --max-body-bytes", "max-tokenize-tokens="},
    {"use --max-queue-length and --max-buffered-bytes", "max-num-queued-reqs= max-num-queued-tokens="},
    {"set CUDA_VISIBLE_DEVICES", "device-ids="},

    /* These give the process a part in a larger system, which it could not play. */
    {ONE_COORDINATOR, "-dpn,data-parallel-rank= -dpr,data-parallel-start-rank= "
                      "-dpl,data-parallel-size-local= -dph,data-parallel-hybrid-lb "
                      "-dpe,data-parallel-external-lb -dpm,data-parallel-multi-port-external-lb"},
    {"one server renders, encodes and generates",
     "tokens-only mm-tensor-refs-config={} mm-encoder-only ec-transfer-config={}"},
    {"a process cannot be checkpointed", "checkpoint-prepare-on-startup"},
    {"give it in --speculative-config", "spec-method= spec-model= spec-tokens="},
};

/* The row points into `word`, which is cut up. */
static struct option read_word(char *word, const char *reason)
{
    struct option row = {.type = OPTION_SWITCH, .field = AT(ignored), .help = reason, .ignored = true};
    row.alias = *word == '-' ? strsep(&word, ",") : NULL;
    bool is_switch = !strchr(word, '=');
    row.name = strsep(&word, "=:");
    if (!is_switch) {
        bool is_list = strcmp(word, "...") == 0;
        bool is_json = *word == '{';
        if (is_json)
            *strchr(word++, '}') = '\0';
        word = is_list ? NULL : word;
        row.type = is_list ? OPTION_TEXTS : OPTION_TEXT;
        row.value_name = is_list ? "VALUE..." : is_json ? "JSON" : *word && *word != '!' ? word : "VALUE";
    }
    row.harmless = word && *word ? word : NULL;
    return row;
}

static void add_groups(struct option_rows *rows, const char *heading, const struct group *groups,
                       size_t count)
{
    ARRAY_PUSH(&rows->list, (struct option){.help = heading});
    for (const struct group *group = groups; group < groups + count; group++) {
        for (char *words = option_keep(memory_duplicate_string(group->flags)); words;) {
            struct option row = read_word(strsep(&words, " "), group->reason);
            if (groups == refused)
                row.harmless = row.type == OPTION_SWITCH ? "false" : "";
            if (!option_rows_have(rows->list.items, rows->list.count, row.name))
                ARRAY_PUSH(&rows->list, row);
        }
    }
}

void vllm_flags_add(struct option_rows *rows)
{
    add_groups(rows, "Accepted from vLLM's command lines, without effect", without_effect,
               COUNT_OF(without_effect));
    add_groups(rows, "Accepted from vLLM's command lines with some values only", with_some_values,
               COUNT_OF(with_some_values));
    add_groups(rows, "Refused, with the reason", refused, COUNT_OF(refused));
}

void vllm_flags_announce(const struct option_notes *given)
{
    for (int32_t i = 0; i < given->count; i++)
        log_info("--%s has no effect: %s", given->items[i]->name, given->items[i]->help);
}
