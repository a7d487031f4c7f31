/* The HTML report: throughput against each latency in SVG, then the figures and the setup as tables. */
#include <math.h>
#include <string.h>

#include "base/utf8.h"
#include "benchmarks/load/report.h"

/* A plot's size, and the edges of its data area. */
enum {
    WIDTH = 520,
    HEIGHT = 340,
    LEFT = 64,
    RIGHT = 496,
    TOP = 52,
    BOTTOM = 292,
    MOST_TICKS = 6,
};

static const char style[] =
    ":root{color-scheme:light "
    "dark;--ink:#1c2430;--soft:#5b6675;--rule:#dde2e8;--median:#1668b8;--tail:#c8560c;"
    "--bad:#b3261e}"
    "@media(prefers-color-scheme:dark){:root{--ink:#e4e8ee;--soft:#9aa5b3;--rule:#39414c;--median:#6cb2f5;"
    "--tail:#f5a05c;--bad:#ff8a80}}"
    "body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);max-width:1080px;margin:2em auto;padding:0 1em;"
    "overflow-wrap:anywhere}"
    "h1{font-size:1.5em;margin:0}h2{font-size:1.15em;margin-top:1.6em}p{color:var(--soft)}.bad{color:var(--"
    "bad)}"
    "svg{width:520px;max-width:100%;margin:.5em 12px .5em 0;font-size:12px;fill:var(--soft)}"
    "svg line{stroke:var(--rule)}svg .title{font-size:14px;font-weight:600;fill:var(--ink)}"
    ".median{fill:var(--median)}.tail{fill:var(--tail)}polyline{stroke-width:2}"
    ".median polyline{fill:none;stroke:var(--median)}"
    ".tail polyline{fill:none;stroke:var(--tail);stroke-dasharray:5 4}"
    ".wide{overflow-x:auto}.wide table{width:100%;white-space:nowrap}"
    "table{border-collapse:collapse;font-variant-numeric:tabular-nums}"
    "th,td{padding:.3em .6em;border-bottom:1px solid var(--rule);text-align:left}"
    ".wide th,.wide td{text-align:right}";

struct page {
    const struct report *report;
    const struct summary *points;
    size_t count;
    struct buffer *out;
};

static void write_escaped(struct buffer *out, const char *text)
{
    while (*text) {
        size_t plain = strcspn(text, "&<>\"'");
        utf8_append_lossy(out, text, plain);
        text += plain;
        if (*text)
            buffer_printf(out, "&#%d;", *text++);
    }
}

static double throughput(const struct summary *point)
{
    return summary_rate(point, point->output_tokens);
}

/* From zero to a round number, in steps of 1, 2 or 5 times a power of ten. */
struct axis {
    double step;
    int ticks;
};

static struct axis fit_axis(double largest)
{
    largest = largest > 0 ? largest : 1;
    double power = pow(10, floor(log10(largest / MOST_TICKS)));
    double ratio = largest / MOST_TICKS / power;
    double step = power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
    return (struct axis){step, (int)ceil(largest / step)};
}

static double place(struct axis axis, double value, double from, double to)
{
    return from + (to - from) * value / (axis.step * axis.ticks);
}

static void write_grid(struct buffer *out, struct axis across, struct axis up)
{
    for (int tick = 0; tick <= across.ticks; tick++) {
        double x = place(across, tick * across.step, LEFT, RIGHT);
        buffer_printf(out,
                      "<line x1='%.1f' x2='%.1f' y1='%d' y2='%d'/>"
                      "<text x='%.1f' y='%d' text-anchor='middle'>%.10g</text>",
                      x, x, TOP, BOTTOM, x, BOTTOM + 17, tick * across.step);
    }
    for (int tick = 0; tick <= up.ticks; tick++) {
        double y = place(up, tick * up.step, BOTTOM, TOP);
        buffer_printf(out,
                      "<line x1='%d' x2='%d' y1='%.1f' y2='%.1f'/>"
                      "<text x='%d' y='%.1f' text-anchor='end'>%.10g</text>",
                      LEFT, RIGHT, y, y, LEFT - 6, y + 4, tick * up.step);
    }
}

