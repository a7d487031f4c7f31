/* What the fuzz targets share. Each defines `fuzz_one`, and aborts through CHECK when a promise is broken. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/utf8.h"

/* `data` has no terminator. */
void fuzz_one(const char *data, size_t size);

/* A folder of this process alone, which is removed when it exits. */
const char *fuzz_folder(void);
/* Replaces a file of that folder. */
void fuzz_write(const char *name, const void *data, size_t size);
/* The folder in TRIREME_FUZZ_MODEL, which holds a tiny model, and others in folders of their own. */
const char *fuzz_model(void);

static inline bool fuzz_is_text(const struct buffer *text)
{
    return utf8_valid_prefix(buffer_text(text), text->length) == text->length;
}

static inline bool fuzz_is_json(const struct buffer *text)
{
    struct error error;
    cJSON *parsed = json_parse(buffer_text(text), text->length, &error);
    cJSON_Delete(parsed);
    return parsed;
}

static inline bool fuzz_equal(const struct buffer *first, const struct buffer *second)
{
    return first->length == second->length &&
           memcmp(buffer_text(first), buffer_text(second), first->length) == 0;
}

/* libFuzzer's names. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);
