/* What config.json and generation_config.json mean where keys are missing, and what is refused. */
#include "tests/unit/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "shard/load/shapes.h"

struct loaded {
    bool ok;
    struct model_config model;
    struct generation_config generation;
    struct error error;
};

/* `members` follow the model type, with ' for ". */
static struct loaded load(const char *type, const char *members)
{
    char folder[] = "/tmp/trireme-config-XXXXXX";
    assert_non_null(mkdtemp(folder));
    char *path = file_join(folder, "config.json");
    FILE *file = fopen(path, "w");
    CHECK(file);
    fprintf(file, "{\"model_type\": \"%s\"%s", type, *members ? ", " : "");
    for (; *members; members++)
        fputc(*members == '\'' ? '"' : *members, file);
    fputc('}', file);
    fclose(file);

    struct loaded loaded = {0};
    loaded.ok = model_config_load(folder, &loaded.model, &loaded.generation, &loaded.error);
    unlink(path);
    rmdir(folder);
    free(path);
    return loaded;
}

static struct model_config load_model(const char *type, const char *members)
{
    struct loaded loaded = load(type, members);
    if (!loaded.ok)
        fail_msg("%s", loaded.error.message);
    return loaded.model;
}

static struct block_spec block_of(struct model_config model, int32_t layer, int32_t position)
{
    return model.stack.blocks[model.stack.layers[layer].blocks[position]];
}

static struct attention_spec first_attention(const char *type, const char *members)
{
    return block_of(load_model(type, members), 0, 0).attention;
}

/* The default Gemma 4 has a mechanism that is refused, and the default GLM's heads have no even half. */
#define GLM "'head_dim': 128"
#define GEMMA4 "'hidden_size_per_layer_input': 0"

static const char *keys_needed_by(const char *type)
{
    return strcmp(type, "gemma4_text") == 0 ? GEMMA4 : strcmp(type, "glm4_moe") == 0 ? GLM : "";
}

/* The figures are those of transformers' AutoConfig.for_model(type), and of the model made from it. */
UNIT_TEST(a_config_with_no_keys_is_the_default_model_of_transformers)
{
    static const struct {
        const char *type;
        uint64_t parameters;
        int32_t context;
        int32_t window;
    } defaults[] = {
        {"llama", 6738415616, 2048, 0},
        {"mistral", 7241732096, 131072, 4096},
        {"mixtral", 46702792704, 131072, 0},
        {"qwen2", 12049846272, 32768, 0},
        {"qwen3", 12049461248, 32768, 0},
        {"qwen3_moe", 15350731776, 32768, 0},
        {"phi3", 3821079552, 4096, 0},
        {"gemma2", 2614341888, 8192, 4096},
        {"gemma3_text", 2628658432, 131072, 4096},
        {"gpt2", 124439808, 1024, 0},
        {"granitemoe", 37039116288, 2048, 0},
        {"qwen3_next", 79674391296, 32768, 0},
        {"qwen3_5_text", 8953803264, 32768, 0},
        {"qwen3_5_moe_text", 34660610688, 32768, 0},
        {"nemotron_h", 1968355720, 4096, 0},
        {"glm4_moe", 106851591808, 131072, 0},
        {"deepseek_v3", 671026419200, 4096, 0},
        {"deepseek_v32", 671877944064, 163840, 0},
        {"glm_moe_dsa", 743911218432, 202752, 0},
        {"deepseek_v4", 284328206295, 1048576, 0},
        {"minimax_m2", 228689764864, 196608, 0},
        {"gpt_oss", 116829156672, 131072, 128},
        {"mimo_v2_flash", 308778780864, 131072, 0},
        {"olmo3", 6888624128, 2048, 4096},
        {"ministral3", 8489553920, 262144, 0},
        /* Their norms without weights have scales of ones here. */
        {"gemma4_text", 3010758430 + 8960, 131072, 512},
        {"llama4_text", 107769861120 + 9216, 131072, 8192},
    };
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        struct model_config model = load_model(defaults[i].type, keys_needed_by(defaults[i].type));
        struct model_slice *whole = model_slice_whole(&model);
        assert_int_equal(slice_weight_bytes(whole, DTYPE_FLOAT32, WEIGHT_FLOAT), 4 * defaults[i].parameters);
        model_slice_free(whole);
        assert_int_equal(model.max_context, defaults[i].context);
        int32_t attention = stack_find_block(&model.stack, BLOCK_ATTENTION);
        assert_int_equal(attention < 0 ? 0 : model.stack.blocks[attention].attention.window,
                         defaults[i].window);
    }
}

