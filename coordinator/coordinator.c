#include "coordinator/coordinator.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "coordinator/announce.h"
#include "coordinator/api/api.h"
#include "coordinator/api/response_store.h"
#include "coordinator/drafter_choice.h"
#include "coordinator/offload_settings.h"
#include "coordinator/task_text.h"
#include "coordinator/telemetry/traces/tracer.h"
#include "coordinator/text/tools/detect.h"
#include "hub/base.h"

/* At shutdown, the loop runs for this long at a time until the last replies have been sent, up to
 * FAREWELL_LOOKS times. */
#define FAREWELL_MICROSECONDS 50000
#define FAREWELL_LOOKS 100
#define SHUTTING_DOWN "the server is shutting down"

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};

struct coordinator {
    const struct coordinator_options *options;
    double started_at;
    struct hub_base base;
    struct adapter_registry *adapters;
    struct link_setup setup;
    cJSON *config; /* see `served_model` */
    struct generation_config generation;
    struct task_settings task;
    struct speculative_config speculation;
    char *tokenizer_folder;
    struct tokenizer *tokenizer;
    struct chat_template *chat_template;
    struct image_rules images;

    struct event_base *loop;
    struct http_server *server;
    struct tracer *tracer;
    struct api api;
    struct event *signals[COUNT_OF(stop_signals)];
    struct event *drain_deadline;
    struct shard_source source;
    struct error *failure;
    bool failed;
};

static struct name_list served_names(const struct coordinator_options *options)
{
    return options->served_names.count ? options->served_names : (struct name_list){&options->model, 1};
}

/* Trainers save the tokenizer and the template that they used beside an adapter. */
static const char *other_tokenizer(const struct coordinator *coordinator)
{
    const char *adapter = coordinator->base.adapter_folder;
    return coordinator->options->tokenizer       ? coordinator->options->tokenizer
           : adapter && tokenizer_is_in(adapter) ? adapter
                                                 : NULL;
}

/* transformers applies an adapter that lies beside a model's weights. That is wrong if they were merged, and
 * nothing in the folder says whether they were. With --lora-modules, the user has said how it is to be
 * used. */
static bool check_adapter_beside(const struct coordinator *coordinator, struct error *error)
{
    const char *model = coordinator->options->model;
    if (coordinator->base.adapter_folder || coordinator->options->adapters.modules.count > 0 ||
        !file_exists(model, ADAPTER_CONFIG_FILE) || !file_exists(model, ADAPTER_WEIGHTS_FILE))
        return true;
    return FAIL(error,
                "%s has both a model's weights and an " ADAPTER_CONFIG_FILE "; if the adapter is merged into "
                "them, move that file away; if not, serve it with --lora-modules NAME=%s",
                model, model);
}

/* HUB_WEIGHTS, or 0 if this process need not download any. */
static unsigned weight_files(const struct coordinator_options *options)
{
    return options->engine.load_format == LOAD_DUMMY || options->shards_fetch_weights ? 0 : HUB_WEIGHTS;
}

static bool find_model(struct coordinator *coordinator, struct error *error)
{
    const struct coordinator_options *options = coordinator->options;
    struct link_setup *setup = &coordinator->setup;
    setup->options = options->engine;
    setup->options.takes_orders = options->api.admin_routes;
    setup->options.compute.max_logprobs = api_most_logprobs(&options->api.limits);
    if (options->api.limits.logprobs != setup->options.compute.max_logprobs)
        log_info("--max-logprobs counts as %d, which is the most", setup->options.compute.max_logprobs);
    if (options->http.admin_key && !options->api.admin_routes)
        log_info("--admin-api-key has no effect without --enable-admin-routes");

    /* The config comes first, so that an unsupported model is refused before its weights are downloaded. */
    char *folder = hub_resolve_base(options->model, options->revision, HUB_CONFIG, &coordinator->base, error);
    struct task_options task = options->task;
    bool ok = folder && check_adapter_beside(coordinator, error) &&
              adapter_config_read_task(coordinator->base.adapter_folder, &task.adapter, error) &&
              task_settings_load(&coordinator->task, folder, &task, &setup->model, &coordinator->generation,
                                 error) &&
              generation_config_choose(&coordinator->generation,
                                       (struct generation_choice){folder, options->generation_source,
                                                                  options->generation_override},
                                       error);
    ok = ok && image_rules_load(&coordinator->images, folder, &setup->model, &options->api, error);
    free(folder);
    if (!ok || !quantization_config_resolve(&setup->model.quantization, &setup->options.quantization,
                                            options->engine.load_format == LOAD_DUMMY, error))
        return false;
    if (!model_config_choose_context(&setup->model, options->engine.max_context, error))
        return false;

    const struct hub_base *base = &coordinator->base;
    if (!adapters_start(&options->adapters, options->api.runtime_adapters,
                        (struct model_names){served_names(options), base, options->model}, setup,
                        &coordinator->adapters, error))
        return false;
    const char *tokenizer = other_tokenizer(coordinator);
    unsigned files = HUB_CONFIG | (tokenizer ? 0 : HUB_TOKENIZER) | weight_files(options);
    folder = hub_resolve(base->model, base->revision, files, error);
    if (!folder)
        return false;
    snprintf(setup->folder, sizeof setup->folder, "%s", folder);
    free(folder);
    if (!file_is_folder(base->model))
        snprintf(setup->repository, sizeof setup->repository, "%s", base->model);
    setup->config_hash = file_hash(setup->folder, "config.json");
    if (options->api.admin_routes &&
        !(coordinator->config = model_config_parse(setup->folder, task.overrides, error)))
        return false;
    if (!offload_settings_read(coordinator->options, &setup->offload, error))
        return false;
    coordinator->tokenizer_folder = tokenizer ? hub_resolve(tokenizer, NULL, HUB_TOKENIZER, error)
                                              : memory_duplicate_string(setup->folder);
    return coordinator->tokenizer_folder &&
           task_settings_follow_tokenizer(&coordinator->task, coordinator->tokenizer_folder, &setup->model,
                                          &setup->options.max_context, error);
}

