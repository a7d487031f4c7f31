/* A queue between the log and standard error. A server must not block on a slow reader of its log, so a
 * thread does the writing. Lines are dropped when the reader is too far behind. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

/* Until this call, and always when standard error is a file, lines are written at once. Call it after the
 * last fork whose child logs. */
void log_queue_start(void);
/* Before the process ends: gives the queued lines a moment to leave. */
void log_queue_flush(void);

/* For log.c: whole lines, with no NUL. False if the queue is full. */
bool log_queue_add(const struct buffer *line);
