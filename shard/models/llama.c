/* The tensors of LlamaForCausalLM. */
#include "common/memory.h"
#include "shard/models/decoder.h"
#include "shard/models/family.h"

#define MODEL(name) .field = offsetof(struct decoder_weights, name)
#define LAYER(name) .field = offsetof(struct decoder_layer, name)

static const struct parameter layer[] = {
    {LAYER(attention_norm), .columns = AXIS_HIDDEN, .tensors = {{"input_layernorm.weight", AXIS_NONE}}},
    {LAYER(qkv), .columns = AXIS_HIDDEN,
     .tensors = {{"self_attn.q_proj.weight", AXIS_QUERIES},
                 {"self_attn.k_proj.weight", AXIS_KV},
                 {"self_attn.v_proj.weight", AXIS_KV}}},
    {LAYER(attention_output), .columns = AXIS_QUERIES, .tensors = {{"self_attn.o_proj.weight", AXIS_HIDDEN}}},
    {LAYER(mlp_norm), .columns = AXIS_HIDDEN, .tensors = {{"post_attention_layernorm.weight", AXIS_NONE}}},
    {LAYER(gate_up), .columns = AXIS_HIDDEN,
     .tensors = {{"mlp.gate_proj.weight", AXIS_MLP}, {"mlp.up_proj.weight", AXIS_MLP}}, .gated = true},
    {LAYER(down), .columns = AXIS_MLP, .tensors = {{"mlp.down_proj.weight", AXIS_HIDDEN}}},
};

const struct family family_llama = {
    .embedding = {MODEL(embedding), .columns = AXIS_HIDDEN,
                  .tensors = {{"model.embed_tokens.weight", AXIS_VOCABULARY}}, .sensitive = true},
    .final_norm = {MODEL(final_norm), .columns = AXIS_HIDDEN, .tensors = {{"model.norm.weight", AXIS_NONE}}},
    .head = {MODEL(head), .columns = AXIS_HIDDEN, .tensors = {{"lm_head.weight", AXIS_VOCABULARY}},
             .sensitive = true},
    .layer_prefix = "model.layers.",
    .layer = layer,
    .layer_parameters = COUNT_OF(layer),
    .ignored_suffix = "rotary_emb.inv_freq",
};
