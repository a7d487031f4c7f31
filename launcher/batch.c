#include "launcher/batch.h"

#include <curl/curl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/progress.h"
#include "launcher/batch_resume.h"
#include "launcher/mpirun.h"
#include "launcher/option_rows.h"
#include "launcher/own_server.h"

/* A finished reply waits in memory until all earlier ones are written. An interruption loses such replies, so
 * their number is bounded. */
#define WINDOW_PER_CONNECTION 8
#define MAX_CONNECTIONS 4096
#define POLL_MILLISECONDS 50
#define FAILURES_LOGGED 10

static const struct option own_rows[] = {
    {.help = "Batch"},
    OPTION("input-file", "FILE", TEXT, AT(batch.input), NULL,
           "JSON lines: OpenAI's batch requests, or bare ones", .alias = "-i"),
    OPTION("output-file", "FILE", TEXT, AT(batch.output), NULL,
           "their replies, in order; if it has some, go on after them", .alias = "-o"),
    OPTION("overwrite", NULL, SWITCH, AT(batch.overwrite), NULL, "start again from the first request"),
    OPTION("port", "PORT", INTEGER, AT(coordinator.port), "0",
           "of the server that does the work; 0 takes a free one", RANGE(0, 65535)),
};

struct option_table batch_option_table(void)
{
    return own_server_option_table(own_rows, COUNT_OF(own_rows));
}

struct job {
    struct batch_request request;
    CURL *transfer;      /* NULL unless the request has been sent and has no reply yet */
    bool is_turned_away; /* the server had no room; `transfer` is kept, to be sent again */
    long status;
    struct buffer reply;
    struct buffer line; /* empty until it is written, unless that of an earlier run is kept */
};

struct runner {
    struct batch_input input;
    struct batch_output output;
    struct batch_resume resume;
    size_t failures_logged;
    struct own_server server;
    char url[320];
    CURLM *transfers;
    struct curl_slist *headers;
    size_t connections;
    size_t in_flight; /* including requests that were turned away */
    size_t turned_away;
    struct job *jobs; /* a ring, by the place of a request in the input */
    size_t window;
    bool input_ended;
};

static volatile sig_atomic_t interrupted;

static void on_signal(int number)
{
    (void)number;
    interrupted = true;
}

static size_t receive(char *bytes, size_t size, size_t count, void *reply)
{
    buffer_append(reply, bytes, size * count);
    return size * count;
}

static CURL *new_transfer(const struct runner *runner, const char *route, struct buffer *reply)
{
    char url[sizeof runner->url + 64];
    snprintf(url, sizeof url, "%s%s", runner->url, route);
    CURL *transfer = curl_easy_init();
    CHECK(transfer);
    curl_easy_setopt(transfer, CURLOPT_URL, url);
    curl_easy_setopt(transfer, CURLOPT_PROXY, "");
    curl_easy_setopt(transfer, CURLOPT_HTTPHEADER, runner->headers);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, reply);
    return transfer;
}

/* Whether /cluster says that the server is ready, and with which weights and context. */
static bool read_cluster(const struct buffer *reply, uint64_t *weights, int32_t *context)
{
    struct error ignored;
    cJSON *cluster = json_parse(buffer_text(reply), reply->length, &ignored);
    const cJSON *model = json_get(cluster, "model");
    const char *state = json_get_string(cluster, "state");
    const char *hash = json_get_string(model, "weights");
    bool is_ready = state && strcmp(state, "serving") == 0 && hash &&
                    json_read_int32(model, "max_model_len", 1, INT32_MAX, context, &ignored);
    *weights = is_ready ? strtoull(hash, NULL, 16) : 0;
    cJSON_Delete(cluster);
    return is_ready;
}

