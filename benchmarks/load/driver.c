#include "benchmarks/load/driver.h"

#include <math.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "base/progress.h"
#include "benchmarks/load/stream.h"

#define EVENTS_AT_ONCE 256
#define LONGEST_SLEEP 0.25
#define LONGEST_REFUSAL (64 * KIB)

struct transfer {
    CURL *handle; /* NULL unless in flight */
    struct stream stream;
    struct buffer refusal;
};

struct driver {
    const struct target *target;
    const struct bench_options *options;
    struct run *run;
    struct transfer *transfers; /* [run->count] */
    CURLM *multi;
    int epoll;
    double curl_wakes_at;
    size_t sent;
    size_t ended;
    size_t failed;
};

static int watch_socket(CURL *handle, curl_socket_t socket, int what, void *context, void *unused)
{
    (void)handle, (void)unused;
    int epoll = ((struct driver *)context)->epoll;
    struct epoll_event event = {(what & CURL_POLL_IN ? EPOLLIN : 0) | (what & CURL_POLL_OUT ? EPOLLOUT : 0),
                                {.fd = socket}};
    if (what == CURL_POLL_REMOVE)
        epoll_ctl(epoll, EPOLL_CTL_DEL, socket, NULL);
    else if (epoll_ctl(epoll, EPOLL_CTL_MOD, socket, &event) != 0)
        epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event);
    return 0;
}

static int set_timer(CURLM *multi, long milliseconds, void *driver)
{
    (void)multi;
    ((struct driver *)driver)->curl_wakes_at =
        milliseconds < 0 ? INFINITY : clock_seconds() + (double)milliseconds / 1000;
    return 0;
}

static long status_of(const struct transfer *transfer)
{
    long status = 0;
    curl_easy_getinfo(transfer->handle, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t receive(char *bytes, size_t size, size_t count, void *context)
{
    struct transfer *transfer = context;
    if (status_of(transfer) == 200)
        stream_feed(&transfer->stream, bytes, size * count, clock_seconds());
    else if (transfer->refusal.length < LONGEST_REFUSAL)
        buffer_append(&transfer->refusal, bytes, size * count);
    return size * count;
}

static void send_next(struct driver *driver)
{
    struct request *request = &driver->run->requests[driver->sent];
    struct transfer *transfer = &driver->transfers[driver->sent++];
    CURL *handle = target_new_handle(driver->target);
    *transfer = (struct transfer){
        .handle = handle, .stream = {.request = request, .keep_text = driver->options->save_detailed}};
    curl_easy_setopt(handle, CURLOPT_URL, driver->target->url);
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request->body.data);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(handle, CURLOPT_PRIVATE, transfer);
    request->sent_at = clock_seconds();
    CHECK(curl_multi_add_handle(driver->multi, handle) == CURLM_OK);
    driver->run->most_in_flight = MAX(driver->run->most_in_flight, (int32_t)(driver->sent - driver->ended));
}

static void end_transfer(struct driver *driver, struct transfer *transfer, const char *failure)
{
    stream_end(&transfer->stream, failure, clock_seconds());
    driver->ended++;
    driver->failed += transfer->stream.request->failure != NULL;
    curl_multi_remove_handle(driver->multi, transfer->handle);
    curl_easy_cleanup(transfer->handle);
    transfer->handle = NULL;
    buffer_free(&transfer->refusal);
}

static void collect_ended(struct driver *driver)
{
    int left;
    for (const CURLMsg *message; (message = curl_multi_info_read(driver->multi, &left));) {
        char *context;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &context);
        struct transfer *transfer = (struct transfer *)context;
        CURLcode code = message->data.result;
        long status = status_of(transfer);
        struct error reason;
        if (status != 200 && status != 0)
            target_describe_refusal(status, &transfer->refusal, &reason);
        else
            error_format(&reason, "%s", curl_easy_strerror(code));
        end_transfer(driver, transfer, code == CURLE_OK && status == 200 ? NULL : reason.message);
    }
}

