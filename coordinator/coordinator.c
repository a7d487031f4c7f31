#include "coordinator/coordinator.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/link/socket.h"
#include "common/clock.h"
#include "common/file.h"
#include "common/hub/hub.h"
#include "common/kv_page.h"
#include "common/log.h"
#include "common/machine.h"
#include "coordinator/api/api.h"

/* How long the last replies get to leave. */
#define FAREWELL_MICROSECONDS 50000

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};

struct coordinator {
    const struct coordinator_options *options;
    double started_at;
    struct link_setup setup;
    struct generation_config generation;
    char *tokenizer_folder;
    struct tokenizer *tokenizer;
    struct chat_template *chat_template;

    struct event_base *loop;
    struct http_server *server;
    struct api api;
    struct event *signals[COUNT_OF(stop_signals)];
    struct event *on_connection; /* these two until shard 0 connects */
    struct event *on_launcher_exit;
    struct error *failure;
    bool failed;
};

static bool find_model(struct coordinator *coordinator, struct error *error)
{
    const struct coordinator_options *options = coordinator->options;
    struct link_setup *setup = &coordinator->setup;
    setup->options = options->engine;

    /* The config comes first, so that an unsupported model is refused before its weights are downloaded. */
    char *folder = hub_resolve(options->model, options->revision, HUB_CONFIG, error);
    bool ok = folder && model_config_load(folder, &setup->model, &coordinator->generation, error);
    free(folder);
    if (!ok)
        return false;
    if (options->engine.max_context > setup->model.max_context)
        return FAIL(error,
                    "--max-model-len is %d; the model's max_position_embeddings is %d, so that is the most",
                    options->engine.max_context, setup->model.max_context);

    unsigned files = HUB_CONFIG | (options->tokenizer ? 0 : HUB_TOKENIZER) |
                     (options->engine.load_format == LOAD_DUMMY ? 0 : HUB_WEIGHTS);
    folder = hub_resolve(options->model, options->revision, files, error);
    if (!folder)
        return false;
    snprintf(setup->folder, sizeof setup->folder, "%s", folder);
    free(folder);
    coordinator->tokenizer_folder = options->tokenizer
                                        ? hub_resolve(options->tokenizer, NULL, HUB_TOKENIZER, error)
                                        : memory_duplicate_string(setup->folder);
    return coordinator->tokenizer_folder;
}

static bool load_text(struct coordinator *coordinator, struct error *error)
{
    const struct coordinator_options *options = coordinator->options;
    const char *folder = coordinator->tokenizer_folder;
    if (!file_exists(folder, "tokenizer.json")) {
        if (options->tokenizer || options->engine.load_format != LOAD_DUMMY)
            return FAIL(error,
                        "%s has no tokenizer.json; name a folder that has one with --tokenizer, or write one "
                        "with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
                        folder);
        log_info("there is no tokenizer.json, so prompts must be token ids and replies have no text");
        return true;
    }
    coordinator->tokenizer = tokenizer_load(folder, error);
    if (!coordinator->tokenizer ||
        !chat_template_load(folder, options->chat_template, &coordinator->chat_template, error))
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
    coordinator->server = http_server_create(coordinator->loop, options->host, options->port,
                                             api_site(&coordinator->api), error);
    if (coordinator->server && find_model(coordinator, error))
        return coordinator;
    coordinator_destroy(coordinator);
    return NULL;
}

const struct link_setup *coordinator_setup(const struct coordinator *coordinator)
{
    return &coordinator->setup;
}

static void log_ready(const struct coordinator *coordinator, const struct replica_report *report)
{
    for (int32_t rank = 0; rank < report->shard_count; rank++) {
        const struct link_shard *shard = &report->shards[rank];
        log_info(
            "shard %d on %s, pid %d: %s (%s), %d thread%s, %d of %d heads, %s of weights, %s of KV cache",
            rank, shard->host, shard->pid, shard->device, shard->description, shard->threads,
            shard->threads == 1 ? "" : "s", shard->query_heads, coordinator->setup.model.query_heads,
            size_text(shard->weight_bytes).text, size_text(shard->kv_bytes).text);
    }
    const struct link_ready *limits = &report->limits;
    int32_t longest = coordinator->setup.model.max_context;
    if (coordinator->options->engine.max_context)
        log_info("the context is %d tokens; the KV cache holds %d", limits->max_context,
                 limits->kv_pages * KV_PAGE_TOKENS);
    else if (limits->max_context < longest)
        log_warning("the context is fitted to memory: %d tokens of the model's %d; a larger "
                    "--kv-cache-memory-bytes gives more",
                    limits->max_context, longest);
    else
        log_info("the model's whole context of %d tokens fits in memory; the KV cache holds %d", longest,
                 limits->kv_pages * KV_PAGE_TOKENS);

    const char *url = http_server_url(coordinator->server);
    log_info("ready after %.2f s", clock_seconds() - coordinator->started_at);
    log_info("listening on %s", url);
    if (coordinator->chat_template)
        log_info("try: curl %s/v1/chat/completions --json '{\"messages\": [{\"role\": \"user\", \"content\": "
                 "\"What is a trireme?\"}], \"max_tokens\": 64}'",
                 url);
    else
        log_info("try: curl %s/v1/completions --json '{\"prompt\": %s, \"max_tokens\": 8}'", url,
                 coordinator->tokenizer ? "\"A trireme is\"" : "[0]");
}

