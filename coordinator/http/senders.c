/* Writes travel in batches, so that threads are woken, and the lock is taken, once for many tokens. A batch
 * belongs to the loop while it is filled, then to the one thread that takes it from the queue, and then to
 * the loop again. The exception is each write's `loan`, which only the loop ever uses. */
#include "coordinator/http/senders.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/numbers.h"

enum {
    /* More threads would write faster than one event loop can make events. */
    MOST_THREADS = 8,
    /* A full batch leaves at once, so a step's first tokens are written while the loop makes the others. */
    BATCH_WRITES = 64,
    BATCH_BYTES = 32 * 1024,
    /* Waking the loop is costly, so a thread that has more to write does it only for this many batches. */
    BATCHES_PER_SIGNAL = 8,
    /* This bounds the senders' memory, which is outside the budget of requests. */
    MOST_BATCHES = 128,
};

struct send {
    struct loan *loan; /* NULL once it has been recalled */
    struct channel channel;
    size_t start; /* in the batch's bytes */
    size_t length;
    ssize_t written; /* what `channel_write` returned */
};

struct send_batch {
    struct send sends[BATCH_WRITES];
    int32_t count;
    size_t used;
    bool is_written; /* guarded by the lock */
    STAILQ_ENTRY(send_batch) next;
    char bytes[BATCH_BYTES];
};

STAILQ_HEAD(send_batches, send_batch);

struct senders {
    /* The loop's own. */
    void (*on_sent)(void *owner, struct send_outcome outcome);
    struct send_batch *filling; /* may be NULL */
    struct send_batches spare;
    int32_t batch_count;
    struct event *end_of_turn;
    struct event *on_signal;
    pthread_t threads[MOST_THREADS];
    int32_t thread_count;

    int signal;           /* an eventfd that tells the loop of written batches */
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_work;
    pthread_cond_t has_written;
    struct send_batches queued;
    struct send_batches written;
    int32_t written_count;
    bool stopping;
};

static void write_batch(struct send_batch *batch)
{
    for (struct send *send = batch->sends; send < batch->sends + batch->count; send++)
        send->written = channel_write(&send->channel, batch->bytes + send->start, send->length);
}

