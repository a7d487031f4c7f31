/* Reads one reply's server-sent events into its request, in whatever pieces they come. */
#pragma once

#include "benchmarks/load/request.h"

/* Starts as all zeros but for `request` and `keep_text`. */
struct stream {
    struct request *request;
    bool keep_text;
    struct buffer unread; /* an incomplete line, which waits for its end */
    struct buffer data;   /* of the event so far */
    bool finished;        /* by a finish_reason or [DONE] */
};

void stream_feed(struct stream *stream, const char *bytes, size_t length, double now);

/* Records the request's outcome and frees the stream. `failure` is NULL if the transfer itself went well. */
void stream_end(struct stream *stream, const char *failure, double now);
