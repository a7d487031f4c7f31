/* A model that has run can be filled with another checkpoint's weights, and then is that model. */
#include "tests/unit/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "shard/load/check.h"
#include "shard/load/load.h"
#include "shard/serve/start.h"

/* A dense layer, then one with experts. */
static const char config_text[] =
    "{\"model_type\": \"qwen3_moe\", \"hidden_size\": 64, \"num_hidden_layers\": 2, \"head_dim\": 32,"
    " \"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"intermediate_size\": 96, \"vocab_size\": 50,"
    " \"moe_intermediate_size\": 64, \"num_experts\": 3, \"num_experts_per_tok\": 2, \"mlp_only_layers\": "
    "[0],"
    " \"attention_bias\": true, \"max_position_embeddings\": 64}";

struct folder {
    char path[32];
    struct model_config config;
};

static FILE *create_file(const struct folder *folder, const char *name)
{
    char *path = file_join(folder->path, name);
    FILE *file = fopen(path, "w");
    CHECK(file);
    free(path);
    return file;
}

static void add_tensor(struct buffer *header, struct buffer *data, const char *name, int32_t rows,
                       int32_t columns, uint64_t seed)
{
    size_t start = data->length;
    for (int32_t i = 0; i < rows * MAX(columns, 1); i++) {
        float value = (float)(random_at(seed, data->length) % 2001) / 2000 - 0.5F;
        buffer_append(data, &value, sizeof value);
    }
    buffer_printf(header, "%c\"%s\": {\"dtype\": \"F32\", \"shape\": [%d", start ? ',' : '{', name, rows);
    if (columns > 0)
        buffer_printf(header, ", %d", columns);
    buffer_printf(header, "], \"data_offsets\": [%zu, %zu]}", start, data->length);
}

static void write_weights(const struct folder *folder, uint64_t seed)
{
    struct model_slice *whole = model_slice_whole(&folder->config);
    struct locator locator = locator_create(NULL, &folder->config);
    struct buffer header = {0};
    struct buffer data = {0};
    FOR_EACH_TENSOR (spec, whole)
        for (int part = 0; part < tensor_part_count(spec); part++)
            add_tensor(&header, &data, locate_name(&locator, spec, part).text, spec->parts[part].rows.size,
                       tensor_is_vector(spec) ? 0 : spec->columns.size, seed);
    buffer_append(&header, "}", 1);

    FILE *file = create_file(folder, "model.safetensors");
    uint64_t header_bytes = header.length;
    fwrite(&header_bytes, sizeof header_bytes, 1, file);
    fwrite(header.data, 1, header.length, file);
    fwrite(data.data, 1, data.length, file);
    assert_int_equal(fclose(file), 0);
    buffer_free(&header);
    buffer_free(&data);
    model_slice_free(whole);
}

static struct folder create_folder(uint64_t seed)
{
    struct folder folder = {.path = "/tmp/trireme-refill-XXXXXX"};
    assert_non_null(mkdtemp(folder.path));
    FILE *file = create_file(&folder, "config.json");
    fputs(config_text, file);
    assert_int_equal(fclose(file), 0);
    struct generation_config generation;
    struct error error;
    assert_true(model_config_load(folder.path, &folder.config, &generation, &error));
    write_weights(&folder, seed);
    return folder;
}

static void remove_folder(const struct folder *folder)
{
    static const char *const names[] = {"config.json", "model.safetensors"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *path = file_join(folder->path, names[i]);
        unlink(path);
        free(path);
    }
    rmdir(folder->path);
}

/* Starts the model, or fills a started one again. */
static struct model_files *load(struct started *started, const struct folder *folder,
                                enum weight_format format, struct collectives *alone)
{
    struct link_setup setup = {.options = {.device = DEVICE_CPU,
                                           .quantization = format,
                                           .threads = 1,
                                           .max_sequences = 1,
                                           .kv_bytes = MIB,
                                           .layout = layout_even(1, 1)},
                               .model = folder->config,
                               .seat = {.count = 1, .loading = 1},
                               .config_hash = file_hash(folder->path, "config.json")};
    memcpy(setup.folder, folder->path, sizeof folder->path);
    struct error error;
    struct model_files *files = model_files_open(&setup, NULL, alone, &error);
    if (!files || !(started->backend ? start_refill : start_model)(started, &setup, files, alone, &error))
        fail_msg("%s", error.message);
    return files;
}

enum {
    LISTED = 20
};

struct prediction {
    struct token_logprob top[LISTED];
};

/* The likeliest tokens after a fixed prompt. */
static struct prediction predict(struct started *started)
{
    static const int32_t tokens[] = {7, 41, 3, 18, 29};
    static const int32_t positions[] = {0, 1, 2, 3, 4};
    int32_t rows = COUNT_OF(tokens);
    struct batch_draw draw = {.sampling = {.top_p = 1, .logprobs = LISTED}, .position = rows};
    struct batch batch = {.row_count = rows,
                          .run_count = 1,
                          .page_count = 1,
                          .draw_count = 1,
                          .tokens = tokens,
                          .positions = positions,
                          .kv_rows = positions,
                          .runs = &(struct batch_run){.row_count = rows},
                          .pages = &(int32_t){0},
                          .draw_rows = &(int32_t){rows - 1},
                          .draws = &draw};
    struct backend *backend = started->backend;
    struct sample sample;
    struct error error;
    CHECK(backend);
    backend->ops->submit(backend, &batch, model_forward, &started->model);
    assert_int_equal(backend->ops->collect(backend, true, &sample, &error), STEP_DONE);
    struct prediction prediction;
    memcpy(prediction.top, sample.top, sizeof prediction.top);
    return prediction;
}

UNIT_TEST(filled_again_a_model_has_the_bits_of_one_that_started_with_those_weights)
{
    struct folder old = create_folder(1);
    struct folder new = create_folder(2);
    static const enum weight_format formats[] = {WEIGHT_FLOAT, WEIGHT_INT8, WEIGHT_FP8};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        struct collectives alone = collectives_alone();
        struct started started = {0};
        struct model_files *files = load(&started, &new, formats[i], &alone);
        struct prediction expected = predict(&started);
        uint64_t expected_hash = started.report.weights_hash;
        start_undo(&started);
        model_files_close(files);

        struct model_files *old_files = load(&started, &old, formats[i], &alone);
        struct prediction before = predict(&started);
        assert_memory_not_equal(&before, &expected, sizeof expected);
        files = load(&started, &new, formats[i], &alone);
        assert_int_equal(started.report.weights_hash, expected_hash);
        struct prediction after = predict(&started);
        assert_memory_equal(&after, &expected, sizeof expected);
        start_undo(&started);
        model_files_close(files);
        model_files_close(old_files);
    }
    remove_folder(&old);
    remove_folder(&new);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(filled_again_a_model_has_the_bits_of_one_that_started_with_those_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
