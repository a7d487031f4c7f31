#include "base/log_queue.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"

#define MAX_QUEUED_BYTES MIB
#define PATIENCE_SECONDS 2

static struct {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    pthread_cond_t emptied; /* signalled after each line that is written */
    bool started;
    struct buffer lines;
    size_t unwritten; /* bytes, including the lines that the thread has taken out of `lines` */
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER,
           .filled = PTHREAD_COND_INITIALIZER,
           .emptied = PTHREAD_COND_INITIALIZER};

static void write_all(const char *bytes, size_t length)
{
    while (length > 0) {
        ssize_t count = write(STDERR_FILENO, bytes, length);
        if (count >= 0) {
            bytes += count;
            length -= (size_t)count;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return;
        }
    }
}

/* One write for each line, so that other processes' lines never land in the middle of one. */
static void write_lines(const struct buffer *lines)
{
    for (size_t at = 0, length; at < lines->length; at += length) {
        length = strcspn(lines->data + at, "\n") + 1;
        write_all(lines->data + at, length);
        pthread_mutex_lock(&queue.lock);
        queue.unwritten -= length;
        pthread_cond_signal(&queue.emptied);
        pthread_mutex_unlock(&queue.lock);
    }
}

static void *write_queue(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&queue.lock);
        while (queue.lines.length == 0)
            pthread_cond_wait(&queue.filled, &queue.lock);
        struct buffer lines = queue.lines;
        queue.lines = (struct buffer){0};
        pthread_mutex_unlock(&queue.lock);
        write_lines(&lines);
        buffer_free(&lines);
    }
    return unused;
}

void log_queue_start(void)
{
    struct stat file;
    if (queue.started || fstat(STDERR_FILENO, &file) != 0 || S_ISREG(file.st_mode))
        return;
    sigset_t all;
    sigset_t kept;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &kept);
    queue.started = true;
    CHECK(pthread_create(&thread, NULL, write_queue, NULL) == 0 && pthread_detach(thread) == 0);
    pthread_sigmask(SIG_SETMASK, &kept, NULL);
}

void log_queue_flush(void)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += PATIENCE_SECONDS;
    pthread_mutex_lock(&queue.lock);
    for (int late = 0; queue.unwritten > 0 && !late;)
        late = pthread_cond_timedwait(&queue.emptied, &queue.lock, &deadline);
    pthread_mutex_unlock(&queue.lock);
}

bool log_queue_add(const struct buffer *line)
{
    if (!queue.started) {
        write_all(line->data, line->length);
        return true;
    }
    pthread_mutex_lock(&queue.lock);
    bool fits = queue.unwritten < MAX_QUEUED_BYTES;
    if (fits) {
        buffer_append(&queue.lines, line->data, line->length);
        queue.unwritten += line->length;
        pthread_cond_signal(&queue.filled);
    }
    pthread_mutex_unlock(&queue.lock);
    return fits;
}
