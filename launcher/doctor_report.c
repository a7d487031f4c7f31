#include "launcher/doctor_report.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* Each piece is flushed, so the file is of use even if the process is then ended. */
static void *copy(void *argument)
{
    struct doctor_report *report = argument;
    char piece[4096];
    for (ssize_t length; (length = read(report->pipe, piece, sizeof piece)) != 0;) {
        if (length < 0)
            continue;
        fwrite(piece, 1, (size_t)length, report->file);
        fflush(report->file);
        dprintf(report->terminal, "%.*s", (int)length, piece);
    }
    return NULL;
}

bool doctor_report_start(struct doctor_report *report, const char *path, struct error *error)
{
    *report = (struct doctor_report){.path = path, .file = fopen(path, "we")};
    if (!report->file)
        return FAIL(error, "cannot write the report %s: %s", path, strerror(errno));
    int ends[2];
    report->terminal = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    CHECK(pipe2(ends, O_CLOEXEC) == 0 && dup2(ends[1], STDOUT_FILENO) >= 0);
    close(ends[1]);
    report->pipe = ends[0];
    CHECK(pthread_create(&report->copier, NULL, copy, report) == 0);
    return true;
}

bool doctor_report_finish(struct doctor_report *report, struct error *error)
{
    fflush(stdout);
    dup2(report->terminal, STDOUT_FILENO);
    pthread_join(report->copier, NULL);
    close(report->terminal);
    close(report->pipe);
    bool is_whole = !ferror(report->file);
    return (fclose(report->file) == 0 && is_whole) ||
           FAIL(error, "the report %s is incomplete; see that its disk has room", report->path);
}
