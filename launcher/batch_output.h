/* A batch's output: a line for each request, in order, in OpenAI's shape. The file is also all that is needed
 * to resume. */
#pragma once

#include "launcher/batch_input.h"

struct batch_output {
    const char *path;
    FILE *file;
    size_t written; /* by earlier runs too */
    size_t failed;  /* likewise */
};

/* Unless told to overwrite, checks that what the file holds answers the start of the input, and takes those
 * requests from it. A line that was cut short is removed. Close the output either way. */
bool batch_output_open(struct batch_output *output, const char *path, bool overwrite,
                       struct batch_input *input, struct error *error);
bool batch_output_close(struct batch_output *output, struct error *error);

/* `status` and `reply` are the server's, if the request has a route. */
bool batch_output_write(struct batch_output *output, const struct batch_request *request, long status,
                        const struct buffer *reply, struct error *error);
