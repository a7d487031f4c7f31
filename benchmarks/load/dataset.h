/* Prompts from a file: ShareGPT conversations or custom records, as JSON Lines or as one JSON array. */
#pragma once

#include "benchmarks/load/settings.h"

struct dataset_row {
    cJSON *prompt;         /* a string, an array of token ids, or an array of messages */
    char *reply;           /* ShareGPT's answer, until its length is known; else NULL */
    int32_t output_tokens; /* 0 if the file does not say */
};

struct dataset {
    struct dataset_row *items;
    size_t count;
    size_t capacity;
};

/* Gives at least one row, or an error that names the line. Call dataset_free whatever this returns. */
bool dataset_load(struct dataset *dataset, const struct settings *settings, struct error *error);
void dataset_free(struct dataset *dataset);
