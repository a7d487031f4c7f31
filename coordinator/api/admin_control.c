/* The admin routes that pause, sleep, forget prefixes and abort. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/api/admin.h"

/* A call whose answer may have to wait for the engine. */
struct pending {
    struct api *api;
    struct http_exchange *exchange;
    int level;     /* of /sleep */
    unsigned tags; /* of /wake_up; 0 if it named none */
    double began_at;
};

static const char *const tags[] = {"weights", "kv_cache", "scheduling", NULL}; /* as `enum sleep_part` */

static struct engine *engine_of(void *api)
{
    return ((struct api *)api)->engine;
}

static const char *json_of(bool value)
{
    return value ? "true" : "false";
}

static struct pending *create_pending(struct pending pending)
{
    pending.began_at = clock_seconds();
    return memory_duplicate(&pending, 1, sizeof pending);
}

static void refuse(struct pending *pending, int status, const char *message)
{
    api_reply_error(pending->exchange, status, message);
    free(pending);
}

/* The mode may not be in the body, as SGLang has it: it would be overlooked, and the requests aborted. */
static bool read_mode(struct http_exchange *exchange, enum pause_mode *mode)
{
    static const char *const modes[] = {"abort", "wait", "keep", NULL};
    struct buffer text = {0};
    struct error unused;
    http_take_body(exchange, &text);
    cJSON *body = text.length <= KIB ? json_parse(buffer_text(&text), text.length, &unused) : NULL;
    bool is_misplaced = json_get(body, "mode");
    cJSON_Delete(body);
    buffer_free(&text);
    if (is_misplaced) {
        api_reply_error(exchange, HTTP_BADREQUEST, "mode belongs in the query, as in /pause?mode=keep");
        return false;
    }
    int index = 0;
    bool ok = admin_read_word(exchange, "mode", modes, &index);
    *mode = (enum pause_mode)(PAUSE_ABORT + index);
    return ok;
}

static void on_paused(void *context, const char *failure)
{
    struct pending *pending = context;
    if (failure) {
        refuse(pending, HTTP_SERVUNAVAIL, failure);
        return;
    }
    admin_reply(pending->exchange, "{\"status\":\"paused\"}");
    free(pending);
}

void admin_pause(void *api, struct http_exchange *exchange)
{
    enum pause_mode mode;
    bool clears_cache = true;
    if (!api_require_ready(api, exchange) || !read_mode(exchange, &mode) ||
        !admin_read_switch(exchange, "clear_cache", &clears_cache))
        return;
    struct pending *pending = create_pending((struct pending){api, .exchange = exchange});
    struct error error;
    if (!control_pause(engine_of(api), mode, clears_cache, (struct control_waiter){on_paused, pending},
                       &error))
        refuse(pending, HTTP_CONFLICT, error.message);
}

void admin_resume(void *api, struct http_exchange *exchange)
{
    struct error error;
    if (!api_require_ready(api, exchange))
        return;
    if (control_resume(engine_of(api), &error))
        admin_reply(exchange, "{\"status\":\"resumed\"}");
    else
        api_reply_error(exchange, HTTP_CONFLICT, error.message);
}

void admin_is_paused(void *api, struct http_exchange *exchange)
{
    admin_reply(exchange, "{\"is_paused\":%s}", json_of(control_status(engine_of(api)).is_paused));
}

static void on_asleep(void *context, const char *failure)
{
    struct pending *pending = context;
    if (failure) {
        refuse(pending, HTTP_SERVUNAVAIL, failure);
        return;
    }
    if (pending->level > 0)
        log_info("asleep: the shards have given their memory back");
    admin_reply(pending->exchange, "{\"status\":\"sleeping\",\"level\":%d}", pending->level);
    free(pending);
}

void admin_sleep(void *api, struct http_exchange *exchange)
{
    static const char *const levels[] = {"0", "1", "2", NULL};
    enum pause_mode mode;
    int level = 1;
    if (!api_require_ready(api, exchange) || !read_mode(exchange, &mode) ||
        !admin_read_word(exchange, "level", levels, &level))
        return;
    struct pending *pending = create_pending((struct pending){api, exchange, .level = level});
    struct error error;
    if (!control_sleep(engine_of(api), level > 0 ? SLEEP_ALL : SLEEP_SCHEDULING, mode,
                       (struct control_waiter){on_asleep, pending}, &error))
        refuse(pending, HTTP_CONFLICT, error.message);
}

