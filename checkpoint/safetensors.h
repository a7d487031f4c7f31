/* Safetensors files. Slices are read, never mapped, so a reader holds no more than it asks for. */
#pragma once

#include <sys/stat.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/types/dtype.h"

enum {
    TENSOR_MAX_RANK = 8
};

struct checkpoint_file {
    char *path;
    int descriptor;
    struct stat opened; /* as it was when its header was read */
};

struct tensor {
    char *name;
    char stored_type[16];  /* as the file spells it */
    enum dtype dtype;      /* DTYPE_AUTO for any type but the three floats */
    int32_t element_bytes; /* 0 for a type that cannot be read */
    bool spare;            /* the model need not use this tensor */
    bool passed_over;      /* the model does not use it, and its family does not expect it */
    bool is_flattened;     /* `shape` is that of a matrix, and the file has more axes */
    /* Set if the tensor stands for a quantized module, which reads as float32. */
    struct quantized_tensor *quantized;
    int32_t rank;
    int64_t shape[TENSOR_MAX_RANK];
    size_t file;
    uint64_t offset; /* from the start of the file */
};

struct checkpoint {
    ARRAY(struct checkpoint_file) files;
    ARRAY(struct tensor) tensors; /* sorted by name */
};

/* Reads one file's header, and checks that every tensor lies inside it. Close it even after a failure. */
bool safetensors_open(struct checkpoint *checkpoint, const char *folder, const char *name,
                      struct error *error);
/* Like `safetensors_open`, for one more file, unless that file has been added before. Leaves the tensors
 * unsorted. */
bool safetensors_add(struct checkpoint *checkpoint, const char *folder, const char *name,
                     struct error *error);
void safetensors_close(struct checkpoint *checkpoint);

/* Restores the order after tensors were added or renamed. */
void checkpoint_sort(struct checkpoint *checkpoint);

/* NULL if there is none. */
const struct tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name);

/* Reads a part of a matrix, or of a vector as one row, into a dense array of the tensor's stored type. */
bool safetensors_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                      struct range columns, void *out, struct error *error);

/* Reads `count` of a tensor's bytes, from `first` on. */
bool safetensors_read_bytes(const struct checkpoint *checkpoint, const struct tensor *tensor, uint64_t first,
                            size_t count, void *out, struct error *error);

/* 0 while no file can have been written to since it was opened. Otherwise a number that changes with each
 * further write, and `*path`, unless `path` is NULL, is that of one such file. A file that was only deleted,
 * or replaced by another, stays open as it was. */
uint64_t checkpoint_changes(const struct checkpoint *checkpoint, const char **path);