static bool wait_for_server(const struct runner *runner, uint64_t *weights, int32_t *context,
                            struct error *error)
{
    struct buffer reply = {0};
    CURL *transfer = new_transfer(runner, "/cluster", &reply);
    curl_easy_setopt(transfer, CURLOPT_TIMEOUT, 1L);
    bool ended = false;
    while (!interrupted && !ended &&
           !(curl_easy_perform(transfer) == CURLE_OK && read_cluster(&reply, weights, context))) {
        buffer_truncate(&reply, 0);
        ended = poll(&(struct pollfd){runner->server.exit_descriptor, POLLIN, 0}, 1, POLL_MILLISECONDS) > 0;
    }
    curl_easy_cleanup(transfer);
    buffer_free(&reply);
    return (!interrupted || FAIL(error, "interrupted")) &&
           (!ended || FAIL(error, "the server ended before it was ready; its own message is above"));
}

/* Only now can the earlier lines be compared with what this run will write. */
static bool take_up_earlier_lines(struct runner *runner, struct error *error)
{
    struct batch_survey survey;
    if (!batch_resume_survey(&runner->resume, &survey, error))
        return false;
    if (survey.bare > 0)
        log_warning("%zu replies are from an older version, which did not record its weights and flags; they "
                    "are taken to be this run's",
                    survey.bare);
    struct error reason;
    if (survey.to_ask_again > 0 && !batch_output_begin_draft(&runner->output, &reason)) {
        log_warning("%zu requests cannot be tried again: %s", survey.to_ask_again, reason.message);
    } else if (survey.to_ask_again > 0) {
        log_info("trying %zu of them again", survey.to_ask_again);
        batch_input_rewind(&runner->input);
    }
    runner->input.records = false;
    return true;
}

/* Leaves the output's earlier line in the job, if there is one and it is to be kept. */
static bool look_up_earlier_line(struct runner *runner, struct job *job, struct error *error)
{
    if (runner->input.taken > runner->output.earlier)
        return true;
    enum batch_verdict verdict = batch_output_read(&runner->output, &job->line, error)
                                     ? batch_resume_judge(&runner->resume, &job->request, &job->line, error)
                                     : BATCH_REFUSE;
    if (verdict == BATCH_ASK_AGAIN)
        buffer_truncate(&job->line, 0);
    return verdict != BATCH_REFUSE;
}

static bool take_requests(struct runner *runner, struct error *error)
{
    while (!runner->input_ended && runner->turned_away == 0 && runner->in_flight < runner->connections &&
           runner->input.taken - runner->output.written < runner->window) {
        struct job *job = &runner->jobs[runner->input.taken % runner->window];
        size_t seen = runner->input.seen.count;
        runner->input_ended = !batch_input_next(&runner->input, &job->request);
        if (runner->input_ended)
            return batch_input_check(&runner->input, error);
        /* Computing the id now lets the second computation, when the reply comes, notice that an adapter has
         * changed. */
        struct batch_id id;
        if (!batch_input_check_custom_ids(&runner->input, seen, error) ||
            !batch_identity_of(runner->resume.identity, &job->request, &id, error) ||
            !look_up_earlier_line(runner, job, error))
            return false;
        if (!job->request.route || job->line.length > 0)
            continue;
        job->transfer = new_transfer(runner, job->request.route, &job->reply);
        curl_easy_setopt(job->transfer, CURLOPT_POSTFIELDS, job->request.body.data);
        curl_easy_setopt(job->transfer, CURLOPT_PRIVATE, job);
        CHECK(curl_multi_add_handle(runner->transfers, job->transfer) == CURLM_OK);
        runner->in_flight++;
    }
    return true;
}

static void end_transfer(struct runner *runner, struct job *job)
{
    curl_multi_remove_handle(runner->transfers, job->transfer);
    curl_easy_cleanup(job->transfer);
    job->transfer = NULL;
    runner->in_flight--;
}

static void clear_job(struct runner *runner, struct job *job)
{
    if (job->transfer)
        end_transfer(runner, job);
    batch_request_free(&job->request);
    buffer_free(&job->reply);
    buffer_free(&job->line);
}

static void turn_away(struct runner *runner, struct job *job)
{
    curl_multi_remove_handle(runner->transfers, job->transfer);
    buffer_truncate(&job->reply, 0);
    job->is_turned_away = true;
    runner->turned_away++;
}

