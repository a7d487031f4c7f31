#include "coordinator/telemetry/traces/exporter.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"

#define MOST_ATTEMPTS 5
#define FIRST_PAUSE_SECONDS 0.5
#define LONGEST_PAUSE_SECONDS 30.0
/* libcurl looks at this deadline about once a second, which makes two seconds in all. */
#define FAREWELL_SECONDS 1.0
#define SECONDS_BETWEEN_WARNINGS 60

struct exporter {
    const struct trace_settings *settings;
    pthread_t thread;
    _Atomic double give_up_at; /* 0 until the server stops */
    _Atomic uint64_t lost;     /* spans that no warning has counted yet */

    /* The thread's own. */
    CURL *curl;
    struct error failure; /* of the latest attempt that failed since the last warning */
    double warned_at;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t wake;
    struct buffer *queue; /* a ring of `queue_spans` encoded spans */
    size_t first;
    size_t count;
};

static size_t ignore_reply(char *bytes, size_t size, size_t count,
                           void *unused) // NOLINT: libcurl's signature
{
    (void)bytes, (void)unused;
    return size * count;
}

static bool is_out_of_time(const struct exporter *exporter)
{
    double deadline = exporter->give_up_at;
    return deadline > 0 && clock_seconds() > deadline;
}

static int check_deadline(void *exporter, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                          curl_off_t sent)
{
    (void)to_get, (void)got, (void)to_send, (void)sent;
    return is_out_of_time(exporter);
}

/* An mpirun that starts later must not inherit the connection. */
static int close_on_exec(void *unused, curl_socket_t socket, curlsocktype purpose)
{
    (void)unused, (void)purpose;
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
}

/* It follows no redirect, which could take the headers' secrets to another host. */
static CURL *new_handle(struct exporter *exporter)
{
    const struct trace_settings *settings = exporter->settings;
    CURL *curl = curl_easy_init();
    CHECK(curl);
    curl_easy_setopt(curl, CURLOPT_URL, settings->url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, settings->headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "trireme/" TRIREME_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, MAX((long)(settings->timeout_seconds * 1000), 1L));
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, ignore_reply);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_deadline);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, exporter);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_SOCKOPTFUNCTION, close_on_exec);
    curl_easy_setopt(curl, CURLOPT_SSLCERT, settings->client_certificate);
    curl_easy_setopt(curl, CURLOPT_SSLKEY, settings->client_key);
    curl_easy_setopt(curl, CURLOPT_KEYPASSWD, ""); /* keeps OpenSSL from asking the terminal */
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT,
                     1L); /* a look-up of the name that hangs does not delay a stop */
#endif
    if (settings->trusted_certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->trusted_certificates);
    if (settings->is_loopback)
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    return curl;
}

/* Waits under the lock until it is signalled. False once `deadline`, by `clock_seconds`, has passed. */
static bool wait_until(struct exporter *exporter, double deadline)
{
    struct timeval time = clock_timeval(deadline);
    return pthread_cond_timedwait(&exporter->wake, &exporter->lock,
                                  &(struct timespec){time.tv_sec, time.tv_usec * 1000}) == 0;
}

/* Ends early when the server stops. */
static void pause_for(struct exporter *exporter, double seconds)
{
    double deadline = clock_seconds() + seconds;
    pthread_mutex_lock(&exporter->lock);
    for (bool is_early = true; is_early && exporter->give_up_at == 0;)
        is_early = wait_until(exporter, deadline);
    pthread_mutex_unlock(&exporter->lock);
}

enum attempt {
    ACCEPTED,
    WORTH_REPEATING,
    REFUSED,
};

static enum attempt post(struct exporter *exporter)
{
    long status = 0;
    CURLcode code = curl_easy_perform(exporter->curl);
    if (code != CURLE_OK) {
        error_format(&exporter->failure, "%s",
                     code == CURLE_ABORTED_BY_CALLBACK ? "the server is stopping" : curl_easy_strerror(code));
        return WORTH_REPEATING;
    }
    curl_easy_getinfo(exporter->curl, CURLINFO_RESPONSE_CODE, &status);
    if (status / 100 == 2)
        return ACCEPTED;
    error_format(&exporter->failure, "the collector answered HTTP %ld", status);
    /* The protocol allows another attempt after these statuses only. */
    return status == 429 || (status >= 502 && status <= 504) ? WORTH_REPEATING : REFUSED;
}

static bool deliver(struct exporter *exporter, const struct buffer *body)
{
    curl_easy_setopt(exporter->curl, CURLOPT_POSTFIELDS, body->data);
    curl_easy_setopt(exporter->curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body->length);
    for (int attempt = 0; !is_out_of_time(exporter); attempt++) {
        enum attempt outcome = post(exporter);
        if (outcome != WORTH_REPEATING || attempt + 1 == MOST_ATTEMPTS || exporter->give_up_at > 0)
            return outcome == ACCEPTED;
        curl_off_t asked = 0;
        curl_easy_getinfo(exporter->curl, CURLINFO_RETRY_AFTER, &asked);
        double usual = FIRST_PAUSE_SECONDS * (1 << attempt);
        pause_for(exporter, MIN(MAX((double)asked, usual), LONGEST_PAUSE_SECONDS));
    }
    return false;
}

