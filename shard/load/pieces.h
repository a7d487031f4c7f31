/* Cuts a shard's parameters into pieces of a few megabytes, and reads and hashes each into host memory.
 * Nothing here calls a back end, so several threads may read pieces at once. */
#pragma once

#include "shard/load/locate.h"
#include "shard/load/quantized_load.h"

/* Some rows of one part of a parameter, with all of this shard's columns. */
struct piece {
    const struct parameter *parameter;
    int part;
    struct range rows;   /* along the part's axis */
    int32_t rows_before; /* of the parameter, in earlier pieces */
    bool is_first;       /* every parameter has one, even if this shard holds none of its values */
    bool is_coded;       /* it is quantized, and stays so */
};

struct pieces {
    /* The caller sets these four, and zeros the rest. */
    struct locator locator; /* without a checkpoint for dummy weights */
    const struct partition *partition;
    struct identity *identity;
    enum dtype dummy_dtype;

    ARRAY(struct piece) list; /* in the order of the parameters */
    size_t staging_bytes;
    char *dummy_values;
};

/* Holds one piece at a time. All zeros at first. */
struct staging {
    char *values; /* [rows, columns] of `dtype` */
    char *spare;  /* room for the piece as padded float32 */
    enum dtype dtype;
    struct coded_rows coded; /* in place of the others, for a coded piece */
};

/* `format` is what --quantization asks for. `parameters` must outlive `pieces`. */
void pieces_cut(struct pieces *pieces, const parameter_list *parameters, enum weight_format format);
void pieces_free(struct pieces *pieces);

bool pieces_read(const struct pieces *pieces, const struct piece *piece, struct staging *staging,
                 struct error *error);
void staging_free(struct staging *staging);

/* The columns that a head takes in a weight. Padding keeps each group of integers inside one head, so that it
 * is the same group however the heads are split. */
int32_t pieces_head_columns(const struct model_config *config, const struct parameter *parameter,
                            enum weight_format format);
/* The columns of this shard's slice, with that padding. */
int32_t pieces_stored_columns(const struct model_config *config, const struct partition *partition,
                              const struct parameter *parameter, enum weight_format format);
