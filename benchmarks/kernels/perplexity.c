/* A model's perplexity on a text, on one CPU shard, by llama-perplexity's method: the text is cut into
 * windows of 512 tokens, and the second half of each is scored.
 *
 *   perplexity MODEL [--quantization int8 ...] < text */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "hub/hub.h"
#include "launcher/options.h"
#include "shard/serve/start.h"

enum {
    WINDOW = 512,
    FIRST_SCORED = WINDOW / 2,
    SCORED = WINDOW - 1 - FIRST_SCORED,
};

static double surprise(const float *logits, size_t count, int32_t token)
{
    float peak = -INFINITY;
    double total = 0;
    for (size_t i = 0; i < count; i++)
        peak = MAX(peak, logits[i]);
    for (size_t i = 0; i < count; i++)
        total += expf(logits[i] - peak);
    return peak + log(total) - logits[token];
}

static double score_window(struct model *model, const int32_t *tokens)
{
    static int32_t counting[WINDOW];
    static struct batch_draw draws[SCORED];
    for (int32_t i = 0; i < WINDOW; i++)
        counting[i] = i;
    for (int32_t i = 0; i < SCORED; i++)
        draws[i].sampling = (struct sampling){.top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS};
    struct batch batch = {WINDOW,
                          1,
                          WINDOW / KV_PAGE_TOKENS,
                          SCORED,
                          tokens,
                          counting,
                          counting,
                          &(struct batch_run){.row_count = WINDOW},
                          counting,
                          counting + FIRST_SCORED,
                          .draws = draws,
                          .states = &(struct batch_state){-1, 0, -1, 0}};
    model->backend->ops->submit(model->backend, &batch, model_forward, model);

    size_t vocabulary = (size_t)model->slice->config->vocabulary_size;
    const float *logits = model->buffers[model->slice->ending.logits];
    double total = 0;
    for (size_t i = 0; i < SCORED; i++)
        total += surprise(logits + i * vocabulary, vocabulary, tokens[FIRST_SCORED + i + 1]);
    return total;
}

static bool read_tokens(const char *folder, int32_t vocabulary, struct token_list *tokens,
                        struct error *error)
{
    struct tokenizer *tokenizer = tokenizer_load(folder, error);
    struct buffer text = {0};
    bool ok = tokenizer && file_read_text("/dev/stdin", &text, error) &&
              tokenizer_encode(tokenizer, buffer_text(&text), text.length, false, tokens, error) &&
              (tokens->count >= WINDOW ||
               FAIL(error, "the text has %zu tokens; it needs at least %d", tokens->count, WINDOW)) &&
              (tokenizer_size(tokenizer) <= vocabulary ||
               FAIL(error, "the tokenizer has more tokens than the model"));
    buffer_free(&text);
    tokenizer_free(tokenizer);
    return ok;
}

static bool read_setup(int count, char **arguments, struct link_setup *setup, struct error *error)
{
    struct options options = {0};
    struct generation_config generation;
    if (!option_parse(options_for(COMMAND_SERVE), count - 1, arguments + 1, &options,
                      &options.coordinator.model, error))
        return false;
    if (!options.coordinator.model)
        return FAIL(error, "usage: perplexity MODEL [flags of trireme serve] < text");
    char *folder = hub_resolve(options.coordinator.model, options.coordinator.revision,
                               HUB_CONFIG | HUB_TOKENIZER | HUB_WEIGHTS, error);
    if (!folder)
        return false;
    snprintf(setup->folder, sizeof setup->folder, "%s", folder);
    free(folder);
    setup->config_hash = file_hash(setup->folder, "config.json");
    setup->options = options.coordinator.engine;
    setup->options.layout = layout_even(1, 1);
    setup->options.device = DEVICE_CPU;
    setup->options.max_rows = setup->options.max_context = setup->options.max_sequences = WINDOW;
    return model_config_load(setup->folder, &setup->model, &generation, error) &&
           quantization_config_resolve(&setup->model.quantization, &setup->options.quantization,
                                       setup->options.load_format == LOAD_DUMMY, error);
}

int main(int count, char **arguments)
{
    struct link_setup setup = {.seat = {.count = 1, .loading = 1}};
    struct error error;
    struct token_list tokens = {0};
    struct started started = {0};
    struct collectives alone = collectives_alone();
    bool ok = read_setup(count, arguments, &setup, &error) &&
              read_tokens(setup.folder, setup.model.vocabulary_size, &tokens, &error) &&
              start_once(&started, &setup, &alone, &error);
    if (ok) {
        size_t windows = tokens.count / WINDOW;
        double total = 0;
        for (size_t i = 0; i < windows; i++)
            total += score_window(&started.model, tokens.items + i * WINDOW);
        printf("perplexity %.4f over %zu windows\n", exp(total / (double)(windows * SCORED)), windows);
    } else {
        log_error("%s", error.message);
    }
    start_undo(&started);
    free(tokens.items);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