static void warn_of_losses(struct exporter *exporter)
{
    uint64_t lost = atomic_exchange(&exporter->lost, 0);
    if (lost == 0)
        return;
    log_warning("%" PRIu64 " span%s lost on the way to %s: %s", lost, lost == 1 ? " was" : "s were",
                exporter->settings->shown_url,
                exporter->failure.message[0] ? exporter->failure.message
                                             : "the queue was full; raise OTEL_BSP_MAX_QUEUE_SIZE");
    exporter->failure.message[0] = '\0';
    exporter->warned_at = clock_seconds();
}

/* Waits for a batch, and moves it to `batch`. Returns its size, which is 0 only when the server stops. */
static size_t take_batch(struct exporter *exporter, struct buffer *batch)
{
    const struct trace_settings *settings = exporter->settings;
    pthread_mutex_lock(&exporter->lock);
    while (exporter->count == 0 && exporter->give_up_at == 0)
        pthread_cond_wait(&exporter->wake, &exporter->lock);
    double deadline = clock_seconds() + settings->delay_seconds;
    for (bool is_early = true;
         is_early && exporter->count < settings->batch_spans && exporter->give_up_at == 0;)
        is_early = wait_until(exporter, deadline);
    size_t count = MIN(exporter->count, settings->batch_spans);
    for (size_t i = 0; i < count; i++)
        batch[i] = exporter->queue[(exporter->first + i) % settings->queue_spans];
    exporter->first = (exporter->first + count) % settings->queue_spans;
    exporter->count -= count;
    pthread_mutex_unlock(&exporter->lock);
    return count;
}

/* Frees the spans. */
static void export_batch(struct exporter *exporter, struct buffer *batch, size_t count)
{
    struct buffer spans = {0};
    for (size_t i = 0; i < count; i++) {
        buffer_append(&spans, batch[i].data, batch[i].length);
        buffer_free(&batch[i]);
    }
    struct buffer body = {0};
    otlp_write_request(&body, &exporter->settings->resource, &spans);
    buffer_free(&spans);
    if (!deliver(exporter, &body))
        exporter->lost += count;
    buffer_free(&body);
}

static void *export_until_stopped(void *argument)
{
    struct exporter *exporter = argument;
    pthread_setname_np(pthread_self(), "exporter");
    struct buffer *batch = memory_new(exporter->settings->batch_spans, sizeof *batch);
    for (size_t count; (count = take_batch(exporter, batch)) > 0;) {
        export_batch(exporter, batch, count);
        bool is_due =
            !exporter->warned_at || clock_seconds() - exporter->warned_at > SECONDS_BETWEEN_WARNINGS;
        if (is_due && exporter->give_up_at == 0)
            warn_of_losses(exporter);
    }
    warn_of_losses(exporter);
    free(batch);
    return NULL;
}

struct exporter *exporter_create(const struct trace_settings *settings)
{
    CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
    struct exporter *exporter = memory_new(1, sizeof *exporter);
    exporter->settings = settings;
    exporter->curl = new_handle(exporter);
    exporter->queue = memory_new(settings->queue_spans, sizeof *exporter->queue);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&exporter->wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&exporter->lock, NULL);
    CHECK(pthread_create(&exporter->thread, NULL, export_until_stopped, exporter) == 0);
    return exporter;
}

void exporter_destroy(struct exporter *exporter)
{
    pthread_mutex_lock(&exporter->lock);
    exporter->give_up_at = clock_seconds() + FAREWELL_SECONDS;
    pthread_cond_signal(&exporter->wake);
    pthread_mutex_unlock(&exporter->lock);
    pthread_join(exporter->thread, NULL);
    curl_easy_cleanup(exporter->curl);
    curl_global_cleanup();
    pthread_cond_destroy(&exporter->wake);
    pthread_mutex_destroy(&exporter->lock);
    free(exporter->queue);
    free(exporter);
}

void exporter_add(struct exporter *exporter, const struct otlp_span *span)
{
    const struct trace_settings *settings = exporter->settings;
    struct buffer encoded = {0};
    otlp_write_span(&encoded, span);
    pthread_mutex_lock(&exporter->lock);
    bool fits = exporter->count < settings->queue_spans;
    if (fits)
        exporter->queue[(exporter->first + exporter->count++) % settings->queue_spans] = encoded;
    bool wakes = exporter->count == 1 || exporter->count == settings->batch_spans;
    pthread_mutex_unlock(&exporter->lock);
    if (wakes)
        pthread_cond_signal(&exporter->wake);
    if (!fits) {
        exporter->lost++;
        buffer_free(&encoded);
    }
}
