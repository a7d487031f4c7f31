/* A step's channel belongs to one thread at a time, and changes hands only under the lock. Its `owner` is
 * used only by the loop. */
#include "coordinator/http/handshakers.h"

#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/memory.h"
#include "base/numbers.h"

enum {
    /* A handshake takes OpenSSL's process-wide locks many times, and the shards need cores too. */
    MOST_THREADS = 8,
};

TAILQ_HEAD(steps, handshake_step);

struct handshake_step {
    void *owner; /* NULL once it has been abandoned */
    struct channel channel;
    int outcome;
    struct steps *queue; /* where it waits for a thread; NULL once one has taken it */
    TAILQ_ENTRY(handshake_step) next;
};

struct handshakers {
    /* The loop's own. */
    void (*on_step)(void *owner, struct channel channel, int outcome);
    struct event *on_signal;
    pthread_t threads[MOST_THREADS];
    int32_t thread_count;

    int signal;           /* an eventfd that tells the loop of ended steps */
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_work;
    struct steps first_steps; /* the oldest first */
    struct steps later_steps;
    struct steps ended;
    bool takes_newest;
    bool stopping;
};

static void leave_queue(struct handshake_step *step)
{
    TAILQ_REMOVE(step->queue, step, next);
    step->queue = NULL;
}

/* Handshakes that have begun go first, so that each client waits only once. The others are taken from both
 * ends of their queue in turn: a client that comes after a burst, such as a health check, need not wait for
 * all of it, and the oldest clients still get half of the threads' time. */
static struct handshake_step *choose_step(struct handshakers *handshakers)
{
    if (!TAILQ_EMPTY(&handshakers->later_steps))
        return TAILQ_FIRST(&handshakers->later_steps);
    if (TAILQ_EMPTY(&handshakers->first_steps))
        return NULL;
    handshakers->takes_newest = !handshakers->takes_newest;
    return handshakers->takes_newest ? TAILQ_LAST(&handshakers->first_steps, steps)
                                     : TAILQ_FIRST(&handshakers->first_steps);
}

/* No keys are computed for a client that has given up while it waited. */
static int run_step(struct channel *channel)
{
    struct pollfd departure = {.fd = channel->socket, .events = POLLRDHUP};
    if (!channel_has_begun_handshake(channel) && poll(&departure, 1, 0) > 0)
        return CHANNEL_ENDED;
    return channel_shake_hands(channel);
}

static void *shake_until_stopped(void *argument)
{
    struct handshakers *handshakers = argument;
    pthread_setname_np(pthread_self(), "handshaker");
    pthread_mutex_lock(&handshakers->lock);
    while (!handshakers->stopping) {
        struct handshake_step *step = choose_step(handshakers);
        if (!step) {
            pthread_cond_wait(&handshakers->has_work, &handshakers->lock);
            continue;
        }
        leave_queue(step);
        pthread_mutex_unlock(&handshakers->lock);
        step->outcome = run_step(&step->channel);

        pthread_mutex_lock(&handshakers->lock);
        bool tells_loop = TAILQ_EMPTY(&handshakers->ended);
        TAILQ_INSERT_TAIL(&handshakers->ended, step, next);
        pthread_mutex_unlock(&handshakers->lock);
        if (tells_loop)
            eventfd_write(handshakers->signal, 1);
        pthread_mutex_lock(&handshakers->lock);
    }
    pthread_mutex_unlock(&handshakers->lock);
    return NULL;
}

static void hand_back(evutil_socket_t signal, short events, void *argument)
{
    (void)events;
    struct handshakers *handshakers = argument;
    eventfd_t count;
    eventfd_read(signal, &count);
    pthread_mutex_lock(&handshakers->lock);
    struct handshake_step *step = TAILQ_FIRST(&handshakers->ended);
    TAILQ_INIT(&handshakers->ended);
    pthread_mutex_unlock(&handshakers->lock);
    for (struct handshake_step *following; step; step = following) {
        following = TAILQ_NEXT(step, next);
        if (step->owner)
            handshakers->on_step(step->owner, step->channel, step->outcome);
        else
            channel_close(&step->channel, false);
        free(step);
    }
}

struct handshakers *handshakers_create(struct event_base *loop,
                                       void (*on_step)(void *owner, struct channel channel, int outcome))
{
    struct handshakers *handshakers = memory_new(1, sizeof *handshakers);
    handshakers->on_step = on_step;
    pthread_mutex_init(&handshakers->lock, NULL);
    pthread_cond_init(&handshakers->has_work, NULL);
    TAILQ_INIT(&handshakers->first_steps);
    TAILQ_INIT(&handshakers->later_steps);
    TAILQ_INIT(&handshakers->ended);
    handshakers->signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    handshakers->on_signal =
        event_new(loop, handshakers->signal, EV_READ | EV_PERSIST, hand_back, handshakers);
    CHECK(handshakers->signal >= 0 && handshakers->on_signal && event_add(handshakers->on_signal, NULL) == 0);
    return handshakers;
}

void handshakers_destroy(struct handshakers *handshakers)
{
    pthread_mutex_lock(&handshakers->lock);
    handshakers->stopping = true;
    pthread_cond_broadcast(&handshakers->has_work);
    pthread_mutex_unlock(&handshakers->lock);
    for (int32_t i = 0; i < handshakers->thread_count; i++)
        pthread_join(handshakers->threads[i], NULL);
    hand_back(handshakers->signal, 0, handshakers);
    event_free(handshakers->on_signal);
    close(handshakers->signal);
    pthread_cond_destroy(&handshakers->has_work);
    pthread_mutex_destroy(&handshakers->lock);
    free(handshakers);
}

/* More than one for each core would lengthen the pauses of streams, and hardly shorten a burst. */
static void start_threads(struct handshakers *handshakers)
{
    int32_t cores = machine_usable_cores();
    handshakers->thread_count = MIN(cores, MOST_THREADS);
    for (int32_t i = 0; i < handshakers->thread_count; i++)
        CHECK(pthread_create(&handshakers->threads[i], NULL, shake_until_stopped, handshakers) == 0);
}

struct handshake_step *handshakers_submit(struct handshakers *handshakers, struct channel channel,
                                          void *owner)
{
    if (handshakers->thread_count == 0)
        start_threads(handshakers);
    struct steps *queue =
        channel_has_begun_handshake(&channel) ? &handshakers->later_steps : &handshakers->first_steps;
    struct handshake_step *step = memory_new(1, sizeof *step);
    *step = (struct handshake_step){.owner = owner, .channel = channel, .queue = queue};
    pthread_mutex_lock(&handshakers->lock);
    TAILQ_INSERT_TAIL(queue, step, next);
    pthread_mutex_unlock(&handshakers->lock);
    pthread_cond_signal(&handshakers->has_work);
    return step;
}

void handshakers_abandon(struct handshakers *handshakers, struct handshake_step *step)
{
    step->owner = NULL;
    pthread_mutex_lock(&handshakers->lock);
    bool was_waiting = step->queue;
    if (was_waiting)
        leave_queue(step);
    pthread_mutex_unlock(&handshakers->lock);
    if (was_waiting) {
        channel_close(&step->channel, false);
        free(step);
    }
}
