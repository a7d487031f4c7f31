#include "benchmarks/load/target.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/numbers.h"

#define USUAL_PORT 8000
#define CONNECT_SECONDS 30L
#define MILLISECONDS_BETWEEN_TRIES 20
#define LOOK_UP_MILLISECONDS 5000L
#define QUOTED_BYTES 300

static bool drop_ending(struct buffer *text, const char *ending)
{
    size_t length = strlen(ending);
    bool ends = text->length >= length && strcmp(text->data + text->length - length, ending) == 0;
    if (ends)
        buffer_truncate(text, text->length - length);
    return ends;
}

static bool check_root(struct target *target, struct error *error)
{
    CURLU *url = curl_url();
    char *host = NULL;
    bool ok = (strncmp(target->root, "http://", 7) == 0 || strncmp(target->root, "https://", 8) == 0) &&
              curl_url_set(url, CURLUPART_URL, target->root, 0) == CURLUE_OK &&
              curl_url_get(url, CURLUPART_HOST, &host, 0) == CURLUE_OK;
    target->loopback =
        ok && (strncmp(host, "127.", 4) == 0 || strcmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0);
    curl_free(host);
    curl_url_cleanup(url);
    return ok || FAIL(error,
                      "the server's address is \"%s\"; it must be an http or https URL, such as "
                      "--base-url http://127.0.0.1:8000",
                      target->root);
}

static bool find_urls(struct target *target, const struct settings *settings, struct error *error)
{
    const struct bench_options *options = settings->options;
    struct buffer text = {0};
    if (options->base_url)
        buffer_printf(&text, "%s%s", strstr(options->base_url, "://") ? "" : "http://", options->base_url);
    else
        buffer_printf(&text, strchr(options->host, ':') ? "http://[%s]:%d" : "http://%s:%d", options->host,
                      options->port ? options->port : USUAL_PORT);
    /* OpenAI's clients take a base URL that ends in /v1, and vLLM's benchmark one that does not. */
    drop_ending(&text, "/");
    bool had_version = drop_ending(&text, "/v1");
    target->root = buffer_release(&text);

    const char *endpoint = options->endpoint ? options->endpoint
                           : settings->chat  ? "v1/chat/completions"
                                             : "v1/completions";
    endpoint += *endpoint == '/';
    buffer_printf(&text, "%s/%s%s", target->root,
                  had_version && strncmp(endpoint, "v1/", 3) != 0 ? "v1/" : "", endpoint);
    target->url = buffer_release(&text);
    return check_root(target, error);
}

/* The first header of a name wins. */
static void add_header(struct target *target, const char *name, size_t name_length, const char *before_value,
                       const char *value)
{
    for (const struct curl_slist *header = target->headers; header; header = header->next)
        if (strncasecmp(header->data, name, name_length) == 0 && header->data[name_length] == ':')
            return;
    struct buffer line = {0};
    buffer_printf(&line, "%.*s:%s%s", (int)name_length, name, before_value, value);
    target->headers = curl_slist_append(target->headers, line.data);
    CHECK(target->headers);
    buffer_free(&line);
}

static bool make_headers(struct target *target, const struct bench_options *options, struct error *error)
{
    struct name_list given = options->headers;
    for (int32_t i = 0; i < given.count; i++) {
        const char *text = given.items[i];
        size_t length = strcspn(text, "=: ");
        /* The text may be a secret, so it is not quoted. */
        if (length == 0 || !text[length] || text[length] == ' ' || strpbrk(text, "\r\n"))
            return FAIL(error, "item %d of --header must be NAME=VALUE, on one line", i + 1);
        add_header(target, text, length, " ", text + length + 1 + strspn(text + length + 1, " "));
    }
    const char *key = options->key ? options->key : getenv("OPENAI_API_KEY");
    if (!(key && *key) && target->loopback)
        key = options->loopback_key;
    if (key && *key)
        add_header(target, "Authorization", strlen("Authorization"), " Bearer ", key);
    add_header(target, "Content-Type", strlen("Content-Type"), " ", "application/json");
    /* Without this, a long prompt waits a round trip for "100 Continue". */
    add_header(target, "Expect", strlen("Expect"), "", "");
    return true;
}

