/* A batch's input: one JSON request on each line that is not blank. It is read a line at a time, and more
 * than once. A request that is not the same as when it was first read is an error. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "base/json.h"
#include "base/memory.h"

/* What is remembered of each request that has been read. */
struct batch_sighting {
    uint64_t hash; /* of the line and its place */
    uint64_t custom_id_hash;
    size_t line_number;
    size_t twin_line_number; /* of an earlier request with the same custom_id, or 0 */
};

struct batch_input {
    const char *path;
    FILE *file;
    /* A pipe cannot be read again, so its lines are copied here while `records` is on. */
    FILE *recording;
    bool records;
    bool replays;
    bool is_pipe;

    ARRAY(struct batch_sighting) seen; /* all of a file's requests, from the start */
    size_t *by_custom_id;              /* a hash table of places in `seen`, counted from 1 */
    size_t table_size;

    size_t taken;
    size_t line_number;
    char *line;
    size_t capacity;
    bool failed;
    struct error failure;
};

struct batch_request {
    size_t line_number;
    uint64_t hash;           /* of the line and its place, by which a later run knows it */
    const char *text;        /* the line, until the next is read */
    size_t length;           /* of `text` */
    struct buffer custom_id; /* JSON */
    const char *route;       /* NULL if the line is bad */
    struct buffer body;      /* the request's body; for a bad line, what is wrong with it */
    char *model;             /* that the body names, or NULL */
    char *adapter_path;      /* of its `adapter_request`, or NULL */
    bool has_tools;
};

/* Close the input even after a failure. */
bool batch_input_open(struct batch_input *input, const char *path, struct error *error);
void batch_input_close(struct batch_input *input);

/* False at the end, or when reading fails; batch_input_check then tells which. */
bool batch_input_next(struct batch_input *input, struct batch_request *request);
bool batch_input_check(const struct batch_input *input, struct error *error);
void batch_input_rewind(struct batch_input *input);
void batch_request_free(struct batch_request *request);

/* Fails if a request that has been read, from index `first` on, repeats an earlier custom_id. */
bool batch_input_check_custom_ids(const struct batch_input *input, size_t first, struct error *error);

/* Output files store this hash, so the function must never change. `hash` may start as any number. */
uint64_t batch_hash(uint64_t hash, const char *bytes, size_t length);
