/* A batch's output file: a line for each request, in order. It is also all that is needed to resume.
 *
 * Lines are appended. To replace some, a run writes all lines again into a draft beside the file, which then
 * takes the file's place. A draft that a killed run left is completed by the next. */
#pragma once

#include "launcher/batch_line.h"

struct batch_output {
    const char *path;
    FILE *file;
    bool is_regular; /* a pipe or a terminal is only written */
    bool is_new;     /* this run created it */
    off_t size;      /* the size that the file should have, unless another program has changed it */
    off_t kept_size; /* what follows is removed when the first line is appended */
    size_t earlier;  /* whole lines that it held when it was opened; none if they are to be overwritten */

    char *real_path; /* where a link leads */
    char *draft_path;
    FILE *draft; /* NULL unless lines are being replaced */

    size_t written; /* lines that are settled, by earlier runs too */
    size_t failed;  /* how many of the `written` lines are failures */
};

/* Locks the file for this run, and counts its lines. Nothing in the file is lost before the first line is
 * written, even with `overwrite`. Close the output even after a failure. */
bool batch_output_open(struct batch_output *output, const char *path, bool overwrite,
                       const struct batch_input *input, struct error *error);
/* An unfinished draft is completed with the earlier lines. */
bool batch_output_close(struct batch_output *output, struct error *error);

/* These functions read the earlier lines, in order. */
void batch_output_rewind(struct batch_output *output);
bool batch_output_read(struct batch_output *output, struct buffer *line, struct error *error);

/* After this, writing starts again at the first line. On failure, appending still works. */
bool batch_output_begin_draft(struct batch_output *output, struct error *error);
bool batch_output_write(struct batch_output *output, const struct buffer *line, struct error *error);
/* Fails if the file has been deleted, moved, or changed by something else. */
bool batch_output_check(const struct batch_output *output, struct error *error);
