/* Finds a model's tensors in a checkpoint, under the names that its family gives them. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "model/families/family.h"
#include "model/slice.h"

struct locator {
    const struct checkpoint *checkpoint; /* NULL with random weights, when only names can be asked for */
    const struct model_config *config;
    const struct family *family;
    struct name_prefixes prefixes; /* of the text model */
    struct name_prefixes tower_prefixes;
    const char *layers; /* NULL, or the family's `other_layers` */
    bool has_midlayer;  /* as the first EAGLE-3 checkpoints call their only layer */
};

struct tensor_name {
    char text[160];
};

/* Where one part of a tensor spec lies. Rows and columns are the spec's, however the tensor is stored. */
struct location {
    const struct tensor *tensor; /* NULL if it is missing */
    int32_t first_row;   /* above 0 where the tensor has other parts, or other experts, before this one */
    int32_t tensor_rows; /* the rows that the saved tensor should have; for one expert, if it is stacked */
    bool transposed;
    bool stacked; /* it has one more axis, the first, for the experts */
};

/* What a tensor is filled with. */
enum tensor_content {
    CONTENT_NONE, /* the model goes without it, or it has no memory of its own */
    CONTENT_SAVED,
    CONTENT_RANDOM,
    CONTENT_IDENTITY, /* the identity matrix, as far as it is square; also what a placeholder holds */
};

/* Specs that hold only the names of the token embedding and of the output head. */
extern const struct tensor_spec locate_embedding;
extern const struct tensor_spec locate_output_head;

/* The prefixes of a family that names none. */
extern const struct name_prefixes locate_usual_prefixes[FAMILY_MAX_PREFIXES];

struct locator locator_create(const struct checkpoint *checkpoint, const struct model_config *config);
/* The name of the tensor, in a checkpoint that does not stack experts. */
struct tensor_name locate_name(const struct locator *locator, const struct tensor_spec *spec, int part);
/* The name of the tensor that has this spec's values for all experts. */
struct tensor_name locate_stacked_name(const struct locator *locator, const struct tensor_spec *spec);
struct location locate(const struct locator *locator, const struct tensor_spec *spec, int part);

/* Where the first of these rows of a part is saved, counted from `location.first_row`, and how many of them
 * follow it there without a gap. */
struct range locate_rows(const struct tensor_part *part, struct range rows);

/* `spec` is one of the slice's. */
enum tensor_content locate_content(const struct locator *locator, const struct model_slice *slice,
                                   const struct tensor_spec *spec);

/* False where quantized parts can be fused only as floats. */
bool locate_parts_alike(const struct locator *locator, const struct tensor_spec *spec);
/* Whether a saved tensor is quantized, and stays so on the device. */
bool locate_keeps_codes(const struct locator *locator, const struct tensor_spec *spec);
/* Whether an adapter has given this tensor another number of rows than the checkpoint has. */
bool locate_is_resized(const struct locator *locator, const struct tensor_spec *spec);

/* Whether the family expects its checkpoints to have this tensor, although the model does not use it. */
bool locate_family_ignores(const struct locator *locator, const char *name);
bool locate_is_output_head(const struct locator *locator, const char *name);

/* Gives the embedding and the output head. True if the config ties them, both were saved, and the task needs
 * the head. */
bool locate_tied_pair(const struct locator *locator, const struct tensor *pair[2]);