static void write_series(const struct page *page, enum metric metric, bool tail, struct axis across,
                         struct axis up)
{
    struct buffer line = {0};
    buffer_printf(page->out, "<g class='%s'>", tail ? "tail" : "median");
    for (const struct summary *point = page->points; point < page->points + page->count; point++) {
        double latency = summary_percentile(point, metric, tail ? report_tail(page->report) : 50);
        if (isnan(latency))
            continue;
        double x = place(across, latency, LEFT, RIGHT);
        double y = place(up, throughput(point), BOTTOM, TOP);
        buffer_printf(&line, "%.1f,%.1f ", x, y);
        buffer_printf(page->out,
                      "<circle cx='%.1f' cy='%.1f' r='3.5'><title>%d at once: %.1f tokens/s, %.1f ms</title>"
                      "</circle>",
                      x, y, point->concurrency, throughput(point), latency);
        if (!tail)
            buffer_printf(page->out, "<text x='%.1f' y='%.1f' text-anchor='end'>%d</text>", x - 3, y - 7,
                          point->concurrency);
    }
    buffer_printf(page->out, "<polyline points='%s'/><text x='%d' y='22'>", buffer_text(&line),
                  RIGHT - (tail ? 50 : 130));
    if (tail)
        buffer_printf(page->out, "- - P%g</text></g>", report_tail(page->report));
    else
        buffer_append_string(page->out, "&#8212; median</text></g>");
    buffer_free(&line);
}

static void write_plot(const struct page *page, enum metric metric)
{
    double slowest = NAN;
    double fastest = 0;
    for (const struct summary *point = page->points; point < page->points + page->count; point++) {
        slowest = fmax(slowest, summary_percentile(point, metric, fmax(50, report_tail(page->report))));
        fastest = fmax(fastest, throughput(point));
    }
    if (isnan(slowest))
        return;
    struct axis across = fit_axis(slowest);
    struct axis up = fit_axis(fastest);
    const struct metric_name *name = &metric_names[metric];
    buffer_printf(
        page->out,
        "<svg viewBox='0 0 %d %d' role='img' aria-label='%s against throughput'>"
        "<text class='title' x='%d' y='22'>%s</text>"
        "<text x='%d' y='%d' text-anchor='middle'>%s (ms)</text>"
        "<text transform='translate(13 %d) rotate(-90)' text-anchor='middle'>Output tokens/s</text>",
        WIDTH, HEIGHT, name->title, LEFT, name->title, (LEFT + RIGHT) / 2, HEIGHT - 10, name->abbreviation,
        (TOP + BOTTOM) / 2);
    write_grid(page->out, across, up);
    write_series(page, metric, true, across, up);
    write_series(page, metric, false, across, up);
    buffer_append_string(page->out, "</svg>");
}

static void write_figures(const struct page *page)
{
    struct buffer *out = page->out;
    bool goodput = page->report->settings->has_goodput;
    double tail = report_tail(page->report);
    buffer_printf(
        out,
        "<h2>Figures</h2><p>Latencies are in milliseconds: median / P%g.</p><div class='wide'><table>"
        "<tr><th>At once<th>Done<th>Failed<th>Requests/s%s<th>Output tokens/s",
        tail, goodput ? "<th>Good/s" : "");
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        buffer_printf(out, "<th>%s", metric_names[metric].abbreviation);
    for (const struct summary *point = page->points; point < page->points + page->count; point++) {
        buffer_printf(out, "\n<tr><td>%d<td>%zu<td%s>%zu<td>%.2f", point->concurrency, point->completed,
                      point->failed ? " class='bad'" : "", point->failed,
                      summary_rate(point, (int64_t)point->completed));
        if (goodput)
            buffer_printf(out, "<td>%.2f", summary_rate(point, (int64_t)point->good));
        buffer_printf(out, "<td>%.1f", throughput(point));
        for (enum metric metric = 0; metric < METRIC_COUNT; metric++) {
            if (point->samples[metric].count)
                buffer_printf(out, "<td>%.1f / %.1f", summary_percentile(point, metric, 50),
                              summary_percentile(point, metric, tail));
            else
                buffer_append_string(out, "<td>-");
        }
    }
    buffer_append_string(out, "</table></div>\n");
}

static void write_failures(const struct page *page)
{
    bool any = false;
    for (const struct summary *point = page->points; point < page->points + page->count; point++) {
        for (size_t i = 0; i < point->failures.count; i++) {
            if (!any)
                buffer_append_string(page->out, "<h2 class='bad'>Failures</h2><table>"
                                                "<tr><th>At once<th>Requests<th>Reason");
            any = true;
            buffer_printf(page->out, "\n<tr><td>%d<td>%zu<td>", point->concurrency,
                          point->failures.items[i].count);
            write_escaped(page->out, point->failures.items[i].reason);
        }
    }
    buffer_append_string(page->out, any ? "</table>\n" : "");
}

