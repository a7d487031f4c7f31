/* The flags of `trireme bench`, named as in `vllm bench serve`. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "launcher/bench.h"
#include "launcher/option_rows.h"
#include "launcher/own_server.h"

#define BENCH(member) AT(bench.member)
#define LONGEST (1 << 24)

/* Choices stand in the order of their enums. */
static const struct option own[] = {
    {.help = "Target"},
    OPTION("base-url", "URL", TEXT, BENCH(base_url), NULL, "a running server, in place of --host and --port"),
    OPTION("host", "HOST", TEXT, BENCH(host), "127.0.0.1", "the server's host"),
    OPTION("port", "PORT", INTEGER, BENCH(port), NULL, "its port (8000; with MODEL, a free one)",
           RANGE(0, 65535)),
    OPTION("backend", "auto|openai=vllm|openai-chat", CHOICE, BENCH(backend), "auto",
           "completions or chat; auto follows --endpoint"),
    OPTION("endpoint", "PATH", TEXT, BENCH(endpoint), NULL, "where requests go (the backend's own route)"),
    OPTION("model", "NAME", TEXT, BENCH(model), NULL, "the model to ask for (the first in /v1/models)"),
    OPTION("lora-modules", "NAME...", TEXTS, BENCH(adapters), NULL,
           "the server's adapters to ask for instead"),
    OPTION("lora-assignment", "random|round-robin", CHOICE, BENCH(adapter_assignment), "random",
           "how a request gets one of them"),
    OPTION("header", "NAME=VALUE...", TEXTS, BENCH(headers), NULL,
           "more headers; a key goes in OPENAI_API_KEY"),
    OPTION("ready-check-timeout-sec", "SECONDS", NUMBER, BENCH(ready_seconds), "0",
           "how long to wait for the server", RANGE(0, 1e6)),
    OPTION("request-timeout", "SECONDS", NUMBER, BENCH(request_seconds), "21600", "a slower request fails",
           RANGE(0.001, 1e6)),

    {.help = "Workload"},
    OPTION("dataset-name", "random|prefix_repetition|sharegpt|custom=jsonl", CHOICE, BENCH(dataset), "random",
           "where prompts come from"),
    OPTION("dataset-path", "FILE", TEXT, BENCH(dataset_path), NULL, "for sharegpt and custom"),
    OPTION("num-prompts", "COUNT", INTEGER, BENCH(prompts), NULL,
           "requests (1000; in a sweep 4 per stream, at least 8)", RANGE(1, 1e7)),
    OPTION("seed", "SEED", INTEGER, BENCH(seed), "0", "for prompts and arrivals", RANGE(0, INT32_MAX)),
    OPTION("input-len", "TOKENS", INTEGER, BENCH(input_tokens), NULL,
           "overrides the input or suffix length below", RANGE(1, LONGEST)),
    OPTION("output-len", "TOKENS", INTEGER, BENCH(output_tokens), NULL,
           "overrides any dataset's output length", RANGE(1, LONGEST)),
    OPTION("random-input-len", "TOKENS", INTEGER, BENCH(random.input_tokens), "1024", "after the prefix",
           RANGE(1, LONGEST)),
    OPTION("random-output-len", "TOKENS", INTEGER, BENCH(random.output_tokens), "128",
           "always generated in full", RANGE(1, LONGEST)),
    OPTION("random-prefix-len", "TOKENS", INTEGER, BENCH(random.prefix_tokens), "0", "shared by every prompt",
           RANGE(0, LONGEST)),
    OPTION("random-range-ratio", "SHARE", NUMBER, BENCH(random.range_ratio), "0",
           "lengths vary by this much either way", RANGE(0, 1)),
    OPTION("prefix-repetition-prefix-len", "TOKENS", INTEGER, BENCH(repetition.prefix_tokens), "256",
           "the shared part", RANGE(0, LONGEST)),
    OPTION("prefix-repetition-suffix-len", "TOKENS", INTEGER, BENCH(repetition.suffix_tokens), "256",
           "each prompt's own part", RANGE(1, LONGEST)),
    OPTION("prefix-repetition-num-prefixes", "COUNT", INTEGER, BENCH(repetition.prefixes), "10",
           "prompts take them in turn", RANGE(1, 1e7)),
    OPTION("prefix-repetition-output-len", "TOKENS", INTEGER, BENCH(repetition.output_tokens), "128",
           "always generated in full", RANGE(1, LONGEST)),
    OPTION("sharegpt-output-len", "TOKENS", INTEGER, BENCH(sharegpt_output_tokens), NULL,
           "the most to generate (as many as the recorded answer)", RANGE(1, LONGEST)),
    OPTION("custom-output-len", "TOKENS", AUTOMATIC, BENCH(custom_output_tokens), "auto",
           "auto is a record's output_tokens, or 256", RANGE(1, LONGEST)),
    OPTION("disable-shuffle", NULL, SWITCH, BENCH(keep_order), NULL, "send a file's prompts in its order"),
    OPTION("token-ids", NULL, SWITCH, BENCH(token_ids), "true", "send random completions as ids, not words"),

    {.help = "Load"},
    OPTION("request-rate", "RATE", NUMBER, BENCH(request_rate), "inf", "arrivals per second",
           RANGE(1e-6, INFINITY)),
    OPTION("burstiness", "SHAPE", NUMBER, BENCH(burstiness), "1",
           "1 is Poisson, less is burstier, inf is even", RANGE(0.001, INFINITY)),
    OPTION("max-concurrency", "COUNT", INTEGER, BENCH(concurrency), NULL, "requests in flight (no limit)",
           RANGE(1, 1e7)),
    OPTION("sweep", "COUNT,...", TEXTS, BENCH(sweep), NULL,
           "run at each concurrency, and write an HTML report"),
    OPTION("num-warmups", "COUNT", INTEGER, BENCH(warmups), "0", "requests before the clock starts",
           RANGE(0, 1e7)),
    OPTION("ramp-up-strategy", "none|linear|exponential", CHOICE, BENCH(ramp), "none",
           "change the rate over the run"),
    OPTION("ramp-up-start-rps", "RATE", NUMBER, BENCH(ramp_start_rate), NULL, "the rate at the first request",
           RANGE(1e-6, 1e9)),
    OPTION("ramp-up-end-rps", "RATE", NUMBER, BENCH(ramp_end_rate), NULL, "the rate at the last",
           RANGE(1e-6, 1e9)),

    {.help = "Sampling (the server's defaults unless given)"},
    OPTION("temperature", "NUMBER", TEXT, BENCH(sampling.temperature), NULL, "0 is greedy"),
    OPTION("top-p", "NUMBER", TEXT, BENCH(sampling.top_p), NULL, "sent as top_p"),
    OPTION("top-k", "COUNT", TEXT, BENCH(sampling.top_k), NULL, "sent as top_k"),
    OPTION("min-p", "NUMBER", TEXT, BENCH(sampling.min_p), NULL, "sent as min_p"),
    OPTION("frequency-penalty", "NUMBER", TEXT, BENCH(sampling.frequency_penalty), NULL,
           "sent as frequency_penalty"),
    OPTION("presence-penalty", "NUMBER", TEXT, BENCH(sampling.presence_penalty), NULL,
           "sent as presence_penalty"),
    OPTION("repetition-penalty", "NUMBER", TEXT, BENCH(sampling.repetition_penalty), NULL,
           "sent as repetition_penalty"),
    OPTION("logprobs", "COUNT", TEXT, BENCH(sampling.logprobs), NULL,
           "alternatives to return for each token"),
    OPTION("ignore-eos", NULL, SWITCH, BENCH(ignore_end_tokens), NULL,
           "generate in full for a file's prompts too"),
    OPTION("extra-body", "JSON", TEXT, BENCH(extra_body), NULL, "more fields; a null removes one"),

    {.help = "Results"},
    OPTION("percentile-metrics", "METRIC,...", TEXT, BENCH(percentile_metrics), "ttft,tpot,itl,e2el",
           "the latencies to report"),
    OPTION("metric-percentiles", "PERCENT,...", TEXT, BENCH(percentiles), "99", "beside the mean and median"),
    OPTION("goodput", "METRIC:MS...", TEXTS, BENCH(goodput), NULL, "limits on ttft, tpot and e2el"),
    OPTION("save-result", NULL, SWITCH, BENCH(save_result), NULL, "write JSON, one line for each run"),
    OPTION("save-detailed", NULL, SWITCH, BENCH(save_detailed), NULL, "with each request's times and text"),
    OPTION("append-result", NULL, SWITCH, BENCH(append_result), NULL, "keep the lines that the file has"),
    OPTION("result-dir", "FOLDER", TEXT, BENCH(result_folder), NULL, "where files go (here)"),
    OPTION("result-filename", "FILE", TEXT, BENCH(result_name), NULL, "the JSON's name (bench-DATE.json)"),
    OPTION("report", "FILE", TEXT, BENCH(report_name), NULL, "a sweep's page (bench-DATE.html)"),
    OPTION("metadata", "KEY=VALUE...", TEXTS, BENCH(metadata), NULL, "recorded with the results"),
    OPTION("label", "TEXT", TEXT, BENCH(label), NULL, "the run's name"),
    IGNORED("trust-remote-code", NULL, SWITCH, "a model's code is never run"),
    OPTION("disable-tqdm", NULL, SWITCH, BENCH(quiet), NULL, "show no progress"),
};

