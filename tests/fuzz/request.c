/* The input is a request's body, with two more members: `route` is the path, and `on` one of the models in
 * `names`. What a dialect asks of the engine is in range, and its reply to a made-up answer is JSON. */
#include <math.h>

#include "base/file.h"
#include "coordinator/api/call.h"
#include "coordinator/api/response_store.h"
#include "coordinator/task_text.h"
#include "launcher/options.h"
#include "tests/fuzz/fuzz.h"

#define MOST_CHOICES 16

static const char *const names[] = {".", "bert", "bert-pairs", "qwen2-steps", "images", "qwen-images"};

static struct loaded {
    struct served_model served;
    struct model_config config;
    struct generation_config generation;
    struct task_settings settings;
    struct image_rules images;
} models[COUNT_OF(names)];

static void load(struct loaded *model, const char *const *name)
{
    struct options options = {0};
    option_set_defaults(options_for(COMMAND_SERVE), &options);
    struct api_options *api = &options.coordinator.api;
    api->limits.choices = MOST_CHOICES;
    api->limits.image_pixels = 1 << 14;
    if (strcmp(*name, "qwen2-steps") == 0)
        options.coordinator.task.pooler = "{\"step_tag_id\": 265}"; /* <|turn|> */

    struct model_config *config = &model->config;
    struct error error;
    char *folder = file_join(fuzz_model(), *name);
    struct tokenizer *tokenizer = tokenizer_load(folder, &error);
    struct chat_template *template;
    CHECK(tokenizer && chat_template_load(folder, NULL, &template, &error) &&
          task_settings_load(&model->settings, folder, &options.coordinator.task, config, &model->generation,
                             &error) &&
          task_settings_follow_tokenizer(&model->settings, folder, config, &(int32_t){0}, &error) &&
          task_text_use_tokenizer(&model->settings, config, tokenizer, &error));
    CHECK(image_rules_load(&model->images, folder, config, api, &error));
    model->served = (struct served_model){
        .names = name,
        .name_count = 1,
        .root = folder,
        .vocabulary_size = config->vocabulary_size,
        .max_context = 500,
        .generation = &model->generation,
        .task = config->task,
        .settings = &model->settings,
        .tokenizer = tokenizer,
        .chat_template = template,
        .images = image_rules_with_template(&model->images, template),
        .tokenizer_folder = folder,
        .options = *api,
        .grammars = grammar_compiler_create(tokenizer, config->vocabulary_size, model->generation.end_tokens,
                                            model->generation.end_token_count),
        .format = {.reasoning = known_reasoning->marks, .calls = *call_format_named("hermes")},
        .responses = response_store_create(1 << 16),
    };
}

static const struct served_model *model;
static ARRAY(struct started {
    struct generation_request request;
    generation_callback callback;
    void *context;
}) started;

static void check_tokens(const int32_t *tokens, int32_t count, int32_t end)
{
    for (int32_t i = 0; i < count; i++)
        CHECK(tokens[i] >= 0 && tokens[i] < end);
}

static void check_sampling(const struct generation_request *request)
{
    struct sampling sampling = request->sampling;
    CHECK(isfinite(sampling.temperature) && sampling.temperature >= 0 && sampling.top_k >= 0);
    CHECK(sampling.top_p >= 0 && sampling.top_p <= 1 && sampling.min_p >= 0 && sampling.min_p <= 1);
    CHECK(isfinite(sampling.repetition_penalty + sampling.presence_penalty + sampling.frequency_penalty));
    CHECK(sampling.logprobs <= SAMPLING_MAX_LOGPROBS && request->prompt_logprobs <= SAMPLING_MAX_LOGPROBS);
    CHECK(request->max_tokens >= 0 && request->max_tokens <= model->max_context - request->prompt_length);
    check_tokens(request->listed, request->listed ? sampling.logprobs : 0, model->vocabulary_size);
    check_tokens(request->stop_tokens, request->stop_token_count, model->vocabulary_size);
    check_tokens(request->allowed_tokens, request->allowed_token_count, model->vocabulary_size);
    for (int32_t i = 0; i < request->bias_count; i++) {
        check_tokens(&request->biases[i].token, 1, model->vocabulary_size);
        CHECK(isfinite(request->biases[i].bias));
    }
}

/* The linker puts this in the place of the engine's. */
__typeof__(engine_generate) __wrap_engine_generate;
struct generation *__wrap_engine_generate(struct engine *engine, const struct generation_request *request,
                                          generation_callback callback, void *context)
{
    (void)engine;
    CHECK(request->prompt_length > 0 && request->prompt_length <= model->max_context);
    check_tokens(request->prompt, request->prompt_length, model->vocabulary_size);
    check_tokens(request->pooling.positions, request->pooling.position_count, request->prompt_length);
    if (ability_has(model, ABILITY_GENERATE))
        check_sampling(request);
    ARRAY_PUSH(&started, (struct started){*request, callback, context});
    return NULL;
}