static void on_ready(void *context)
{
    struct coordinator *coordinator = context;
    const struct replica_report *report = engine_report(coordinator->api.engine);
    coordinator->api.model.max_context = report->limits.max_context;
    log_ready(coordinator, report);
}

static void end_loop(struct coordinator *coordinator, const char *reason)
{
    engine_stop(coordinator->api.engine, reason);
    event_base_loopexit(coordinator->loop, &(struct timeval){.tv_usec = FAREWELL_MICROSECONDS});
}

static void on_failed(void *context, const char *reason)
{
    struct coordinator *coordinator = context;
    coordinator->failed = true;
    error_format(coordinator->failure, "%s", reason);
    end_loop(coordinator, reason);
}

static void on_signal(evutil_socket_t number, short events, void *coordinator)
{
    (void)events;
    log_info("stopping: %s", strsignal(number));
    end_loop(coordinator, "the server is shutting down");
}

static void unwatch(struct event **event)
{
    if (!*event)
        return;
    int descriptor = event_get_fd(*event);
    event_free(*event);
    close(descriptor);
    *event = NULL;
}

static void on_connection(evutil_socket_t listener, short events, void *context)
{
    (void)events;
    struct coordinator *coordinator = context;
    int socket = link_accept(listener);
    if (socket < 0)
        return;
    /* From here on the link tells of the shards' end, and of the reason. */
    unwatch(&coordinator->on_connection);
    unwatch(&coordinator->on_launcher_exit);
    engine_attach(coordinator->api.engine, socket);
}

static void on_launcher_exit(evutil_socket_t unused, short events, void *context)
{
    (void)unused, (void)events;
    unwatch(&((struct coordinator *)context)->on_launcher_exit);
    on_failed(context, "mpirun exited before the shards started; its own message, if any, is above");
}

static struct event *watch(struct coordinator *coordinator, int descriptor, short what,
                           event_callback_fn callback)
{
    if (descriptor < 0)
        return NULL;
    struct event *event =
        event_new(coordinator->loop, descriptor, (short)(what | EV_PERSIST), callback, coordinator);
    CHECK(event && event_add(event, NULL) == 0);
    return event;
}

static void open_api(struct coordinator *coordinator)
{
    const struct coordinator_options *options = coordinator->options;
    struct name_list names =
        options->served_names.count ? options->served_names : (struct name_list){&options->model, 1};
    coordinator->api = (struct api){
        .model = {.names = names.items,
                  .name_count = names.count,
                  .root = options->model,
                  .created = time(NULL),
                  .vocabulary_size = coordinator->setup.model.vocabulary_size,
                  .generation = &coordinator->generation,
                  .tokenizer = coordinator->tokenizer,
                  .chat_template = coordinator->chat_template},
        .engine = engine_create(coordinator->loop,
                                (struct engine_config){&coordinator->setup, &coordinator->generation,
                                                       coordinator->tokenizer, options->prefix_caching,
                                                       on_ready, on_failed, coordinator}),
        .workers = workers_create(coordinator->loop),
    };
}

bool coordinator_run(struct coordinator *coordinator, struct shard_source source, struct error *error)
{
    coordinator->failure = error;
    coordinator->on_connection = watch(coordinator, source.listener, EV_READ, on_connection);
    coordinator->on_launcher_exit = watch(coordinator, source.launcher_exit, EV_READ, on_launcher_exit);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        struct sigaction old;
        /* nohup has asked for SIGHUP to be ignored. */
        bool ignored =
            stop_signals[i] == SIGHUP && sigaction(SIGHUP, NULL, &old) == 0 && old.sa_handler == SIG_IGN;
        coordinator->signals[i] = ignored ? NULL : watch(coordinator, stop_signals[i], EV_SIGNAL, on_signal);
    }
    signal(SIGPIPE, SIG_IGN);
    machine_allow_many_connections();

    /* This overlaps with the start of MPI. */
    if (!load_text(coordinator, error)) {
        if (source.socket >= 0)
            close(source.socket);
        return false;
    }
    open_api(coordinator);
    if (source.socket >= 0)
        engine_attach(coordinator->api.engine, source.socket);
    event_base_dispatch(coordinator->loop);
    return !coordinator->failed;
}

void coordinator_destroy(struct coordinator *coordinator)
{
    if (coordinator->api.workers)
        workers_destroy(coordinator->api.workers);
    if (coordinator->server)
        http_server_destroy(coordinator->server);
    if (coordinator->api.engine)
        engine_destroy(coordinator->api.engine);
    unwatch(&coordinator->on_connection);
    unwatch(&coordinator->on_launcher_exit);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        if (coordinator->signals[i])
            event_free(coordinator->signals[i]);
    event_base_free(coordinator->loop);
    chat_template_free(coordinator->chat_template);
    tokenizer_free(coordinator->tokenizer);
    free(coordinator->tokenizer_folder);
    free(coordinator);
}