CURL *target_new_handle(const struct target *target)
{
    CURL *handle = curl_easy_init();
    CHECK(handle);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, target->headers);
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "trireme-bench/" TRIREME_VERSION);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, (long)(target->request_seconds * 1000));
    if (target->loopback)
        curl_easy_setopt(handle, CURLOPT_NOPROXY, "*");
    return handle;
}

static size_t collect(char *bytes, size_t size, size_t count, void *body)
{
    buffer_append(body, bytes, size * count);
    return size * count;
}

static int check_interruption(void *target, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                              curl_off_t sent)
{
    (void)to_get, (void)got, (void)to_send, (void)sent;
    return *((struct target *)target)->interrupted;
}

bool target_init(struct target *target, const struct settings *settings,
                 const volatile sig_atomic_t *interrupted, struct error *error)
{
    *target =
        (struct target){.request_seconds = settings->options->request_seconds, .interrupted = interrupted};
    return find_urls(target, settings, error) && make_headers(target, settings->options, error);
}

void target_free(struct target *target)
{
    curl_easy_cleanup(target->questions);
    curl_slist_free_all(target->headers);
    free(target->root);
    free(target->url);
    free(target->model);
}

const char *target_error_message(const cJSON *reply)
{
    const char *const places[] = {json_get_string(json_get(reply, "error"), "message"),
                                  json_get_string(reply, "error"), json_get_string(reply, "message"),
                                  json_get_string(reply, "detail")};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (places[i])
            return places[i];
    return NULL;
}

void target_describe_refusal(long status, const struct buffer *body, struct error *error)
{
    cJSON *reply = json_parse(buffer_text(body), body->length, error);
    const char *message = target_error_message(reply);
    error_format(error, "HTTP %ld%s%.*s", status, body->length ? ": " : "", QUOTED_BYTES,
                 message ? message : buffer_text(body));
    cJSON_Delete(reply);
}

/* A GET, or a POST of `body`. Returns the status, which is 0 if there was no reply. */
static long fetch(struct target *target, const char *path, const char *body, struct buffer *text,
                  struct error *error)
{
    if (!target->questions)
        target->questions = target_new_handle(target);
    CURL *handle = target->questions;
    struct buffer url = {0};
    buffer_printf(&url, "%s%s", target->root, path);
    curl_easy_setopt(handle, CURLOPT_URL, url.data);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, text);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, check_interruption);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, target);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    if (body)
        curl_easy_setopt(handle, CURLOPT_POSTFIELDS, body);
    else
        curl_easy_setopt(handle, CURLOPT_HTTPGET, 1L);

    CURLcode code = curl_easy_perform(handle);
    long status = 0;
    if (code != CURLE_OK)
        error_format(error, "%s", curl_easy_strerror(code));
    else if (curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status) != CURLE_OK || status != 200)
        target_describe_refusal(status, text, error);
    buffer_free(&url);
    return status;
}

static cJSON *ask(struct target *target, const char *path, const char *body, long *status,
                  struct error *error)
{
    struct buffer text = {0};
    *status = fetch(target, path, body, &text, error);
    cJSON *reply = *status == 200 ? json_parse(buffer_text(&text), text.length, error) : NULL;
    buffer_free(&text);
    return reply;
}

/* Adds up the metric's lines in Prometheus's text format. A line's value follows its last space. */
static double sum_metric(const char *text, const char *name)
{
    double sum = 0;
    size_t length = strlen(name);
    for (const char *line = text; *line; line += *line == '\n') {
        const char *end = line + strcspn(line, "\n");
        const char *value = memrchr(line, ' ', (size_t)(end - line));
        if (value && strncmp(line, name, length) == 0 && (line[length] == '{' || line[length] == ' '))
            sum += strtod(value, NULL);
        line = end;
    }
    return sum;
}

