#include "common/hub/progress.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/numbers.h"

#define SECONDS_BETWEEN_BARS 0.1
#define SECONDS_BETWEEN_LINES 10.0
#define ERASE_LINE "\033[K"

enum {
    WIDEST_BAR = 40,
    USUAL_COLUMNS = 80,
};

struct hub_progress hub_progress_begin(const char *name, uint64_t done, uint64_t total)
{
    if (done > 0)
        log_info("resuming %s at %s of %s", name, size_text(done).text, size_text(total).text);
    else
        log_info("downloading %s (%s)", name, size_text(total).text);
    double now = clock_seconds();
    return (struct hub_progress){.name = name,
                                 .total = total,
                                 .resumed_at = done,
                                 .began = now,
                                 .last_shown = now,
                                 .on_terminal = isatty(STDERR_FILENO)};
}

/* The cursor stays at the start of the line, so that a log line replaces the bar. */
static void draw_bar(double fraction, const char *figures, int figures_length)
{
    struct winsize window = {0};
    int columns =
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : USUAL_COLUMNS;
    int width = MAX(0, MIN(WIDEST_BAR, columns - figures_length - (int)sizeof "[] "));
    char bar[WIDEST_BAR];
    for (int index = 0; index < width; index++)
        bar[index] = index < fraction * width ? '#' : '-';
    fprintf(stderr, ERASE_LINE "[%.*s] %s\r", width, bar, figures);
}

void hub_progress_update(struct hub_progress *progress, uint64_t done)
{
    double now = clock_seconds();
    if (now - progress->last_shown < (progress->on_terminal ? SECONDS_BETWEEN_BARS : SECONDS_BETWEEN_LINES))
        return;
    progress->last_shown = now;
    progress->resumed_at = MIN(progress->resumed_at, done);

    double fraction = (double)done / (double)MAX(progress->total, 1);
    double speed = MAX((double)(done - progress->resumed_at) / (now - progress->began), 1);
    uint64_t seconds_left = (uint64_t)((double)(progress->total - done) / speed);
    char figures[128];
    int length = snprintf(figures, sizeof figures, "%.0f%% of %s, %s/s, %u:%02u left", 100 * fraction,
                          size_text(progress->total).text, size_text((uint64_t)speed).text,
                          (unsigned)(seconds_left / 60), (unsigned)(seconds_left % 60));
    if (progress->on_terminal) {
        draw_bar(fraction, figures, length);
        progress->bar_drawn = true;
    } else {
        log_info("%s: %s", progress->name, figures);
    }
}

void hub_progress_end(const struct hub_progress *progress)
{
    if (progress->bar_drawn)
        fputs(ERASE_LINE, stderr);
}
