#include "base/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/log_format.h"
#include "base/numbers.h"

#define SECONDS_BETWEEN_BARS 0.1
#define SECONDS_BETWEEN_LINES 10.0
#define ERASE_LINE "\033[K"

enum {
    WIDEST_BAR = 40,
    USUAL_COLUMNS = 80,
};

struct progress progress_begin(void)
{
    return (struct progress){.last_shown = clock_seconds(),
                             .on_terminal = isatty(STDERR_FILENO) && !log_format_is_json()};
}

bool progress_is_due(const struct progress *progress)
{
    return clock_seconds() - progress->last_shown >=
           (progress->on_terminal ? SECONDS_BETWEEN_BARS : SECONDS_BETWEEN_LINES);
}

/* The cursor stays at the start of the line, so that a log line replaces the bar. */
static void draw_bar(double fraction, const char *figures)
{
    struct winsize window = {0};
    int columns =
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : USUAL_COLUMNS;
    int width = MAX(0, MIN(WIDEST_BAR, columns - (int)strlen(figures) - (int)sizeof "[] "));
    char bar[WIDEST_BAR];
    for (int index = 0; index < width; index++)
        bar[index] = index < fraction * width ? '#' : '-';
    fprintf(stderr, ERASE_LINE "[%.*s] %s\r", width, bar, figures);
}

void progress_show(struct progress *progress, const char *name, double fraction, const char *figures)
{
    progress->last_shown = clock_seconds();
    progress->bar_drawn = progress->on_terminal;
    if (progress->on_terminal)
        draw_bar(fraction, figures);
    else
        log_info("%s: %s", name, figures);
}

void progress_end(const struct progress *progress)
{
    if (progress->bar_drawn)
        fputs(ERASE_LINE, stderr);
}