/* One token, or the task's vectors. */
static void answer(const struct started *one)
{
    static const char text[] = "<think>\"</think>é<tool_call>{\"name\": \"f\", \"arguments\": {}}";
    const struct generation_request *request = &one->request;
    struct sample *samples = memory_new((size_t)request->prompt_length, sizeof *samples);
    static struct token_logprob top[SAMPLING_MAX_LOGPROBS];
    for (int32_t i = 0; i < request->prompt_length; i++)
        samples[i] = (struct sample){{0xC3, -INFINITY}, request->prompt_logprobs, top};
    struct sample sample = {samples->chosen, MAX(request->sampling.logprobs, 0), top};
    struct generation_event event = {.finish = FINISH_STOP, .text = ""};
    float *vectors = NULL;
    if (task_traits(&model->task)->result == TASK_RESULT_VECTORS) {
        event.vector_count = MAX(request->pooling.position_count, 1);
        event.vectors = vectors = memory_new((size_t)event.vector_count * model->task.outputs, sizeof(float));
    } else if (request->max_tokens > 0) {
        event = (struct generation_event){.finish = FINISH_LENGTH,
                                          .sample = &sample,
                                          .text = text,
                                          .text_length = strlen(text),
                                          .weight_version = "\"one\""};
    }
    event.prompt_samples = request->scores_prompt ? samples : NULL;
    if (request->priority == 7 && !vectors) /* stands for an operator who aborts it at once */
        event = (struct generation_event){.finish = FINISH_ABORTED, .text = ""};
    int32_t beams = request->beams.width ? request->beams.returned : 1;
    for (; event.beam < beams; event.beam++) {
        event.more_beams = event.beam + 1 < beams;
        one->callback(one->context, &event);
    }
    free(vectors);
    free(samples);
}

static void check_reply(struct buffer *reply, const struct inference *inference, bool is_binary)
{
    CHECK(reply->length > 0 || inference->request.stream);
    /* Some dialects write several events at once, one on each line. */
    for (char *line = reply->data; !is_binary && line && *line;) {
        size_t length = inference->request.stream ? strcspn(line, "\n") : reply->length;
        CHECK(fuzz_is_json(&(struct buffer){line, length, length}));
        line += length + (line[length] == '\n');
    }
    buffer_free(reply);
}

static void on_progress(void *dialect, struct choice *choice)
{
    struct buffer event = {0};
    if (!choice->inference->request.stream)
        return;
    ((const struct dialect *)dialect)->write_event(choice->inference, choice, &event);
    check_reply(&event, choice->inference, false);
}

static void on_end(void *context, struct inference *inference)
{
    const struct dialect *dialect = context;
    struct buffer reply = {0};
    dialect->write(inference, &reply);
    check_reply(&reply, inference, dialect->add_headers && strstr(buffer_text(&reply), "binary_data_size"));
}

static void run_inference(const struct dialect *dialect, const struct api_input *input)
{
    struct inference *inference = memory_new(1, dialect->size);
    request_init(&inference->request, model);
    inference->request.chosen = input->chosen;
    struct api_error *failure = &inference->failure;
    if (dialect->read(inference, input, &failure->error)) {
        started.count = 0;
        inference_start(inference, NULL,
                        (struct inference_listener){on_progress, on_end, .context = (void *)dialect});
        for (size_t i = 0; i < started.count; i++)
            answer(&started.items[i]);
    } else {
        struct buffer reply = {0};
        input->route->write_error(&reply, HTTP_BADREQUEST, failure->error.message);
        CHECK(failure->error.message[0]);
        check_reply(&reply, inference, false);
    }
    if (dialect->release)
        dialect->release(inference);
    inference_free(inference);
    free(inference);
}

/* Takes the two members off the body. */
static bool choose(struct api_input *input)
{
    const char *name = json_get_string(input->body, "on");
    const char *path = json_get_string(input->body, "route");
    size_t index = COUNT_OF(names) - 1;
    while (index > 0 && !(name && strcmp(name, names[index]) == 0))
        index--;
    if (!models[index].served.names)
        load(&models[index], &names[index]);
    input->model = model = &models[index].served;
    input->chosen.name = names[index];

    struct http_site site = api_site(NULL, &model->options);
    for (const struct http_route *route = site.routes; route < site.routes + site.route_count; route++)
        if (path && route->handle == call_handle && strcmp(path, route->path) == 0)
            input->route = route->data;
    cJSON_DeleteItemFromObjectCaseSensitive(input->body, "on");
    cJSON_DeleteItemFromObjectCaseSensitive(input->body, "route");
    return input->route;
}

void fuzz_one(const char *data, size_t size)
{
    struct error error;
    cJSON *root = json_parse(data, size, &error);
    struct api_input input = {.body = root, .tail = "\2\0\0\0Hi", .tail_length = size % 2 ? 6 : 0};
    if (cJSON_IsObject(root) && choose(&input)) {
        const struct dialect *dialect = call_choose_route(&input)->dialect;
        if (!ability_has(model, dialect->ability)) {
            CHECK(!ability_require(model, dialect->ability, &error));
        } else if (dialect->split) {
            cJSON *bodies = dialect->split(root, &error);
            for (input.body = bodies ? bodies->child : NULL; input.body; input.body = input.body->next)
                run_inference(dialect, &input);
            cJSON_Delete(bodies);
        } else {
            run_inference(dialect, &input);
        }
    }
    cJSON_Delete(root);
}