struct option_table bench_option_table(void)
{
    return own_server_option_table(own, COUNT_OF(own));
}

bool bench_check_flags(const struct options *options, struct error *error)
{
    if (options->coordinator.model)
        return !options->bench.base_url ||
               FAIL(error,
                    "\"%s\" is a model to start a server for, and --base-url names a running one; to ask "
                    "that one for this model, use --model",
                    options->coordinator.model);

    /* vLLM's benchmark also takes --served-model-name and --tokenizer, so they are allowed without a
     * server. */
    struct options usual = {.config = options->config,
                            .coordinator.http.keys = options->coordinator.http.keys};
    usual.coordinator.served_names = options->coordinator.served_names;
    usual.coordinator.tokenizer = options->coordinator.tokenizer;
    struct option_table table = bench_option_table();
    CHECK(option_parse(table, 0, NULL, &usual, NULL, error));
    usual.log_format = options->log_format; /* the benchmark has a log of its own */
    for (const struct option *option = table.options + COUNT_OF(own); option < table.options + table.count;
         option++)
        if (option->name && !option_is_equal(option, options, &usual))
            return FAIL(error,
                        "--%s is for a server that the benchmark starts; name its model: trireme bench "
                        "MODEL --%s ...",
                        option->name, option->name);
    return true;
}