static bool choose_speculation(struct coordinator *coordinator, struct error *error)
{
    const char *text = coordinator->options->speculative_config;
    if (!coordinator->setup.options.speculates) {
        if (text)
            log_info("--speculative-config has no effect: --no-speculative-decoding turns all drafting off");
        return true;
    }
    struct link_setup *setup = &coordinator->setup;
    return speculative_config_read(&coordinator->speculation, text, error) &&
           drafter_choose(&coordinator->speculation, setup->folder,
                          HUB_CONFIG | weight_files(coordinator->options), setup, error);
}

static bool load_text(struct coordinator *coordinator, struct error *error)
{
    const struct coordinator_options *options = coordinator->options;
    const char *folder = coordinator->tokenizer_folder;
    struct task_settings *task = &coordinator->task;
    struct model_config *model = &coordinator->setup.model;
    if (!tokenizer_is_in(folder)) {
        if (options->tokenizer || options->engine.load_format != LOAD_DUMMY)
            return FAIL(error,
                        "%s has no tokenizer.json; name a folder that has one with --tokenizer, or write one "
                        "with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
                        folder);
        log_info("there is no tokenizer.json, so prompts must be token ids and replies have no text");
        return task_text_use_tokenizer(task, model, NULL, error);
    }
    coordinator->tokenizer = tokenizer_load(folder, error);
    if (!coordinator->tokenizer || !task_text_use_tokenizer(task, model, coordinator->tokenizer, error) ||
        !chat_template_load(folder, options->chat_template, &coordinator->chat_template, error) ||
        !chat_template_fall_back(coordinator->setup.folder, &coordinator->chat_template, error) ||
        !task_text_choose_template(task, model, coordinator->tokenizer, folder, options->chat_template,
                                   &coordinator->chat_template, error) ||
        (options->template_variables &&
         !chat_template_add_defaults(coordinator->chat_template, options->template_variables, error)))
        return false;
    int32_t end_token = tokenizer_end_token(coordinator->tokenizer);
    return end_token < 0 || generation_config_add_end_token(&coordinator->generation, end_token) ||
           FAIL(error, "the model has more than %d end tokens", GENERATION_MAX_END_TOKENS);
}

struct coordinator *coordinator_create(const struct coordinator_options *options, struct error *error)
{
    struct coordinator *coordinator = memory_new(1, sizeof *coordinator);
    coordinator->options = options;
    coordinator->started_at = clock_seconds();
    coordinator->loop = event_base_new();
    CHECK(coordinator->loop);
    coordinator->server = http_server_create(coordinator->loop, options->host, options->port, &options->http,
                                             api_site(&coordinator->api, &options->api), error);
    if (coordinator->server &&
        tracer_create(options->telemetry.traces_endpoint, &coordinator->tracer, error) &&
        find_model(coordinator, error) && choose_speculation(coordinator, error))
        return coordinator;
    coordinator_destroy(coordinator);
    return NULL;
}

struct link_setup *coordinator_setup(struct coordinator *coordinator)
{
    return &coordinator->setup;
}

static bool is_alone(const struct coordinator *coordinator)
{
    return coordinator->source.open && !coordinator->source.start;
}

static int32_t count_serving_replicas(const struct engine *engine)
{
    int32_t count = 0;
    const struct replica *replica;
    TAILQ_FOREACH (replica, engine_replicas(engine), all)
        count += replica->scheduler != NULL;
    return count;
}

