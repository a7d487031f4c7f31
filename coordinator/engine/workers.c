#include "coordinator/engine/workers.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

#define KEPT_BYTES (512 * 1024)
/* When cores are short, the event loop and the shards get priority over workers, since every stream waits for
 * them. */
#define NICER_BY 5

struct job {
    void (*work)(void *context);
    void (*done)(void *context);
    void *context;
    STAILQ_ENTRY(job) next;
};

STAILQ_HEAD(jobs, job);

struct workers {
    pthread_mutex_t lock; /* guards the lists and `stopping` */
    pthread_cond_t wake;
    struct jobs submitted;
    struct jobs finished;
    bool stopping;
    int signal; /* an eventfd that tells the loop of finished jobs */
    struct event *on_signal;
    pthread_t threads[WORKER_COUNT];
};

static void *work_until_stopped(void *argument)
{
    struct workers *workers = argument;
    /* On Linux this affects only the calling thread. If it fails, the worker just keeps its priority. */
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + NICER_BY);
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping || !STAILQ_EMPTY(&workers->submitted)) {
        struct job *job = STAILQ_FIRST(&workers->submitted);
        if (!job) {
            pthread_cond_wait(&workers->wake, &workers->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&workers->submitted, next);
        pthread_mutex_unlock(&workers->lock);
        job->work(job->context);
        pthread_mutex_lock(&workers->lock);
        STAILQ_INSERT_TAIL(&workers->finished, job, next);
        eventfd_write(workers->signal, 1);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void finish_jobs(evutil_socket_t signal, short events, void *argument)
{
    (void)events;
    struct workers *workers = argument;
    eventfd_t count;
    eventfd_read(signal, &count);
    pthread_mutex_lock(&workers->lock);
    struct job *job = STAILQ_FIRST(&workers->finished);
    STAILQ_INIT(&workers->finished);
    pthread_mutex_unlock(&workers->lock);
    while (job) {
        struct job *following = STAILQ_NEXT(job, next);
        job->done(job->context);
        free(job);
        job = following;
    }
}

/* Each thread has its own malloc arena. By default, glibc lets an arena keep more free memory the larger the
 * blocks that it has seen, and never merges small freed ones. */
static void keep_heaps_small(void)
{
    mallopt(M_MMAP_THRESHOLD, KEPT_BYTES);
    mallopt(M_TRIM_THRESHOLD, KEPT_BYTES);
    mallopt(M_MXFAST, 0);
}

struct workers *workers_create(struct event_base *loop)
{
    keep_heaps_small();
    struct workers *workers = memory_new(1, sizeof *workers);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->wake, NULL);
    STAILQ_INIT(&workers->submitted);
    STAILQ_INIT(&workers->finished);
    workers->signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    workers->on_signal = event_new(loop, workers->signal, EV_READ | EV_PERSIST, finish_jobs, workers);
    CHECK(workers->signal >= 0 && workers->on_signal && event_add(workers->on_signal, NULL) == 0);
    for (int i = 0; i < WORKER_COUNT; i++)
        CHECK(pthread_create(&workers->threads[i], NULL, work_until_stopped, workers) == 0);
    return workers;
}

void workers_destroy(struct workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->wake);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < WORKER_COUNT; i++)
        pthread_join(workers->threads[i], NULL);
    finish_jobs(workers->signal, 0, workers);
    event_free(workers->on_signal);
    close(workers->signal);
    pthread_cond_destroy(&workers->wake);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

void workers_submit(struct workers *workers, void (*work)(void *context), void (*done)(void *context),
                    void *context)
{
    struct job *job = memory_new(1, sizeof *job);
    *job = (struct job){.work = work, .done = done, .context = context};
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->submitted, job, next);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->wake);
}