/* Returns an empty text on failure. A server that has stalled should not hold up the figures for a request's
 * whole timeout. */
static struct buffer fetch_briefly(struct target *target, const char *path)
{
    struct buffer text = {0};
    struct error ignored;
    long usual = (long)(target->request_seconds * 1000);
    curl_easy_setopt(target->questions, CURLOPT_TIMEOUT_MS, MIN(usual, LOOK_UP_MILLISECONDS));
    if (fetch(target, path, NULL, &text, &ignored) != 200)
        buffer_truncate(&text, 0);
    curl_easy_setopt(target->questions, CURLOPT_TIMEOUT_MS, usual);
    return text;
}

cJSON *target_look_up(struct target *target, const char *path)
{
    struct buffer text = fetch_briefly(target, path);
    struct error ignored;
    cJSON *reply = json_parse(buffer_text(&text), text.length, &ignored);
    buffer_free(&text);
    return reply;
}

struct draft_counts target_count_drafts(struct target *target)
{
    struct buffer text = fetch_briefly(target, "/metrics");
    struct draft_counts counts = {
        sum_metric(buffer_text(&text), "vllm:spec_decode_num_drafts_total"),
        sum_metric(buffer_text(&text), "vllm:spec_decode_num_draft_tokens_total"),
        sum_metric(buffer_text(&text), "vllm:spec_decode_num_accepted_tokens_total")};
    buffer_free(&text);
    return counts;
}

bool target_connect(struct target *target, const struct bench_options *options, int server_exit,
                    struct error *error)
{
    double deadline = clock_seconds() + options->ready_seconds;
    struct error reason = {"it lists no model"};
    long status;
    cJSON *models;
    while (!(models = ask(target, "/v1/models", NULL, &status, &reason)) && (status == 0 || status == 503)) {
        if (*target->interrupted)
            return FAIL(error, "interrupted while waiting for the server");
        if (server_exit < 0 && clock_seconds() >= deadline)
            return FAIL(
                error,
                "no server is ready at %s: %s; start one, wait for it with --ready-check-timeout-sec, "
                "or let `trireme bench MODEL` start its own",
                target->root, reason.message);
        if (poll(&(struct pollfd){.fd = server_exit, .events = POLLIN}, 1, MILLISECONDS_BETWEEN_TRIES) > 0)
            return FAIL(error, "the server ended before it was ready; its own message is above");
    }
    const char *model = options->model
                            ? options->model
                            : json_get_string(cJSON_GetArrayItem(json_get(models, "data"), 0), "id");
    if (model)
        target->model = memory_duplicate_string(model);
    else if (models)
        error_format(&reason, "it lists no model");
    cJSON_Delete(models);
    return target->model ||
           FAIL(error, "cannot learn the model's name from %s/v1/models: %s; %s", target->root,
                reason.message, status == 401 ? "put the key in OPENAI_API_KEY" : "give it with --model");
}

cJSON *target_tokenize(struct target *target, const char *text)
{
    /* llama.cpp's server reads `content`, and vLLM's `prompt`. */
    cJSON *question = cJSON_CreateObject();
    cJSON_AddStringToObject(question, "model", target->model);
    cJSON_AddStringToObject(question, "prompt", text);
    cJSON_AddStringToObject(question, "content", text);
    cJSON_AddFalseToObject(question, "add_special_tokens");
    struct buffer body = {0};
    json_write_value(&body, question);
    cJSON_Delete(question);

    long status;
    struct error ignored;
    cJSON *reply = ask(target, "/tokenize", body.data, &status, &ignored);
    cJSON *tokens = json_get(reply, "tokens");
    tokens = cJSON_IsArray(tokens) ? cJSON_DetachItemViaPointer(reply, tokens) : NULL;
    cJSON_Delete(reply);
    buffer_free(&body);
    return tokens;
}
