/* Sends a run's requests on schedule and records their replies, on one thread. It sleeps in epoll and wakes
 * only for the sockets that have something, since it often shares cores with the server. */
#pragma once

#include "benchmarks/load/request.h"
#include "benchmarks/load/target.h"

/* Afterwards every request has either output or a failure, even if the run was interrupted. `title` names the
 * run in the progress bar. */
void driver_run(const struct target *target, const struct bench_options *options, const char *title,
                struct run *run);
