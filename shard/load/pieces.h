/* Cuts a shard's tensors into pieces of a few megabytes, and reads and hashes each into host memory.
 * Nothing here calls a back end, so several threads may read pieces at once. */
#pragma once

#include "shard/load/locate.h"
#include "shard/load/quantized_load.h"

/* Some rows of one part of a tensor, with all of this shard's columns. */
struct piece {
    const struct tensor_spec *spec;
    enum tensor_content content;
    int part;
    struct range rows;   /* along the part's axis */
    int32_t rows_before; /* the tensor's rows that earlier pieces hold */
    /* Every tensor with content has a first piece, even if this shard holds none of its values. */
    bool is_first;
    bool is_coded; /* it is quantized, and stays so */
};

struct pieces {
    /* The caller sets the first four fields, and zeros the rest. */
    struct locator locator; /* without a checkpoint for random weights */
    struct identity *identity;
    enum dtype dummy_dtype;
    enum weight_format format; /* --quantization */

    ARRAY(struct piece) list; /* in the order of the tensors */
    size_t staging_bytes;
    char *dummy_values;
};

/* Holds one piece at a time. All zeros at first. */
struct staging {
    char *values; /* [rows, columns] of `dtype` */
    char *spare;  /* room for the piece as padded float32 */
    enum dtype dtype;
    struct coded_rows coded; /* for a coded piece, in place of the fields above */
};

/* The slice must outlive `pieces`. */
void pieces_cut(struct pieces *pieces, const struct model_slice *slice);
void pieces_free(struct pieces *pieces);

bool pieces_read(const struct pieces *pieces, const struct piece *piece, struct staging *staging,
                 struct error *error);
void staging_free(struct staging *staging);
