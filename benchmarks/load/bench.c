/* The order of a benchmark: connect, warm up, measure each point, and write the results. */
#include "benchmarks/load/bench.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "benchmarks/load/arrivals.h"
#include "benchmarks/load/conditions.h"
#include "benchmarks/load/driver.h"
#include "benchmarks/load/report.h"
#include "benchmarks/load/workload.h"

#define USUAL_PROMPTS 1000
#define SWEEP_PROMPTS_PER_STREAM 4
#define FEWEST_SWEEP_PROMPTS 8
#define REASONS_LOGGED 10
#define NOTABLE_GUESSED_SHARE 0.02

struct bench {
    struct settings settings;
    struct target target;
    struct workload workload;
    struct report report;
    char *result_path; /* NULL if no JSON result is wanted; likewise `page_path` */
    char *page_path;
    ARRAY(struct summary) points;
};

static volatile sig_atomic_t interrupted;

static void on_signal(int number)
{
    (void)number;
    interrupted = 1;
}

static bool write_file(const char *path, const char *mode, const struct buffer *text, struct error *error)
{
    FILE *file = fopen(path, mode);
    bool ok = file && fwrite(buffer_text(text), 1, text->length, file) == text->length;
    ok = file && fclose(file) == 0 && ok;
    return ok ||
           FAIL(error, "cannot write %s: %s; choose another place with --result-dir", path, strerror(errno));
}

/* Finds out now, and not after an hour's run, whether the file can be written. */
static bool choose_path(const struct bench *bench, const char *given, const char *extension, char **path,
                        struct error *error)
{
    const char *folder = bench->settings.options->result_folder;
    char dated[64];
    char date[32];
    strftime(date, sizeof date, "%Y%m%d-%H%M%S", &bench->report.date);
    snprintf(dated, sizeof dated, "bench-%s.%s", date, extension);
    const char *name = given ? given : dated;
    *path = folder && *name != '/' ? file_join(folder, name) : memory_duplicate_string(name);

    for (char *slash = *path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(*path, 0777);
        *slash = '/';
    }
    struct stat unused;
    bool existed = lstat(*path, &unused) == 0;
    if (!write_file(*path, "a", &(struct buffer){0}, error))
        return false;
    if (!existed)
        unlink(*path);
    return true;
}

struct bench *bench_create(const struct bench_options *options, struct error *error)
{
    struct bench *bench = memory_new(1, sizeof *bench);
    bench->report = (struct report){.settings = &bench->settings, .target = &bench->target};
    localtime_r(&(time_t){time(NULL)}, &bench->report.date);
    bool saves =
        options->save_result || options->save_detailed || options->append_result || options->result_name;
    bool sweeps = options->sweep.count > 0;
    if (settings_parse(&bench->settings, options, error) &&
        target_init(&bench->target, &bench->settings, &interrupted, error) &&
        workload_init(&bench->workload, &bench->settings, error) &&
        (!saves ||
         choose_path(bench, options->result_name, sweeps ? "jsonl" : "json", &bench->result_path, error)) &&
        (!sweeps || choose_path(bench, options->report_name, "html", &bench->page_path, error)))
        return bench;
    bench_destroy(bench);
    return NULL;
}

void bench_destroy(struct bench *bench)
{
    for (size_t i = 0; i < bench->points.count; i++)
        summary_free(&bench->points.items[i]);
    free(bench->points.items);
    cJSON_Delete(bench->report.server);
    cJSON_Delete(bench->report.client);
    free(bench->result_path);
    free(bench->page_path);
    workload_free(&bench->workload);
    target_free(&bench->target);
    settings_free(&bench->settings);
    free(bench);
}

static size_t count_prompts(const struct bench_options *options, int32_t concurrency)
{
    return options->prompts       ? options->prompts
           : options->sweep.count ? MAX(FEWEST_SWEEP_PROMPTS, SWEEP_PROMPTS_PER_STREAM * concurrency)
                                  : USUAL_PROMPTS;
}

static struct run perform(struct bench *bench, int32_t phase, size_t count, int32_t concurrency)
{
    const struct bench_options *options = bench->settings.options;
    struct run run = {
        .requests = memory_new(count, sizeof *run.requests), .count = count, .concurrency = concurrency};
    workload_fill(&bench->workload, phase, &run);
    if (phase != PHASE_WARM_UP)
        arrivals_schedule(options, &run);
    driver_run(&bench->target, options, phase == PHASE_WARM_UP ? "warming up" : "measuring", &run);
    return run;
}

static void free_run(struct run *run)
{
    for (struct request *request = run->requests; request < run->requests + run->count; request++) {
        buffer_free(&request->body);
        buffer_free(&request->text);
        free(request->token_times.items);
        free(request->failure);
    }
    free(run->requests);
}

static bool warm_up(struct bench *bench, int32_t concurrency, struct error *error)
{
    struct run run = perform(bench, PHASE_WARM_UP, (size_t)bench->settings.options->warmups, concurrency);
    struct summary summary = summary_make(&bench->settings, &run);
    bool ok =
        summary.failed == 0 || FAIL(error, "%zu of %zu warm-up requests failed, so nothing was measured: %s",
                                    summary.failed, run.count, summary.failures.items[0].reason);
    summary_free(&summary);
    free_run(&run);
    return ok;
}