static void on_awake(void *context, const char *failure)
{
    struct pending *pending = context;
    if (failure) {
        struct error error;
        error_format(&error, "the server cannot wake up: %s", failure);
        log_warning("%s", error.message);
        refuse(pending, HTTP_INTERNAL, error.message);
        return;
    }
    bool sleeps = control_status(pending->api->engine).is_sleeping;
    if (!sleeps)
        log_info("awake after %.2f s", clock_seconds() - pending->began_at);
    struct buffer body = {0};
    buffer_printf(&body, "{\"status\":\"%s\",\"tags\":%s", sleeps ? "sleeping" : "awake",
                  pending->tags ? "[" : "null");
    for (int i = 0; tags[i]; i++)
        if (pending->tags >> i & 1)
            json_write_string(api_next_item(&body), tags[i]);
    buffer_append_string(&body, pending->tags ? "]}" : "}");
    api_reply(pending->exchange, &body);
    free(pending);
}

void admin_wake_up(void *api, struct http_exchange *exchange)
{
    unsigned parts = 0;
    if (!api_require_ready(api, exchange) || !admin_read_words(exchange, "tags", tags, &parts))
        return;
    struct pending *pending = create_pending((struct pending){api, exchange, .tags = parts});
    struct error error;
    if (!control_wake(engine_of(api), parts ? parts : SLEEP_ALL, (struct control_waiter){on_awake, pending},
                      &error))
        refuse(pending, HTTP_CONFLICT, error.message);
}

void admin_is_sleeping(void *api, struct http_exchange *exchange)
{
    admin_reply(exchange, "{\"is_sleeping\":%s}", json_of(control_status(engine_of(api)).is_sleeping));
}

void admin_reset_prefix_cache(void *api, struct http_exchange *exchange)
{
    bool running = false;
    bool outside = false;
    if (!api_require_ready(api, exchange) ||
        !admin_read_switch(exchange, "reset_running_requests", &running) ||
        !admin_read_switch(exchange, "reset_external", &outside))
        return;
    control_forget_prefixes(engine_of(api), running, outside);
    admin_reply(exchange, "{\"success\":true}");
}

/* Sorted. Empty means all. */
typedef ARRAY(char *) id_list;

static int by_text(const void *one, const void *other)
{
    return strcmp(*(char *const *)one, *(char *const *)other);
}

/* A reply's id is the request's own after a prefix. The request's own may begin with such a prefix too. */
static void add_id(id_list *ids, const char *id)
{
    static const char *const prefixes[] = {"cmpl-", "chatcmpl-", "generate-tokens-", "msg_"};
    ARRAY_PUSH(ids, memory_duplicate_string(id));
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(id, prefixes[i], strlen(prefixes[i])) == 0)
            ARRAY_PUSH(ids, memory_duplicate_string(id + strlen(prefixes[i])));
}

/* A misspelt member must not be taken for the wish to abort everything. */
static void *read_ids(const struct api_input *input, struct api_error *error)
{
    const cJSON *given = json_get(input->body, "request_ids");
    const cJSON *first = cJSON_IsArray(given) ? given->child : given;
    for (const cJSON *member = input->body->child; member; member = member->next) {
        if (strcmp(member->string, "request_ids") != 0) {
            error_format(&error->error, "%.100s is not supported; send request_ids, or {} for all requests",
                         member->string);
            return NULL;
        }
    }
    for (const cJSON *item = first; item; item = item == given ? NULL : item->next) {
        if (!cJSON_IsString(item)) {
            error_format(&error->error, "request_ids must be a string or a list of strings");
            return NULL;
        }
    }
    id_list *ids = memory_new(1, sizeof *ids);
    for (const cJSON *item = first; item; item = item == given ? NULL : item->next)
        add_id(ids, item->valuestring);
    if (ids->count > 0)
        qsort(ids->items, ids->count, sizeof *ids->items, by_text);
    return ids;
}

static bool has_id(const void *context, const char *id)
{
    const id_list *ids = context;
    return bsearch(&id, ids->items, ids->count, sizeof *ids->items, by_text);
}

static void abort_requests(struct api *api, struct http_exchange *exchange, void *prepared)
{
    id_list *ids = prepared;
    int32_t count = control_abort(api->engine, ids->count > 0 ? has_id : NULL, ids);
    admin_reply(exchange, "{\"status\":\"aborted\",\"aborted\":%d}", count);
    for (size_t i = 0; i < ids->count; i++)
        free(ids->items[i]);
    free(ids->items);
    free(ids);
}

void admin_abort_requests(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = read_ids, .finish = abort_requests};
    api_handle(api, exchange, &handler);
}