static void write_setting(struct buffer *out, const char *name, const char *value)
{
    buffer_append_string(out, "\n<tr><th>");
    write_escaped(out, name);
    buffer_append_string(out, "<td>");
    write_escaped(out, value);
}

/* A string as it is, an object as "name: value, ...", a list with semicolons, and the rest as JSON. */
static void spell(struct buffer *out, const cJSON *value)
{
    if (cJSON_IsString(value))
        buffer_append_string(out, value->valuestring);
    else if (!cJSON_IsObject(value) && !cJSON_IsArray(value))
        json_write_value(out, value);
    for (const cJSON *child = value->child; child; child = child->next) {
        if (child->string)
            buffer_printf(out, "%s: ", child->string);
        spell(out, child);
        if (child->next)
            buffer_append_string(out, cJSON_IsObject(child) ? "; " : ", ");
    }
}

/* Writes no row for what is not known. */
static void write_condition(struct buffer *out, const char *name, const cJSON *value)
{
    if (!value)
        return;
    struct buffer text = {0};
    spell(&text, value);
    write_setting(out, name, buffer_text(&text));
    buffer_free(&text);
}

static void write_setup(const struct page *page)
{
    static const char *const datasets[] = {"random", "prefix_repetition", "sharegpt", "custom"};
    const struct settings *settings = page->report->settings;
    const struct bench_options *options = settings->options;
    struct buffer *out = page->out;
    buffer_append_string(out, "<h2>Setup</h2><table>");
    write_setting(out, "Model", page->report->target->model);
    write_setting(out, "Endpoint", page->report->target->url + strlen(page->report->target->root));
    write_setting(out, "Dataset", datasets[options->dataset]);
    if (options->dataset_path)
        write_setting(out, "File", options->dataset_path);
    const struct summary *last = &page->points[page->count - 1];
    if (last->completed)
        buffer_printf(out, "\n<tr><th>Mean tokens<td>%.0f in, %.0f out",
                      (double)last->input_tokens / (double)last->completed,
                      (double)last->output_tokens / (double)last->completed);
    if (isfinite(options->request_rate))
        buffer_printf(out, "\n<tr><th>Request rate<td>%g/s", options->request_rate);
    for (int32_t i = 0; i < options->goodput.count; i++)
        write_setting(out, "Goodput limit (ms)", options->goodput.items[i]);
    for (const cJSON *pair = settings->metadata->child; pair; pair = pair->next)
        write_setting(out, pair->string, pair->valuestring);
    char date[48];
    strftime(date, sizeof date, "%Y-%m-%d %H:%M %Z", &page->report->date);
    write_setting(out, "Date", date);
    write_condition(out, "Server version", json_get(page->report->server, "version"));
    write_condition(out, "Server build", json_get(page->report->server, "build"));
    write_condition(out, "Server flags", json_get(page->report->server, "flags"));
    write_condition(out, "Server hardware", json_get(page->report->server, "hardware"));
    write_condition(out, "Shards", json_get(page->report->server, "shards"));
    write_setting(out, "Client", "trireme bench " TRIREME_VERSION);
    write_condition(out, "Client hardware", json_get(page->report->client, "hardware"));
    buffer_append_string(out, "</table>\n");
}

void report_html(const struct report *report, const struct summary *points, size_t count, struct buffer *out)
{
    struct page page = {report, points, count, out};
    const char *label = report->settings->options->label;
    const char *title = label ? label : report->target->model;
    buffer_append_string(out, "<!doctype html>\n<html lang='en'><meta charset='utf-8'>"
                              "<meta name='viewport' content='width=device-width'><title>");
    write_escaped(out, title);
    buffer_printf(out, "</title>\n<style>%s</style>\n<h1>", style);
    write_escaped(out, title);
    buffer_append_string(out, "</h1><p>Throughput against latency. Each point is marked with the number of "
                              "requests in flight; up and to the left is better.</p>\n");
    size_t failed = 0;
    for (size_t i = 0; i < count; i++)
        failed += points[i].failed;
    if (failed)
        buffer_printf(out, "<p class='bad'>Failed requests: %zu. The reasons are below.</p>\n", failed);
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        write_plot(&page, metric);
    write_figures(&page);
    write_failures(&page);
    write_setup(&page);
    buffer_append_string(out, "</html>\n");
}