/* Resends the first request that the server turned away, if there is one. */
static void send_again(struct runner *runner)
{
    for (size_t place = runner->output.written; runner->turned_away > 0; place++) {
        struct job *job = &runner->jobs[place % runner->window];
        if (job->is_turned_away) {
            job->is_turned_away = false;
            runner->turned_away--;
            CHECK(curl_multi_add_handle(runner->transfers, job->transfer) == CURLM_OK);
            return;
        }
    }
}

/* A request that the server could not take is not at fault. It gets no output line, so the next run sends it
 * again. */
static bool collect_replies(struct runner *runner, struct error *error)
{
    int count;
    CHECK(curl_multi_perform(runner->transfers, &count) == CURLM_OK);
    for (const CURLMsg *message; (message = curl_multi_info_read(runner->transfers, &count));) {
        char *context;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &context);
        struct job *job = (struct job *)context;
        curl_easy_getinfo(job->transfer, CURLINFO_RESPONSE_CODE, &job->status);
        if (message->data.result != CURLE_OK || job->status == 503)
            return FAIL(error, "the server stopped answering at line %zu", job->request.line_number);
        if (job->status == 429) {
            turn_away(runner, job);
            continue;
        }
        end_transfer(runner, job);
        send_again(runner);
    }
    if (runner->turned_away == runner->in_flight)
        send_again(runner);
    return true;
}

static bool make_line(struct runner *runner, struct job *job, struct error *error)
{
    struct batch_id id;
    struct error failure;
    if (!batch_identity_of(runner->resume.identity, &job->request, &id, error))
        return false;
    if (!batch_line_write(&job->line, &id, &job->request, job->status, &job->reply, &failure) &&
        ++runner->failures_logged <= FAILURES_LOGGED)
        log_warning("line %zu: %s", job->request.line_number, failure.message);
    return true;
}

static bool write_replies(struct runner *runner, struct error *error)
{
    while (runner->output.written < runner->input.taken) {
        struct job *job = &runner->jobs[runner->output.written % runner->window];
        if (job->transfer)
            break;
        if ((job->line.length == 0 && !make_line(runner, job, error)) ||
            !batch_output_write(&runner->output, &job->line, error))
            return false;
        clear_job(runner, job);
    }
    return true;
}

static void show_progress(const struct runner *runner, struct progress *progress, double started_at)
{
    if (!progress_is_due(progress))
        return;
    size_t total = runner->input.seen.count;
    size_t done = runner->input.taken - runner->in_flight;
    char figures[128];
    snprintf(figures, sizeof figures, "%zu of %zu requests, %zu written, %zu failed, %.0f s", done, total,
             runner->output.written, runner->output.failed, clock_seconds() - started_at);
    progress_show(progress, "batch", (double)done / (double)MAX(total, 1), figures);
}

static bool answer_requests(struct runner *runner, bool overwrites, struct error *error)
{
    struct progress progress = progress_begin();
    double started_at = clock_seconds();
    bool ok = true;
    while (ok && !interrupted && !(runner->input_ended && runner->output.written == runner->input.taken)) {
        ok = take_requests(runner, error);
        if (ok && runner->in_flight > 0)
            curl_multi_poll(runner->transfers, NULL, 0, POLL_MILLISECONDS, NULL);
        ok = ok && batch_output_check(&runner->output, error) && collect_replies(runner, error) &&
             write_replies(runner, error);
        show_progress(runner, &progress, started_at);
    }
    progress_end(&progress);
    if (interrupted)
        ok = FAIL(error, "interrupted");
    if (!batch_output_check(&runner->output, error))
        return false;
    size_t written = MAX(runner->output.written, runner->output.earlier);
    if (!ok && written > 0) {
        struct error reason = *error;
        error_format(error, "%s; %zu replies are written, and the same command%s goes on after them",
                     reason.message, written, overwrites ? " without --overwrite" : "");
    }
    return ok;
}

static bool use_server(struct runner *runner, const struct options *options, struct error *error)
{
    uint64_t weights = 0;
    int32_t context = 0;
    if (!wait_for_server(runner, &weights, &context, error))
        return false;
    runner->resume.identity = batch_identity_create(options, weights, context, error);
    if (!runner->resume.identity)
        return false;
    bool ok =
        take_up_earlier_lines(runner, error) && answer_requests(runner, options->batch.overwrite, error);
    batch_identity_destroy(runner->resume.identity);
    return ok;
}

