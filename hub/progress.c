#include "hub/progress.h"

#include <stdio.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"

struct hub_progress hub_progress_begin(const char *name, uint64_t done, uint64_t total)
{
    if (done > 0)
        log_info("resuming %s at %s of %s", name, size_text(done).text, size_text(total).text);
    else
        log_info("downloading %s (%s)", name, size_text(total).text);
    return (struct hub_progress){.name = name,
                                 .total = total,
                                 .resumed_at = done,
                                 .began = clock_seconds(),
                                 .display = progress_begin()};
}

void hub_progress_update(struct hub_progress *progress, uint64_t done)
{
    if (done != progress->done)
        activity_set_share_done((double)done / (double)MAX(progress->total, 1));
    progress->done = done;
    if (!progress_is_due(&progress->display))
        return;
    double now = clock_seconds();
    progress->resumed_at = MIN(progress->resumed_at, done);

    double fraction = (double)done / (double)MAX(progress->total, 1);
    double speed = MAX((double)(done - progress->resumed_at) / (now - progress->began), 1);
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