/* Infinite while nothing more may be sent. */
static double next_departure(const struct driver *driver)
{
    const struct run *run = driver->run;
    bool full = run->concurrency && driver->sent - driver->ended >= (size_t)run->concurrency;
    return full || driver->sent == run->count ? INFINITY
                                              : run->started_at + run->requests[driver->sent].arrival;
}

static void wait_and_transfer(struct driver *driver)
{
    double seconds =
        fmin(fmin(driver->curl_wakes_at, next_departure(driver)) - clock_seconds(), LONGEST_SLEEP);
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(driver->epoll, events, EVENTS_AT_ONCE, (int)ceil(fmax(seconds, 0) * 1000));
    int running;
    for (int i = 0; i < count; i++) {
        int what = (events[i].events & (EPOLLIN | EPOLLHUP | EPOLLERR) ? CURL_CSELECT_IN : 0) |
                   (events[i].events & EPOLLOUT ? CURL_CSELECT_OUT : 0);
        curl_multi_socket_action(driver->multi, events[i].data.fd, what, &running);
    }
    if (clock_seconds() >= driver->curl_wakes_at) {
        /* libcurl does not repeat a deadline that it has already announced, so it is asked for the next. */
        long milliseconds;
        curl_multi_socket_action(driver->multi, CURL_SOCKET_TIMEOUT, 0, &running);
        curl_multi_timeout(driver->multi, &milliseconds);
        set_timer(driver->multi, milliseconds, driver);
    }
    collect_ended(driver);
}

static void show_progress(const struct driver *driver, struct progress *progress, const char *title)
{
    if (driver->options->quiet || !progress_is_due(progress))
        return;
    char figures[128];
    snprintf(figures, sizeof figures, "%zu of %zu requests, %zu in flight, %zu failed, %.0f s", driver->ended,
             driver->run->count, driver->sent - driver->ended, driver->failed,
             clock_seconds() - driver->run->started_at);
    progress_show(progress, title, (double)driver->ended / (double)driver->run->count, figures);
}

static double cpu_seconds(void)
{
    return (double)clock() / CLOCKS_PER_SEC;
}

void driver_run(const struct target *target, const struct bench_options *options, const char *title,
                struct run *run)
{
    struct driver driver = {
        .target = target,
        .options = options,
        .run = run,
        .transfers = memory_new(run->count, sizeof *driver.transfers),
        .multi = curl_multi_init(),
        .epoll = epoll_create1(EPOLL_CLOEXEC),
        .curl_wakes_at = INFINITY,
    };
    CHECK(driver.multi && driver.epoll >= 0);
    curl_multi_setopt(driver.multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(driver.multi, CURLMOPT_SOCKETDATA, &driver);
    curl_multi_setopt(driver.multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(driver.multi, CURLMOPT_TIMERDATA, &driver);
    /* Each stream has a connection of its own, as each user would. */
    curl_multi_setopt(driver.multi, CURLMOPT_PIPELINING, CURLPIPE_NOTHING);

    struct progress progress = progress_begin();
    double cpu_at_start = cpu_seconds();
    run->started_at = clock_seconds();
    while (driver.ended < run->count && !*target->interrupted) {
        while (next_departure(&driver) <= clock_seconds())
            send_next(&driver);
        wait_and_transfer(&driver);
        show_progress(&driver, &progress, title);
    }
    run->seconds = clock_seconds() - run->started_at;
    run->client_seconds = cpu_seconds() - cpu_at_start;
    progress_end(&progress);

    for (size_t i = 0; i < run->count; i++) {
        if (i >= driver.sent)
            run->requests[i].failure = memory_duplicate_string("interrupted before it was sent");
        else if (driver.transfers[i].handle)
            end_transfer(&driver, &driver.transfers[i], "interrupted");
    }
    curl_multi_cleanup(driver.multi);
    close(driver.epoll);
    free(driver.transfers);
}