static void on_replica_ready(void *context, const struct replica *replica)
{
    const struct coordinator *coordinator = context;
    http_server_use_senders(coordinator->server, count_serving_replicas(coordinator->api.engine));
    announce_replica(replica, &coordinator->setup,
                     coordinator->source.open || coordinator->source.replicas > 1);
}

static void on_opened(void *context, int32_t max_context)
{
    struct coordinator *coordinator = context;
    const char *url = http_server_url(coordinator->server);
    coordinator->api.model.max_context = max_context;
    announce_context(max_context, coordinator->options->engine.max_context, &coordinator->setup.model,
                     engine_counts(coordinator->api.engine).schedulers);
    log_info("ready after %.2f s", clock_seconds() - coordinator->started_at);
    if (!is_alone(coordinator))
        log_info("listening on %s", url);
    char target[400];
    snprintf(target, sizeof target, "%s%s",
             coordinator->options->http.keys.count ? "-H \"Authorization: Bearer $TRIREME_API_KEY\" " : "",
             url);
    announce_example(target, &coordinator->api.model);
    api_release_held(&coordinator->api, NULL);
}

static void end_loop(struct coordinator *coordinator, const char *reason)
{
    engine_stop(coordinator->api.engine, reason);
    api_release_held(&coordinator->api, reason);
    event_base_loopexit(coordinator->loop, &(struct timeval){.tv_usec = FAREWELL_MICROSECONDS});
}

static void on_stopped(void *context, const char *failure)
{
    struct coordinator *coordinator = context;
    coordinator->failed = failure;
    if (failure)
        error_format(coordinator->failure, "%s", failure);
    end_loop(coordinator, failure ? failure : SHUTTING_DOWN);
}

static void on_drain_deadline(evutil_socket_t unused, short events, void *coordinator)
{
    (void)unused, (void)events;
    log_warning("the remaining requests have outlasted --shutdown-timeout");
    end_loop(coordinator, SHUTTING_DOWN);
}

/* Under a user's mpirun the shards get the signal too, so no request could be finished. */
static void on_signal(evutil_socket_t number, short events, void *argument)
{
    (void)events;
    struct coordinator *coordinator = argument;
    struct engine *engine = coordinator->api.engine;
    struct scheduler_counts counts = engine_counts(engine).schedulers;
    int32_t unfinished = counts.running + counts.waiting;
    if (number != SIGTERM || unfinished == 0 || engine_state(engine) == ENGINE_DRAINING ||
        !(coordinator->source.start || coordinator->source.open)) {
        log_info("stopping: %s", strsignal(number));
        end_loop(coordinator, SHUTTING_DOWN);
        return;
    }
    log_info("stopping once %d sequence%s ended; another signal stops at once", unfinished,
             unfinished == 1 ? " has" : "s have");
    engine_drain(engine);
    struct timeval wait = clock_timeval(coordinator->options->shutdown_timeout);
    coordinator->drain_deadline = evtimer_new(coordinator->loop, on_drain_deadline, coordinator);
    CHECK(coordinator->drain_deadline && event_add(coordinator->drain_deadline, &wait) == 0);
}

static void watch_signals(struct coordinator *coordinator)
{
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        struct sigaction old;
        /* nohup has asked for SIGHUP to be ignored. */
        if (stop_signals[i] == SIGHUP && sigaction(SIGHUP, NULL, &old) == 0 && old.sa_handler == SIG_IGN)
            continue;
        coordinator->signals[i] = evsignal_new(coordinator->loop, stop_signals[i], on_signal, coordinator);
        CHECK(coordinator->signals[i] && event_add(coordinator->signals[i], NULL) == 0);
    }
    signal(SIGPIPE, SIG_IGN);
}

static void detect_format(const struct coordinator *coordinator, struct reply_format *format)
{
    const struct generation_config *generation = &coordinator->generation;
    size_t count = coordinator->tokenizer ? (size_t)generation->end_token_count : 0;
    char **end_marks = memory_new(count + 1, sizeof *end_marks);
    for (size_t i = 0; i < count; i++) {
        struct buffer text = {0};
        tokenizer_token_bytes(coordinator->tokenizer, generation->end_tokens[i], &text);
        end_marks[i] = buffer_release(&text);
    }
    reply_format_detect(format, &(struct format_source){coordinator->chat_template, coordinator->tokenizer,
                                                        (const char *const *)end_marks,
                                                        coordinator->options->call_parser,
                                                        coordinator->options->reasoning_parser});
    for (size_t i = 0; i < count; i++)
        free(end_marks[i]);
    free(end_marks);
}

