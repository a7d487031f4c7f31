/* The text report. Its labels are those of `vllm bench serve`, because scripts search for them. */
#include <math.h>
#include <stdio.h>

#include "benchmarks/load/report.h"

#define LABEL_WIDTH 41
#define RULE "--------------------------------------------------"

static void write_row(struct buffer *out, const char *label, int decimals, double value)
{
    int width = snprintf(NULL, 0, "%s:", label);
    buffer_printf(out, "%s:%*s%.*f\n", label, width < LABEL_WIDTH ? LABEL_WIDTH - width : 1, "", decimals,
                  value);
}

static void write_metric(const struct report *report, const struct summary *summary, enum metric metric,
                         struct buffer *out)
{
    const char *name = metric_names[metric].abbreviation;
    const struct number_list *percentiles = &report->settings->percentiles;
    char label[64];
    int width = snprintf(label, sizeof label, "--- %s ", metric_names[metric].title);
    buffer_printf(out, "%s%s\n", label, &RULE[width]);
    snprintf(label, sizeof label, "Mean %s (ms)", name);
    write_row(out, label, 2, summary_mean(summary, metric));
    snprintf(label, sizeof label, "Median %s (ms)", name);
    write_row(out, label, 2, summary_percentile(summary, metric, 50));
    for (size_t i = 0; i < percentiles->count; i++) {
        snprintf(label, sizeof label, "P%g %s (ms)", percentiles->items[i], name);
        write_row(out, label, 2, summary_percentile(summary, metric, percentiles->items[i]));
    }
}

static void write_speculation(const struct summary *summary, struct buffer *out)
{
    buffer_append_string(out, "--- Speculative Decoding -------------------------\n");
    write_row(out, "Acceptance rate (%)", 2, summary_acceptance_rate(summary));
    write_row(out, "Acceptance length", 2, summary_acceptance_length(summary));
    write_row(out, "Drafts", 0, summary->drafted.drafts);
    write_row(out, "Draft tokens", 0, summary->drafted.tokens);
    write_row(out, "Accepted tokens", 0, summary->drafted.accepted);
}

void report_text(const struct report *report, const struct summary *summary, struct buffer *out)
{
    const struct settings *settings = report->settings;
    buffer_append_string(out, "============ Serving Benchmark Result ============\n");
    write_row(out, "Successful requests", 0, (double)summary->completed);
    write_row(out, "Failed requests", 0, (double)summary->failed);
    if (summary->concurrency)
        write_row(out, "Maximum request concurrency", 0, summary->concurrency);
    if (isfinite(settings->options->request_rate))
        write_row(out, "Request rate configured (RPS)", 2, settings->options->request_rate);
    write_row(out, "Benchmark duration (s)", 2, summary->seconds);
    write_row(out, "Total input tokens", 0, (double)summary->input_tokens);
    write_row(out, "Cached input tokens", 0, (double)summary->cached_tokens);
    write_row(out, "Total generated tokens", 0, (double)summary->output_tokens);
    write_row(out, "Request throughput (req/s)", 2, summary_rate(summary, (int64_t)summary->completed));
    if (settings->has_goodput)
        write_row(out, "Request goodput (req/s)", 2, summary_rate(summary, (int64_t)summary->good));
    write_row(out, "Output token throughput (tok/s)", 2, summary_rate(summary, summary->output_tokens));
    write_row(out, "Total token throughput (tok/s)", 2,
              summary_rate(summary, summary->input_tokens + summary->output_tokens));
    write_row(out, "Peak concurrent requests", 0, summary->most_in_flight);
    write_row(out, "Client CPU (% of a core)", 1, 100 * summary->client_seconds / summary->seconds);
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        if (settings->reported[metric] && summary->samples[metric].count)
            write_metric(report, summary, metric, out);
    if (summary->drafted.drafts > 0)
        write_speculation(summary, out);
    buffer_append_string(out, "==================================================\n");
}

static const enum metric sweep_metrics[] = {METRIC_TTFT, METRIC_TPOT, METRIC_E2EL};

void report_sweep_heading(const struct report *report, struct buffer *out)
{
    buffer_printf(out, "Latencies are in ms: median, then P%g.\n", report_tail(report));
    buffer_printf(out, "%7s %7s %7s %9s %10s", "streams", "done", "failed", "req/s", "out tok/s");
    if (report->settings->has_goodput)
        buffer_printf(out, " %9s", "good/s");
    for (size_t i = 0; i < COUNT_OF(sweep_metrics); i++)
        buffer_printf(out, " %9s %8s", metric_names[sweep_metrics[i]].abbreviation, "tail");
    buffer_append_byte(out, '\n');
}

void report_sweep_line(const struct report *report, const struct summary *summary, struct buffer *out)
{
    buffer_printf(out, "%7d %7zu %7zu %9.2f %10.1f", summary->concurrency, summary->completed,
                  summary->failed, summary_rate(summary, (int64_t)summary->completed),
                  summary_rate(summary, summary->output_tokens));
    if (report->settings->has_goodput)
        buffer_printf(out, " %9.2f", summary_rate(summary, (int64_t)summary->good));
    for (size_t i = 0; i < COUNT_OF(sweep_metrics); i++) {
        if (summary->samples[sweep_metrics[i]].count)
            buffer_printf(out, " %9.1f %8.1f", summary_percentile(summary, sweep_metrics[i], 50),
                          summary_percentile(summary, sweep_metrics[i], report_tail(report)));
        else
            buffer_printf(out, " %9s %8s", "-", "-");
    }
    buffer_append_byte(out, '\n');
}
