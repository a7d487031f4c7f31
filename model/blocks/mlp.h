/* A dense MLP. Shards divide its width. */
#pragma once

#include <stdint.h>

#include "base/types/activation.h"

enum mlp_form {
    MLP_GATED, /* down(activation(gate(x)) * up(x)), without biases */
    MLP_PLAIN, /* down(activation(up(x))), each with a bias */
    MLP_PLAIN_WITHOUT_BIASES,
};

struct mlp_spec {
    int32_t width;
    enum mlp_form form;
    enum activation activation;
    float gate_limit; /* see `weight_shape` */
};

/* Places in `block_slice.tensors`. W is this shard's part of the width. */
enum mlp_tensor {
    MLP_UP,        /* [W, hidden], or if gated [2 * W, hidden] with the gate first */
    MLP_UP_BIAS,   /* [W] */
    MLP_DOWN,      /* [hidden, W] */
    MLP_DOWN_BIAS, /* [hidden] */
    MLP_TENSOR_COUNT,
};

struct mlp_names {
    const char *gate;
    const char *up;
    const char *down;
};

struct lister;
struct block_slice;

/* Lists an MLP, of which this shard has `columns`, at those places of `block`. It uses scratch buffer 0. */
void list_mlp(struct lister *lister, const struct mlp_spec *spec, struct range columns,
              struct mlp_names names, struct block_slice *block);

#define NAME_NORM_BEFORE_MLP "post_attention_layernorm"
#define NAME_NORM_AFTER_MLP "mlp_output_norm"
#define NAME_GATE "mlp.gate_proj"
#define NAME_UP "mlp.up_proj"
#define NAME_DOWN "mlp.down_proj"