static void open_api(struct coordinator *coordinator)
{
    const struct coordinator_options *options = coordinator->options;
    struct name_list names = served_names(options);
    const struct generation_config *generation = &coordinator->generation;
    int32_t vocabulary_size = coordinator->setup.model.vocabulary_size;
    coordinator->api.model = (struct served_model){
        .names = names.items,
        .name_count = names.count,
        .root = options->model,
        .base_name = coordinator->base.adapter_folder ? coordinator->base.model : NULL,
        .adapters = coordinator->adapters,
        .created = time(NULL),
        .vocabulary_size = vocabulary_size,
        .generation = generation,
        .task = coordinator->setup.model.task,
        .settings = &coordinator->task,
        .tokenizer = coordinator->tokenizer,
        .chat_template = coordinator->chat_template,
        .images = image_rules_with_template(&coordinator->images, coordinator->chat_template),
        .tokenizer_folder = coordinator->tokenizer_folder,
        .options = options->api,
        .setup = &coordinator->setup,
        .config_overrides = options->task.overrides,
        .config = coordinator->config,
        .grammars = grammar_compiler_create(coordinator->tokenizer, vocabulary_size, generation->end_tokens,
                                            generation->end_token_count),
        .responses = response_store_create(options->api.stored_response_bytes),
    };
    detect_format(coordinator, &coordinator->api.model.format);
    coordinator->api.loop = coordinator->loop;
    grammar_compiler_limit(coordinator->api.model.grammars, (size_t)options->api.limits.schema_bytes);
    coordinator->api.sequences_per_replica = options->engine.max_sequences;
    coordinator->api.workers = workers_create(coordinator->loop);
    coordinator->api.telemetry = telemetry_create(
        coordinator->loop, (struct telemetry_config){.options = options->telemetry,
                                                     .engine = coordinator->api.engine,
                                                     .tracer = coordinator->tracer,
                                                     .model_name = names.items[0],
                                                     .prefix_caching = options->prefix_caching,
                                                     .draft_depth = coordinator->speculation.options.depth,
                                                     .max_loras = coordinator->setup.options.max_loras});
    coordinator->api.fetchers =
        options->api.runtime_adapters || options->api.admin_routes ? workers_create(coordinator->loop) : NULL;
    engine_use_tokenizer(coordinator->api.engine, coordinator->tokenizer);
}

bool coordinator_run(struct coordinator *coordinator, struct shard_source source, const char *link_address,
                     struct error *error)
{
    const struct coordinator_options *options = coordinator->options;
    coordinator->failure = error;
    coordinator->source = source;
    watch_signals(coordinator);
    coordinator->api.engine = engine_create(
        coordinator->loop, (struct engine_config){&coordinator->setup, &coordinator->generation,
                                                  options->prefix_caching, on_replica_ready, on_opened,
                                                  on_stopped, coordinator, coordinator->speculation.options});
    engine_start(coordinator->api.engine, source, options->limits);

    /* This overlaps with the start of MPI. */
    if (coordinator->failed || !load_text(coordinator, error))
        return false;
    open_api(coordinator);
    if (source.open)
        log_info("shards can join with --coordinator %s", link_address);
    if (is_alone(coordinator))
        log_info("listening on %s", http_server_url(coordinator->server));
    event_base_dispatch(coordinator->loop);
    for (int look = 1; look < FAREWELL_LOOKS && http_unanswered() > 0; look++) {
        event_base_loopexit(coordinator->loop, &(struct timeval){.tv_usec = FAREWELL_MICROSECONDS});
        event_base_dispatch(coordinator->loop);
    }
    return !coordinator->failed;
}

void coordinator_destroy(struct coordinator *coordinator)
{
    if (coordinator->api.workers)
        workers_destroy(coordinator->api.workers);
    if (coordinator->api.fetchers)
        workers_destroy(coordinator->api.fetchers);
    if (coordinator->server)
        http_server_destroy(coordinator->server);
    buffer_free(&coordinator->api.event);
    response_store_destroy(coordinator->api.model.responses);
    if (coordinator->api.telemetry)
        telemetry_destroy(coordinator->api.telemetry);
    if (coordinator->api.engine)
        engine_destroy(coordinator->api.engine);
    if (coordinator->api.model.grammars)
        grammar_compiler_free(coordinator->api.model.grammars);
    if (coordinator->drain_deadline)
        event_free(coordinator->drain_deadline);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        if (coordinator->signals[i])
            event_free(coordinator->signals[i]);
    if (coordinator->tracer)
        tracer_destroy(coordinator->tracer);
    event_base_free(coordinator->loop);
    chat_template_free(coordinator->chat_template);
    tokenizer_free(coordinator->tokenizer);
    task_settings_free(&coordinator->task);
    speculative_config_free(&coordinator->speculation);
    if (coordinator->adapters)
        adapter_registry_destroy(coordinator->adapters);
    cJSON_Delete(coordinator->config);
    free(coordinator->setup.trials);
    hub_base_free(&coordinator->base);
    free(coordinator->tokenizer_folder);
    free(coordinator);
}