static void *write_until_stopped(void *argument)
{
    struct senders *senders = argument;
    pthread_setname_np(pthread_self(), "sender");
    pthread_mutex_lock(&senders->lock);
    while (!senders->stopping) {
        struct send_batch *batch = STAILQ_FIRST(&senders->queued);
        if (!batch) {
            pthread_cond_wait(&senders->has_work, &senders->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&senders->queued, next);
        pthread_mutex_unlock(&senders->lock);
        write_batch(batch);

        pthread_mutex_lock(&senders->lock);
        bool tells_loop = ++senders->written_count >= BATCHES_PER_SIGNAL || STAILQ_EMPTY(&senders->queued);
        batch->is_written = true;
        STAILQ_INSERT_TAIL(&senders->written, batch, next);
        pthread_mutex_unlock(&senders->lock);
        pthread_cond_signal(&senders->has_written);
        if (tells_loop)
            eventfd_write(senders->signal, 1);
        pthread_mutex_lock(&senders->lock);
    }
    pthread_mutex_unlock(&senders->lock);
    return NULL;
}

static void queue_filling(struct senders *senders)
{
    if (!senders->filling)
        return;
    pthread_mutex_lock(&senders->lock);
    senders->filling->is_written = false;
    STAILQ_INSERT_TAIL(&senders->queued, senders->filling, next);
    pthread_mutex_unlock(&senders->lock);
    pthread_cond_signal(&senders->has_work);
    senders->filling = NULL;
}

static void on_end_of_turn(evutil_socket_t unused, short events, void *senders)
{
    (void)unused, (void)events;
    queue_filling(senders);
}

static struct send_outcome end_loan(struct loan *loan)
{
    struct send_batch *batch = loan->batch;
    struct send *send = &batch->sends[loan->index];
    size_t taken = (size_t)MAX(send->written, 0);
    send->loan = NULL;
    loan->batch = NULL;
    return (struct send_outcome){send->written == CHANNEL_BROKEN, batch->bytes + send->start + taken,
                                 send->length - taken};
}

static void end_written_loans(evutil_socket_t signal, short events, void *argument)
{
    (void)events;
    struct senders *senders = argument;
    struct send_batches written = STAILQ_HEAD_INITIALIZER(written);
    eventfd_t count;
    eventfd_read(signal, &count);
    pthread_mutex_lock(&senders->lock);
    STAILQ_CONCAT(&written, &senders->written);
    senders->written_count = 0;
    pthread_mutex_unlock(&senders->lock);
    for (struct send_batch *batch; (batch = STAILQ_FIRST(&written));) {
        STAILQ_REMOVE_HEAD(&written, next);
        for (int32_t i = 0; i < batch->count; i++) {
            struct loan *loan = batch->sends[i].loan;
            if (loan)
                senders->on_sent(loan->owner, end_loan(loan));
        }
        STAILQ_INSERT_HEAD(&senders->spare, batch, next);
    }
}

/* False if all batches are in use. */
static bool begin_batch(struct senders *senders)
{
    struct send_batch *batch = STAILQ_FIRST(&senders->spare);
    if (batch) {
        STAILQ_REMOVE_HEAD(&senders->spare, next);
    } else if (senders->batch_count < MOST_BATCHES) {
        batch = memory_resize(NULL, 1, sizeof *batch);
        senders->batch_count++;
    } else {
        return false;
    }
    batch->count = 0;
    batch->used = 0;
    senders->filling = batch;
    event_active(senders->end_of_turn, EV_TIMEOUT, 0);
    return true;
}

static bool begin_loan(struct senders *senders, struct loan *loan, const struct channel *channel,
                       size_t length)
{
    if (senders->thread_count == 0 || length > BATCH_BYTES)
        return false;
    struct send_batch *batch = senders->filling;
    if (batch && (batch->count == BATCH_WRITES || length > BATCH_BYTES - batch->used))
        queue_filling(senders);
    if (!senders->filling && !begin_batch(senders))
        return false;
    batch = loan->batch = senders->filling;
    loan->index = batch->count++;
    batch->sends[loan->index] = (struct send){loan, *channel, .start = batch->used};
    return true;
}

/* Only the last write of the batch that is being filled has room after its bytes. */
static bool can_lengthen(const struct senders *senders, const struct loan *loan, size_t length)
{
    const struct send_batch *batch = loan->batch;
    return batch == senders->filling && loan->index == batch->count - 1 &&
           length <= BATCH_BYTES - batch->used;
}

bool senders_write(struct senders *senders, struct loan *loan, const struct channel *channel,
                   const char *bytes, size_t length)
{
    if (loan->batch ? !can_lengthen(senders, loan, length) : !begin_loan(senders, loan, channel, length))
        return false;
    struct send_batch *batch = loan->batch;
    memcpy(batch->bytes + batch->used, bytes, length);
    batch->used += length;
    batch->sends[loan->index].length += length;
    return true;
}

struct send_outcome senders_recall(struct senders *senders, struct loan *loan)
{
    if (loan->batch == senders->filling)
        queue_filling(senders);
    pthread_mutex_lock(&senders->lock);
    while (!loan->batch->is_written)
        pthread_cond_wait(&senders->has_written, &senders->lock);
    pthread_mutex_unlock(&senders->lock);
    return end_loan(loan);
}

struct senders *senders_create(struct event_base *loop,
                               void (*on_sent)(void *owner, struct send_outcome outcome))
{
    struct senders *senders = memory_new(1, sizeof *senders);
    senders->on_sent = on_sent;
    STAILQ_INIT(&senders->spare);
    STAILQ_INIT(&senders->queued);
    STAILQ_INIT(&senders->written);
    pthread_mutex_init(&senders->lock, NULL);
    pthread_cond_init(&senders->has_work, NULL);
    pthread_cond_init(&senders->has_written, NULL);
    senders->signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    senders->on_signal = event_new(loop, senders->signal, EV_READ | EV_PERSIST, end_written_loans, senders);
    senders->end_of_turn = evtimer_new(loop, on_end_of_turn, senders);
    CHECK(senders->signal >= 0 && senders->on_signal && senders->end_of_turn);
    CHECK(event_add(senders->on_signal, NULL) == 0);
    return senders;
}

/* If a thread cannot be started, the other threads or the loop do its share. */
void senders_grow(struct senders *senders, int32_t count)
{
    while (senders->thread_count < MIN(count, MOST_THREADS) &&
           pthread_create(&senders->threads[senders->thread_count], NULL, write_until_stopped, senders) == 0)
        senders->thread_count++;
}

void senders_destroy(struct senders *senders)
{
    pthread_mutex_lock(&senders->lock);
    CHECK(!senders->filling && STAILQ_EMPTY(&senders->queued));
    senders->stopping = true;
    pthread_mutex_unlock(&senders->lock);
    pthread_cond_broadcast(&senders->has_work);
    for (int32_t i = 0; i < senders->thread_count; i++)
        pthread_join(senders->threads[i], NULL);
    STAILQ_CONCAT(&senders->spare, &senders->written);
    for (struct send_batch *batch; (batch = STAILQ_FIRST(&senders->spare)); free(batch))
        STAILQ_REMOVE_HEAD(&senders->spare, next);
    event_free(senders->end_of_turn);
    event_free(senders->on_signal);
    close(senders->signal);
    pthread_cond_destroy(&senders->has_written);
    pthread_cond_destroy(&senders->has_work);
    pthread_mutex_destroy(&senders->lock);
    free(senders);
}
