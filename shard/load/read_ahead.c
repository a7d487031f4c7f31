#include "shard/load/read_ahead.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"

/* Item i uses place i % places. */
struct place {
    bool is_read;
    bool ok;
    struct error error;
};

struct run {
    const struct read_ahead *work;
    pthread_mutex_t lock; /* guards the fields below, except a place's result while its item is being read */
    pthread_cond_t place_freed;
    pthread_cond_t next_is_read; /* the item that is to be taken next */
    struct place *places;
    size_t begun; /* items that some reader has started on */
    size_t taken;
    bool ended;
};

static void *read_items(void *argument)
{
    struct run *run = argument;
    const struct read_ahead *work = run->work;
    pthread_mutex_lock(&run->lock);
    while (!run->ended && run->begun < work->items) {
        if (run->begun == run->taken + (size_t)work->places) {
            pthread_cond_wait(&run->place_freed, &run->lock);
            continue;
        }
        size_t item = run->begun++;
        int32_t index = (int32_t)(item % (size_t)work->places);
        struct place *place = &run->places[index];
        pthread_mutex_unlock(&run->lock);
        place->ok = work->read(work->context, item, index, &place->error);
        pthread_mutex_lock(&run->lock);
        place->is_read = true;
        if (item == run->taken)
            pthread_cond_signal(&run->next_is_read);
    }
    pthread_mutex_unlock(&run->lock);
    return NULL;
}

static bool take_next(struct run *run, size_t item, struct error *error)
{
    const struct read_ahead *work = run->work;
    int32_t index = (int32_t)(item % (size_t)work->places);
    struct place *place = &run->places[index];
    pthread_mutex_lock(&run->lock);
    while (!place->is_read)
        pthread_cond_wait(&run->next_is_read, &run->lock);
    pthread_mutex_unlock(&run->lock);
    if (!place->ok)
        *error = place->error;
    if (!place->ok || !work->take(work->context, item, index))
        return false;
    pthread_mutex_lock(&run->lock);
    place->is_read = false;
    run->taken++;
    pthread_mutex_unlock(&run->lock);
    pthread_cond_signal(&run->place_freed);
    return true;
}

bool read_ahead_run(const struct read_ahead *work, struct error *error)
{
    struct run run = {.work = work, .places = memory_new((size_t)work->places, sizeof *run.places)};
    CHECK(pthread_mutex_init(&run.lock, NULL) == 0 && pthread_cond_init(&run.place_freed, NULL) == 0 &&
          pthread_cond_init(&run.next_is_read, NULL) == 0);
    pthread_t *threads = memory_new((size_t)work->readers, sizeof *threads);
    int32_t started = 0;
    while (started < work->readers && pthread_create(&threads[started], NULL, read_items, &run) == 0)
        started++;

    bool ok = true;
    for (size_t item = 0; ok && item < work->items; item++)
        ok = started > 0 ? take_next(&run, item, error)
                         : work->read(work->context, item, 0, error) && work->take(work->context, item, 0);

    pthread_mutex_lock(&run.lock);
    run.ended = true;
    pthread_cond_broadcast(&run.place_freed);
    pthread_mutex_unlock(&run.lock);
    for (int32_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    pthread_cond_destroy(&run.next_is_read);
    pthread_cond_destroy(&run.place_freed);
    pthread_mutex_destroy(&run.lock);
    free(threads);
    free(run.places);
    return ok;
}