UNIT_TEST(null_is_not_the_same_as_missing)
{
    assert_true(first_attention("mistral", "").window);
    assert_false(first_attention("mistral", "'sliding_window': null").window);
    assert_int_equal(first_attention("qwen2", "'num_attention_heads': 64").kv_heads, 32);
    assert_int_equal(
        first_attention("qwen2", "'num_attention_heads': 64, 'num_key_value_heads': null").kv_heads, 64);
    struct model_config gemma = load_model("gemma2", "'attn_logit_softcapping': null");
    assert_true(block_of(gemma, 0, 0).attention.score_cap == 0 && gemma.logits.cap == 30);
}

UNIT_TEST(five_of_six_layers_slide_in_gemma_3)
{
    struct loaded loaded =
        load("gemma3", "'torch_dtype': 'bfloat16', 'eos_token_id': 106, 'text_config': {'eos_token_id': 1}");
    assert_true(loaded.ok && loaded.model.embedding.tied && loaded.model.dtype == DTYPE_BFLOAT16);
    for (int32_t layer = 0; layer < 7; layer++) {
        struct attention_spec attention = block_of(loaded.model, layer, 0).attention;
        assert_int_equal(attention.window, layer == 5 ? 0 : 4096);
        assert_true(loaded.model.stack.ropes[attention.rope].base == (layer == 5 ? 1e6 : 1e4));
    }
    assert_int_equal(loaded.generation.end_token_count, 2);
}

UNIT_TEST(layers_may_differ_in_their_heads_and_in_having_experts)
{
    struct model_config model = load_model("qwen3_moe", "'decoder_sparse_step': 2, 'mlp_only_layers': [3], "
                                                        "'per_layer_config': {'01': {'head_dim': 32}}");
    for (int32_t layer = 0; layer < 6; layer++) {
        assert_int_equal(block_of(model, layer, 0).attention.head_size, layer == 1 ? 32 : 64);
        assert_int_equal(block_of(model, layer, 1).type,
                         layer == 1 || layer == 5 ? BLOCK_EXPERTS : BLOCK_MLP);
    }
    assert_int_equal(model.stack.block_count, 4);
}

UNIT_TEST(the_context_that_is_asked_for_chooses_the_long_rope_factors)
{
    static const struct {
        int32_t wanted;
        int32_t most;
        bool long_factors;
    } cases[] = {{0, 4096, false}, {4096, 8192, false}, {4097, 8192, true}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct model_config model =
            load_model("phi3", "'head_dim': 2, 'max_position_embeddings': 8192, 'rope_scaling': "
                               "{'type': 'yarn', 'short_factor': [1], 'long_factor': [2]}");
        struct error error;
        assert_false(model_config_choose_context(&model, 8193, &error));
        assert_true(model_config_choose_context(&model, cases[i].wanted, &error));
        assert_int_equal(model.max_context, cases[i].most);
        assert_int_equal(model.stack.ropes[0].takes_long_factors, cases[i].long_factors);
    }
}

UNIT_TEST(yarn_lengthens_the_context)
{
    assert_int_equal(load_model("qwen2", "'rope_scaling': {'type': 'yarn', 'factor': 4}").max_context,
                     4 * 32768);
}

