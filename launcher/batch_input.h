/* A batch's input: one JSON request on each line that is not blank. It is read a line at a time. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "common/buffer.h"

struct batch_input {
    const char *path;
    const char *model;
    FILE *file;
    size_t total; /* of requests; 0 for a pipe, which cannot be counted first */
    size_t taken;
    size_t line_number;
    char *line;
    size_t capacity;
};

struct batch_request {
    size_t line_number;
    char id[40];             /* a hash of the model, the line and its place, by which a later run knows it */
    struct buffer custom_id; /* JSON */
    const char *route;       /* NULL if the line is bad */
    struct buffer body;      /* or else what is wrong with the line */
};

/* Close it either way. */
bool batch_input_open(struct batch_input *input, const char *path, const char *model, struct error *error);
void batch_input_close(struct batch_input *input);

/* False at the end, or when reading fails; batch_input_check then tells which. */
bool batch_input_next(struct batch_input *input, struct batch_request *request);
bool batch_input_check(const struct batch_input *input, struct error *error);
void batch_request_free(struct batch_request *request);
