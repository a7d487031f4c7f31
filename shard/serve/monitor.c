#include "shard/serve/monitor.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/memory.h"
#include "comm/link/socket.h"

#define BEAT_MILLISECONDS 200
/* A step's times are sent at once, unless the last ones were sent less than this long ago. */
#define FRESH_SECONDS 0.05
#define MILLISECONDS_TO_NOTICE 1000
#define MILLISECONDS_TO_LEAVE 10000

struct monitor {
    int link;
    int stop; /* readable once the thread should end */
    pthread_t thread;
    _Atomic bool leaving;
    pthread_mutex_t lock; /* guards the fields below, and sending on the link */
    struct link_times times;
    double times_sent_at;
};

static void send_status(const struct monitor *monitor)
{
    struct activity_phase phase = activity_phase();
    struct link_status status = {activity_count(), monitor->times, (float)phase.share_done, phase.number, ""};
    snprintf(status.phase_name, sizeof status.phase_name, "%s", phase.name);
    link_send_frame(monitor->link, LINK_STATUS, &status, sizeof status);
}

static bool is_stopped_within(const struct monitor *monitor, int milliseconds)
{
    return poll(&(struct pollfd){.fd = monitor->stop, .events = POLLIN}, 1, milliseconds) > 0;
}

static void *watch(void *argument)
{
    struct monitor *monitor = argument;
    struct pollfd waits[] = {{.fd = monitor->stop, .events = POLLIN},
                             {.fd = monitor->link, .events = POLLRDHUP}};
    do {
        pthread_mutex_lock(&monitor->lock);
        send_status(monitor);
        pthread_mutex_unlock(&monitor->lock);
    } while (poll(waits, COUNT_OF(waits), BEAT_MILLISECONDS) <= 0);

    if (!is_stopped_within(monitor, MILLISECONDS_TO_NOTICE) &&
        !(monitor->leaving && is_stopped_within(monitor, MILLISECONDS_TO_LEAVE)))
        _exit(EXIT_FAILURE);
    return NULL;
}

struct monitor *monitor_start(int link)
{
    struct monitor *monitor = memory_new(1, sizeof *monitor);
    monitor->link = link;
    monitor->stop = eventfd(0, EFD_CLOEXEC);
    CHECK(monitor->stop >= 0 && pthread_mutex_init(&monitor->lock, NULL) == 0 &&
          pthread_create(&monitor->thread, NULL, watch, monitor) == 0);
    return monitor;
}

void monitor_stop(struct monitor *monitor)
{
    eventfd_write(monitor->stop, 1);
    pthread_join(monitor->thread, NULL);
    pthread_mutex_destroy(&monitor->lock);
    close(monitor->stop);
    free(monitor);
}

void monitor_send(struct monitor *monitor, const struct buffer *frames)
{
    pthread_mutex_lock(&monitor->lock);
    link_send(monitor->link, frames);
    pthread_mutex_unlock(&monitor->lock);
}

void monitor_send_failure(struct monitor *monitor, const struct error *error)
{
    pthread_mutex_lock(&monitor->lock);
    link_send_frame(monitor->link, LINK_FAILURE, error->message, strlen(error->message));
    pthread_mutex_unlock(&monitor->lock);
}

void monitor_set_times(struct monitor *monitor, struct link_times times)
{
    double now = clock_seconds();
    pthread_mutex_lock(&monitor->lock);
    monitor->times = times;
    if (now - monitor->times_sent_at > FRESH_SECONDS) {
        monitor->times_sent_at = now;
        send_status(monitor);
    }
    pthread_mutex_unlock(&monitor->lock);
}

void monitor_allow_exit(struct monitor *monitor)
{
    monitor->leaving = true;
}