static void log_doubts(const struct bench_options *options, const struct summary *summary)
{
    for (size_t i = 0; i < MIN(summary->failures.count, REASONS_LOGGED); i++)
        log_warning("%zu failed: %s", summary->failures.items[i].count, summary->failures.items[i].reason);
    if (summary->failures.count > REASONS_LOGGED)
        log_warning("there are %zu more reasons; --save-result lists them all",
                    summary->failures.count - REASONS_LOGGED);
    if (summary->without_usage)
        log_warning("%zu replies had no usage, so each of their events counts as one token",
                    summary->without_usage);
    if (options->dataset == BENCH_RANDOM && options->random.prefix_tokens == 0 &&
        summary->cached_tokens > summary->input_tokens / 2)
        log_warning("most of these prompts were in the server's cache, probably from an earlier run; another "
                    "--seed gives new ones");
    double guessed = summary->drafted.accepted / (double)MAX(summary->output_tokens, 1);
    if (guessed > NOTABLE_GUESSED_SHARE &&
        (options->dataset == BENCH_RANDOM || options->dataset == BENCH_PREFIX_REPETITION))
        log_warning(
            "speculative decoding gave %.0f%% of the output, but replies to random prompts fall into loops "
            "that real ones lack; serve with --no-speculative-decoding to measure plain steps",
            100 * guessed);
    else if (guessed > NOTABLE_GUESSED_SHARE)
        log_info("speculative decoding gave %.0f%% of the output", 100 * guessed);
    if (summary->client_seconds > 0.9 * summary->seconds && summary->seconds > 1)
        log_warning("the client was busy for the whole run, so the server may be faster than these figures");
}

static void print(struct buffer *text)
{
    fputs(buffer_text(text), stdout);
    fflush(stdout);
    buffer_free(text);
}

/* Files are written after each point, so that a sweep that is cut short keeps what it has. */
static bool measure(struct bench *bench, int32_t concurrency, struct error *error)
{
    const struct bench_options *options = bench->settings.options;
    bool sweeps = bench->page_path;
    bool first = bench->points.count == 0;
    struct draft_counts before = target_count_drafts(&bench->target);
    struct run run = perform(bench, sweeps ? concurrency : PHASE_ONLY_RUN,
                             count_prompts(options, concurrency), concurrency);
    struct summary summary = summary_make(&bench->settings, &run);
    struct draft_counts after = target_count_drafts(&bench->target);
    if (after.drafts > before.drafts)
        summary.drafted = (struct draft_counts){after.drafts - before.drafts, after.tokens - before.tokens,
                                                after.accepted - before.accepted};
    ARRAY_PUSH(&bench->points, summary);

    struct buffer text = {0};
    if (sweeps && first)
        report_sweep_heading(&bench->report, &text);
    (sweeps ? report_sweep_line : report_text)(&bench->report, &summary, &text);
    print(&text);
    log_doubts(options, &summary);

    bool ok = true;
    if (bench->result_path) {
        report_json(&bench->report, &summary, &run, &text);
        ok = write_file(bench->result_path, first && !options->append_result ? "w" : "a", &text, error);
        buffer_free(&text);
    }
    if (ok && sweeps) {
        report_html(&bench->report, bench->points.items, bench->points.count, &text);
        ok = write_file(bench->page_path, "w", &text, error);
        buffer_free(&text);
    }
    free_run(&run);
    return ok;
}

static bool conclude(const struct bench *bench, struct error *error)
{
    if (bench->result_path && bench->points.count)
        log_info("the results are in %s", bench->result_path);
    if (bench->page_path && bench->points.count)
        log_info("the report is in %s", bench->page_path);
    size_t failed = 0;
    size_t all = 0;
    for (size_t i = 0; i < bench->points.count; i++) {
        failed += bench->points.items[i].failed;
        all += bench->points.items[i].failed + bench->points.items[i].completed;
    }
    if (interrupted)
        return FAIL(error, "interrupted; %zu requests had completed", all - failed);
    return failed == 0 || FAIL(error, "%zu of %zu requests failed, for the reasons above", failed, all);
}

bool bench_run(struct bench *bench, int server_exit, struct error *error)
{
    const struct bench_options *options = bench->settings.options;
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGPIPE, SIG_IGN);
    machine_allow_many_connections();

    const struct number_list *sweep = &bench->settings.sweep;
    int32_t widest = sweep->count ? (int32_t)sweep->items[sweep->count - 1] : options->concurrency;
    if (!target_connect(&bench->target, options, server_exit, error) ||
        !workload_prepare(&bench->workload, &bench->target, count_prompts(options, widest), error) ||
        (options->warmups && !warm_up(bench, widest, error)))
        return false;
    if (bench->result_path || bench->page_path) {
        bench->report.server = conditions_of_server(&bench->target);
        bench->report.client = conditions_of_client();
    }
    for (size_t i = 0; i < MAX(sweep->count, 1) && !interrupted; i++)
        if (!measure(bench, sweep->count ? (int32_t)sweep->items[i] : options->concurrency, error))
            return false;
    return conclude(bench, error);
}
