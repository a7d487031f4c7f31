#include "hub/progress.h"

#include <stdio.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"

struct hub_progress hub_progress_begin(const char *name, uint64_t total)
{
    return (struct hub_progress){
        .name = name, .total = total, .began = clock_seconds(), .display = progress_begin()};
}

void hub_progress_add(struct hub_progress *progress, uint64_t received, int64_t found)
{
    progress->received += received;
    progress->done += received + (uint64_t)found;
    uint64_t done = MIN(progress->done, progress->total);
    double fraction = (double)done / (double)MAX(progress->total, 1);
    activity_set_share_done(fraction);
    if (received == 0 || !progress_is_due(&progress->display))
        return;
    double speed = MAX((double)progress->received / (clock_seconds() - progress->began), 1);
    uint64_t seconds_left = (uint64_t)((double)(progress->total - done) / speed);
    char figures[128];
    snprintf(figures, sizeof figures, "%.0f%% of %s, %s/s, %u:%02u left", 100 * fraction,
             size_text(progress->total).text, size_text((uint64_t)speed).text, (unsigned)(seconds_left / 60),
             (unsigned)(seconds_left % 60));
    progress_show(&progress->display, progress->name, fraction, figures);
}

void hub_progress_end(const struct hub_progress *progress)
{
    progress_end(&progress->display);
}