UNIT_TEST(what_would_be_computed_wrongly_is_refused_by_name)
{
    static const struct {
        const char *type;
        const char *members;
        const char *named;
    } cases[] = {
        {"gemma", "", "gemma"},
        {"qwen2", "'architectures': ['Qwen2BiModel']", "Qwen2BiModel"},
        {"qwen2", "'is_causal': false", "is_causal"},
        {"bert", "'architectures': ['BertForQuestionAnswering']", "BertForQuestionAnswering"},
        {"bert", "'position_embedding_type': 'relative_key'", "relative_key"},
        {"bert", "'is_decoder': true", "is_decoder"},
        {"bert", "'hidden_size': 770", "770"},
        {"roberta", "'max_position_embeddings': 2", "max_position_embeddings"},
        {"distilbert", "'activation': 'mish'", "mish"},
        {"llama", "'mlp_bias': true", "mlp_bias"},
        {"llama", "'partial_rotary_factor': 0.5", "partial_rotary_factor"},
        {"llama", "'rope_scaling': 'yarn'", "rope_scaling"},
        {"llama", "'rope_scaling': {'rope_type': 'llama3', 'factor': 8}", "low_freq_factor"},
        {"llama", "'num_hidden_layers': 513", "num_hidden_layers"},
        {"qwen3", "'rope_parameters': {'full_attention': {}}", "each layer type"},
        {"qwen3", "'num_hidden_layers': 1, 'layer_types': ['linear_attention']", "linear_attention"},
        {"qwen3", "'num_hidden_layers': 1, 'layer_types': ['sliding_attention']", "sliding_window"},
        {"qwen3", "'layer_types': ['full_attention']", "layer_types"},
        {"qwen2", "'dual_chunk_attention_config': {}", "dual_chunk_attention_config"},
        {"qwen3_moe", "'mlp_only_layers': 0", "mlp_only_layers"},
        {"qwen3_moe", "'decoder_sparse_step': 0", "decoder_sparse_step"},
        {"qwen3", "'per_layer_config': {'32': {}}", "layers from 0 to 31"},
        {"qwen3", "'per_layer_config': {'1': {'skip': ['mlp']}}", "layer 1: skip is not supported"},
        {"qwen3", "'per_layer_config': {'1': {'num_key_value_heads': 5}}", "layer 1"},
        {"qwen3",
         "'per_layer_config': {'1': {'head_dim': 2}, '2': {'head_dim': 4}, '3': {'head_dim': 6}, '4': "
         "{'head_dim': 8}}",
         "more than 4 shapes"},
        {"granitemoe", "'logits_scaling': 0", "logits_scaling"},
        {"mixtral", "'num_experts_per_tok': 9", "num_experts_per_tok"},
        {"phi3", "'rope_scaling': {'type': 'longrope', 'short_factor': [1]}", "short_factor"},
        {"phi3", "'partial_rotary_factor': 0.1", "partial_rotary_factor"},
        {"gemma2", "'hidden_activation': 'gelu'", "gelu is not"},
        {"gemma3_text", "'use_bidirectional_attention': true", "use_bidirectional_attention"},
        {"gemma3_text", "'attn_logit_softcapping': 50", "attn_logit_softcapping"},
        {"gemma3_text", "'rope_parameters': {'rope_theta': 5}", "full_attention"},
        {"gemma3", "", "text_config"},
        {"qwen3_next", "'linear_num_value_heads': 24", "linear_num_value_heads"},
        {"qwen3_next", "'linear_key_head_dim': 512", "recurrent state of 512"},
        {"qwen3_next", "'linear_conv_kernel_dim': 5", "convolution over 5"},
        {"qwen3_5_text", "'num_hidden_layers': 3", "without any layer of attention"},
        {"qwen3_5_text", "'attn_output_gate': false", "attn_output_gate"},
        {"qwen3_5_moe_text", "'num_experts': 4097", "num_experts"},
        {"nemotron_h", "'hybrid_override_pattern': 'M*X'", "hybrid_override_pattern"},
        {"nemotron_h", "'layers_block_type': ['mamba', 'gru']", "gru"},
        {"nemotron_h", "'time_step_limit': [1]", "time_step_limit"},
        {"nemotron_h", "'use_bias': true", "use_bias"},
        {"glm4_moe", GLM ", 'n_group': 3, 'topk_group': 2", "n_group"},
        {"glm4_moe", GLM ", 'n_group': 64, 'topk_group': 2", "topk_group"},
        {"glm4_moe", GLM ", 'scoring_func': 'softmax'", "scoring_func"},
        {"deepseek_v3", "'attention_bias': true", "attention_bias"},
        {"deepseek_v3", "'moe_layer_freq': 2", "moe_layer_freq"},
        {"deepseek_v3", "'qk_rope_head_dim': 63", "qk_rope_head_dim"},
        {"deepseek_v3", "'scoring_func': 'softmax'", "scoring_func"},
        {"deepseek_v3", "'topk_method': 'greedy'", "topk_method"},
        {"deepseek_v32", "'q_lora_rank': null", "q_lora_rank"},
        {"deepseek_v32", "'index_head_dim': 32", "index_head_dim"},
        {"deepseek_v32", "'index_topk': 0", "index_topk"},
        {"glm_moe_dsa", "'num_hidden_layers': 2, 'indexer_types': ['shared', 'full']", "first layer"},
        {"glm_moe_dsa", "'index_topk_pattern': 'FS'", "index_topk_pattern"},
        {"glm_moe_dsa", "'indexer_rope_interleave': false", "indexer_rope_interleave"},
        {"deepseek_v4", "'num_hidden_layers': 2, 'compress_ratios': [0, 2]", "compress_ratios"},
        {"deepseek_v4", "'compress_ratios': [0, 4]", "each of the 43 layers"},
        {"deepseek_v4", "'compress_rate_hca': 100", "power of two"},
        {"deepseek_v4", "'o_groups': 7", "o_groups"},
        {"deepseek_v4", "'num_key_value_heads': 2", "num_key_value_heads"},
        {"deepseek_v4", "'scoring_func': 'sigmoid'", "scoring_func"},
        {"deepseek_v4", "'hc_mult': 9", "hc_mult"},
        {"minimax_m2", "'attn_type_list': [1, 0]", "lightning"},
        {"mimo_v2_flash", "'swa_rope_theta': 5", "swa_rope_theta"},
        {"mimo_v2_flash", "'v_head_dim': 256", "a value has 256"},
        {"gemma4_text", "", "hidden_size_per_layer_input"},
        {"gemma4_text", GEMMA4 ", 'num_kv_shared_layers': 2", "num_kv_shared_layers"},
        {"gemma4_text", GEMMA4 ", 'use_bidirectional_attention': 'all'", "use_bidirectional_attention"},
        {"gemma4_text", GEMMA4 ", 'enable_moe_block': true", "top_k_experts"},
        {"llama4_text", "'no_rope_layers': [1]", "no_rope_layers"},
        {"olmo3", "'rope_theta': 10000", "sliding layers"},
        {"mistral3", "'text_config': {'model_type': 'mistral4'}", "mistral4"},
        {"gpt2", "'add_cross_attention': true", "add_cross_attention"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct loaded loaded = load(cases[i].type, cases[i].members);
        assert_contains(loaded.error.message, cases[i].named);
        assert_false(loaded.ok);
    }
}

UNIT_TEST(an_override_changes_only_what_it_names)
{
    struct generation_config generation = {.temperature = 0.6, .top_p = 0.9};
    struct error error;
    assert_true(generation_config_override(&generation, "{\"temperature\": 0, \"eos_token_id\": 7}", &error));
    assert_true(generation.temperature == 0 && generation.top_p == 0.9);
    assert_true(generation_config_is_end_token(&generation, 7));

    static const char *const bad[][2] = {{"{\"temprature\": 1}", "temprature"},
                                         {"{\"top_p\": 2}", "top_p"},
                                         {"[]", "JSON object"},
                                         {"{", "--override-generation-config"}};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(generation_config_override(&generation, bad[i][0], &error));
        assert_contains(error.message, bad[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_config_with_no_keys_is_the_default_model_of_transformers),
        cmocka_unit_test(null_is_not_the_same_as_missing),
        cmocka_unit_test(five_of_six_layers_slide_in_gemma_3),
        cmocka_unit_test(layers_may_differ_in_their_heads_and_in_having_experts),
        cmocka_unit_test(the_context_that_is_asked_for_chooses_the_long_rope_factors),
        cmocka_unit_test(yarn_lengthens_the_context),
        cmocka_unit_test(what_would_be_computed_wrongly_is_refused_by_name),
        cmocka_unit_test(an_override_changes_only_what_it_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