static bool serve_requests(struct runner *runner, struct options options, struct error *error)
{
    /* Requests that name MODEL as an earlier run spelt it are still for this model. Adapters
     * may have any other name. */
    const struct adapter_options *adapters = &options.coordinator.adapters;
    if (!options.coordinator.served_names.count && !adapters->modules.count &&
        !adapters->prompt_modules.count && !adapters->folder)
        options.coordinator.served_names = runner->resume.model_spellings;
    const char *host = options.coordinator.host;
    if (!own_server_choose_port(host, &options.coordinator.port, error) ||
        !own_server_start(&options, &runner->server, error))
        return false;
    snprintf(runner->url, sizeof runner->url, strchr(host, ':') ? "http://[%s]:%d" : "http://%s:%d", host,
             options.coordinator.port);
    /* Without SA_RESTART, a signal also ends the wait for a pipe's next line. */
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal}, NULL);
    signal(SIGPIPE, SIG_IGN);
    machine_allow_many_connections();

    /* Twice the sequences that can run at once, so that a free slot never waits for a request. */
    runner->connections =
        MIN((size_t)2 * options.coordinator.engine.max_sequences * options.replicas, MAX_CONNECTIONS);
    runner->window = runner->connections * WINDOW_PER_CONNECTION;
    runner->jobs = memory_new(runner->window, sizeof *runner->jobs);
    runner->transfers = curl_multi_init();
    runner->headers = curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");
    if (options.coordinator.http.keys.count) {
        struct buffer line = {0};
        buffer_printf(&line, "Authorization: Bearer %s", options.coordinator.http.keys.items[0]);
        runner->headers = curl_slist_append(runner->headers, line.data);
        buffer_free(&line);
    }
    CHECK(runner->transfers && runner->headers);
    bool ok = use_server(runner, &options, error);

    /* With the connections closed, the server has nothing left to finish. */
    for (size_t i = 0; i < runner->window; i++)
        clear_job(runner, &runner->jobs[i]);
    curl_multi_cleanup(runner->transfers);
    curl_slist_free_all(runner->headers);
    free(runner->jobs);
    own_server_stop(&runner->server);
    return ok;
}

static bool run(struct runner *runner, const struct options *options, struct error *error)
{
    const struct batch_options *files = &options->batch;
    int32_t rank, ranks;
    if (mpirun_find_rank(&rank, &ranks))
        return FAIL(error, "run-batch starts mpirun itself; give it -tp and --hostfile");
    runner->resume = (struct batch_resume){&runner->input, &runner->output,
                                           batch_model_spellings(options->coordinator.model), NULL};
    struct batch_survey survey;
    if (!batch_input_open(&runner->input, files->input, error) ||
        !batch_output_open(&runner->output, files->output, files->overwrite, &runner->input, error) ||
        !batch_resume_survey(&runner->resume, &survey, error))
        return false;
    /* Version 0.1.0 answered requests that repeat a custom_id, and what it wrote must still resume. */
    size_t earlier = runner->output.earlier;
    if (!batch_input_check_custom_ids(&runner->input, survey.bare > 0 ? earlier : 0, error))
        return false;
    if (earlier > 0)
        log_info("%s already has %zu replies", files->output, earlier);
    if (!serve_requests(runner, *options, error))
        return false;
    if (runner->output.failed == runner->output.written)
        return FAIL(error, "none of the %zu requests succeeded; %s has their errors", runner->output.written,
                    files->output);
    (runner->output.failed ? log_warning : log_info)("%s has all %zu replies; %zu of them are errors",
                                                     files->output, runner->output.written,
                                                     runner->output.failed);
    return true;
}

int batch_run(const struct options *options)
{
    struct runner runner = {0};
    struct error error, closing;
    bool ok = run(&runner, options, &error);
    ok = batch_output_close(&runner.output, ok ? &error : &closing) && ok;
    batch_input_close(&runner.input);
    if (!ok)
        log_error("%s", error.message);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
