#include "hub/client.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "hub/cache.h"
#include "hub/environment.h"

enum {
    FEWEST_ATTEMPTS = 4, /* consecutive attempts that bring no new byte */
    FIRST_PAUSE_MILLISECONDS = 250,
    MOST_PAUSE_DOUBLINGS = 5,
    LONGEST_PAUSE_SECONDS = 300, /* the hub's rate limits last five minutes */
    MOST_TREE_PAGES = 1000,
};

#define LARGEST_JSON_REPLY (64 * MIB)

struct hub_client {
    const char *repository;
    const char *revision;
    char *endpoint;
    CURL *curl;                       /* NULL until the first request */
    struct curl_slist *authorization; /* NULL without a token */
    bool unreachable;
};

/* One attempt at one URL. The headers are those of the last reply in a chain of redirects. */
struct transfer {
    CURL *curl;
    struct hub_sink *sink;
    struct error *error;
    long retry_seconds; /* for how long to go on trying without a new byte */
    bool body_began;
    bool sink_failed;
    struct buffer error_code; /* X-Error-Code */
    struct buffer next_page;  /* from Link */
    long pause_seconds;       /* from Retry-After or RateLimit */
};

struct hub_client *hub_client_new(const char *repository, const char *revision)
{
    struct hub_client *client = memory_new(1, sizeof *client);
    client->repository = repository;
    client->revision = revision;
    client->endpoint = hub_environment_endpoint();
    return client;
}

struct hub_client *hub_client_clone(const struct hub_client *client)
{
    return hub_client_new(client->repository, client->revision);
}

void hub_client_free(struct hub_client *client)
{
    if (client->curl) {
        curl_easy_cleanup(client->curl);
        curl_slist_free_all(client->authorization);
    }
    free(client->endpoint);
    free(client);
}

bool hub_client_unreachable(const struct hub_client *client)
{
    return client->unreachable;
}

static long reply_status(CURL *curl)
{
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* What follows `name` in a header line, or NULL for another header. */
static const char *header_value(const char *line, const char *name)
{
    size_t length = strlen(name);
    return strncasecmp(line, name, length) == 0 ? line + length + strspn(line + length, " \t") : NULL;
}

static void read_next_page(struct buffer *url, const char *links)
{
    const char *relation = strstr(links, "rel=\"next\"");
    const char *opening = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    if (opening)
        buffer_append(url, opening + 1, strcspn(opening + 1, ">"));
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context)
{
    struct transfer *transfer = context;
    struct buffer line = {0};
    buffer_append(&line, bytes, size * count);
    const char *text = buffer_text(&line);
    const char *code = header_value(text, "x-error-code:");
    const char *links = header_value(text, "link:");
    const char *pause = header_value(text, "retry-after:");
    const char *reset = header_value(text, "ratelimit:") ? strstr(text, ";t=") : NULL;

    if (header_value(text, "HTTP/")) {
        buffer_free(&transfer->error_code);
        buffer_free(&transfer->next_page);
        transfer->pause_seconds = 0;
    } else if (code) {
        buffer_append(&transfer->error_code, code, strcspn(code, "\r\n"));
    } else if (links) {
        read_next_page(&transfer->next_page, links);
    } else if (pause) {
        transfer->pause_seconds = strtol(pause, NULL, 10);
    } else if (reset && reply_status(transfer->curl) == 429) {
        transfer->pause_seconds = strtol(reset + strlen(";t="), NULL, 10);
    }
    buffer_free(&line);
    return size * count;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    struct transfer *transfer = context;
    struct hub_sink *sink = transfer->sink;
    long status = reply_status(transfer->curl);
    if (status != 200 && status != 206)
        return size * count;
    if (!transfer->body_began && status == 200 && (sink->length > 0 || sink->end > 0)) {
        transfer->sink_failed = !sink->rewind(sink, transfer->error);
        sink->length = sink->end = 0;
    }
    transfer->body_began = true;
    if (transfer->sink_failed || !sink->write(sink, bytes, size * count, transfer->error)) {
        transfer->sink_failed = true;
        return 0;
    }
    sink->length += size * count;
    return size * count;
}

static bool is_unwanted(const struct hub_sink *sink)
{
    return sink->is_unwanted && sink->is_unwanted(sink);
}

/* libcurl calls this at least once a second. */
static int on_progress(void *context, curl_off_t to_receive, curl_off_t received, curl_off_t to_send,
                       curl_off_t sent)
{
    (void)to_receive, (void)received, (void)to_send, (void)sent;
    return is_unwanted(((struct transfer *)context)->sink);
}

static void start_libcurl(void)
{
    CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
}

static void prepare(struct hub_client *client)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_libcurl);
    CURL *curl = client->curl = curl_easy_init();
    CHECK(curl);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "trireme/" TRIREME_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)(256 * KIB));
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, hub_environment_timeout());
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, hub_environment_timeout());
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);

    const char *bundle = hub_environment_get("CURL_CA_BUNDLE");
    bundle = bundle ? bundle : hub_environment_get("SSL_CERT_FILE");
    if (bundle)
        curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    const char *certificates = hub_environment_get("SSL_CERT_DIR");
    if (certificates)
        curl_easy_setopt(curl, CURLOPT_CAPATH, certificates);

    char *token = hub_environment_token();
    if (token) {
        struct buffer header = {0};
        buffer_printf(&header, "Authorization: Bearer %s", token);
        client->authorization = curl_slist_append(NULL, header.data);
        buffer_free(&header);
    }
    free(token);
}

static bool explain_refusal(const struct hub_client *client, long status, const char *code,
                            struct error *error)
{
    const char *way_in = client->authorization ? "use an HF_TOKEN that may read it" : "set HF_TOKEN";
    if (strcmp(code, "GatedRepo") == 0)
        return FAIL(error, "%s is gated; accept its terms at %s/%s and %s", client->repository,
                    client->endpoint, client->repository, way_in);
    if (strcmp(code, "RevisionNotFound") == 0)
        return FAIL(error, "%s has no revision \"%s\"; give --revision a branch, a tag or a commit",
                    client->repository, client->revision);
    if (strcmp(code, "RepoNotFound") == 0 || status == 401)
        return FAIL(
            error, "%s is neither a folder nor a model at %s; check the name, or if the model is private, %s",
            client->repository, client->endpoint, way_in);
    if (status == 403 || status == 404)
        return FAIL(error,
                    "%s is not a folder, and %s answers HTTP %ld for its revision \"%s\"; check the name and "
                    "--revision, or if the model is private or gated, %s",
                    client->repository, client->endpoint, status, client->revision, way_in);
    return FAIL(error, "%s answers HTTP %ld for %s; try again later, or check HF_ENDPOINT", client->endpoint,
                status, client->repository);
}

enum outcome {
    OUTCOME_DONE,
    OUTCOME_FAILED,
    OUTCOME_WORTH_RETRYING,
};

static enum outcome attempt(struct hub_client *client, const char *url, struct transfer *transfer)
{
    /* The token goes to the endpoint only. libcurl drops it when a redirect changes host, port or scheme. */
    size_t endpoint_length = strlen(client->endpoint);
    bool at_endpoint = strncmp(url, client->endpoint, endpoint_length) == 0 && url[endpoint_length] == '/';
    const struct hub_sink *sink = transfer->sink;
    char range[48];
    if (sink->end > 0)
        snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, sink->length, sink->end - 1);
    else
        snprintf(range, sizeof range, "%" PRIu64 "-", sink->length);

    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, at_endpoint ? client->authorization : NULL);
    curl_easy_setopt(curl, CURLOPT_RANGE, sink->length > 0 || sink->end > 0 ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
    transfer->body_began = false;
    CURLcode result = curl_easy_perform(curl);
    long status = reply_status(curl);

    if (transfer->sink_failed || result == CURLE_ABORTED_BY_CALLBACK)
        return OUTCOME_FAILED;
    if (result != CURLE_OK) {
        bool certificate = result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
        client->unreachable = true;
        error_format(transfer->error, "cannot fetch %s from %s: %s; %s", client->repository, client->endpoint,
                     curl_easy_strerror(result),
                     certificate ? "name your certificate authority's file in SSL_CERT_FILE"
                                 : "check the network and HF_ENDPOINT, or give the path of a model folder");
        /* Without time to wait, retry only if the hub answered at all. */
        bool answered = status != 0 || result == CURLE_GOT_NOTHING || result == CURLE_RECV_ERROR;
        return !certificate && (answered || sink->length > 0 || transfer->retry_seconds > 0)
                   ? OUTCOME_WORTH_RETRYING
                   : OUTCOME_FAILED;
    }
    client->unreachable = status == 408 || status == 429 || status >= 500;
    if (status == 200 || status == 206)
        return OUTCOME_DONE;
    explain_refusal(client, status, buffer_text(&transfer->error_code), transfer->error);
    return client->unreachable ? OUTCOME_WORTH_RETRYING : OUTCOME_FAILED;
}

/* Returns false if the transfer has become unwanted meanwhile. */
static bool pause_before_retry(const struct hub_client *client, const struct transfer *transfer, int failures)
{
    double seconds = MAX((double)MIN(transfer->pause_seconds, LONGEST_PAUSE_SECONDS),
                         (FIRST_PAUSE_MILLISECONDS << MIN(failures - 1, MOST_PAUSE_DOUBLINGS)) / 1000.0);
    log_warning("a transfer from %s failed; trying again in %g s", client->endpoint, seconds);
    for (double until = clock_seconds() + seconds; clock_seconds() < until; usleep(50000)) {
        if (is_unwanted(transfer->sink))
            return false;
        activity_note(); /* this wait has its own limit, and is no hang */
    }
    return true;
}

/* Fetches `url`, and replaces it by that of the next page, if there is one. */
static bool get(struct hub_client *client, struct buffer *url, struct hub_sink *sink, long retry_seconds,
                struct error *error)
{
    if (!client->curl)
        prepare(client);
    struct transfer transfer = {
        .curl = client->curl, .sink = sink, .error = error, .retry_seconds = retry_seconds};
    uint64_t furthest = sink->length;
    double failing_since = 0;
    enum outcome outcome;
    for (int failures = 0; (outcome = attempt(client, url->data, &transfer)) == OUTCOME_WORTH_RETRYING;) {
        if (sink->end > 0 && sink->length == sink->end) { /* it broke after the last byte */
            outcome = OUTCOME_DONE;
            break;
        }
        failures = sink->length > furthest ? 1 : failures + 1;
        furthest = MAX(furthest, sink->length);
        failing_since = failures == 1 ? clock_seconds() : failing_since;
        if ((failures >= FEWEST_ATTEMPTS && clock_seconds() - failing_since >= (double)retry_seconds) ||
            !pause_before_retry(client, &transfer, failures))
            break;
    }
    buffer_free(&transfer.error_code);
    buffer_free(url);
    *url = transfer.next_page;
    return outcome == OUTCOME_DONE;
}

struct text_sink {
    struct hub_sink sink;
    struct buffer text;
};

static bool text_write(struct hub_sink *sink, const char *bytes, size_t count, struct error *error)
{
    buffer_append(&((struct text_sink *)sink)->text, bytes, count);
    return sink->length < LARGEST_JSON_REPLY ||
           FAIL(error, "the hub's reply does not end; check HF_ENDPOINT");
}

static bool text_rewind(struct hub_sink *sink, struct error *error)
{
    (void)error;
    buffer_free(&((struct text_sink *)sink)->text);
    return true;
}

static cJSON *get_json(struct hub_client *client, struct buffer *url, struct error *error)
{
    struct text_sink reply = {.sink = {.write = text_write, .rewind = text_rewind}};
    cJSON *json = NULL;
    if (get(client, url, &reply.sink, 0, error)) {
        json = json_parse(buffer_text(&reply.text), reply.text.length, error);
        if (!json)
            error_prefix(error, "%s does not answer like a model hub (check HF_ENDPOINT)", client->endpoint);
    }
    buffer_free(&reply.text);
    return json;
}

/* Percent-encodes all but letters, digits and the bytes in `kept`. */
static void append_encoded(struct buffer *url, const char *text, const char *kept)
{
    for (; *text; text++) {
        char lower = (char)(*text | 0x20);
        if ((lower >= 'a' && lower <= 'z') || (*text >= '0' && *text <= '9') || strchr(kept, *text))
            buffer_append_byte(url, *text);
        else
            buffer_printf(url, "%%%02X", (unsigned char)*text);
    }
}

char *hub_client_get_commit(struct hub_client *client, struct error *error)
{
    struct buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/revision/", client->endpoint, client->repository);
    append_encoded(&url, client->revision, "-._~");
    cJSON *model = get_json(client, &url, error);
    const char *named = json_get_string(model, "sha");
    char *commit = hub_is_hash(named, HUB_SHA1_DIGITS) ? memory_duplicate_string(named) : NULL;
    if (model && !commit)
        error_format(error, "%s names no commit for %s; check HF_ENDPOINT", client->endpoint,
                     client->repository);
    cJSON_Delete(model);
    buffer_free(&url);
    return commit;
}

cJSON *hub_client_get_tree(struct hub_client *client, const char *commit, struct error *error)
{
    struct buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/tree/%s?recursive=true&expand=false", client->endpoint,
                  client->repository, commit);
    cJSON *tree = cJSON_CreateArray();
    bool ok = true;
    for (int pages = 0; ok && url.length > 0; pages++) {
        cJSON *page = get_json(client, &url, error);
        ok = page && ((cJSON_IsArray(page) && pages < MOST_TREE_PAGES) ||
                      FAIL(error, "%s gives no usable list of the files of %s; check HF_ENDPOINT",
                           client->endpoint, client->repository));
        while (ok && page->child) {
            /* The hub lists a gated model's files to anyone, but with stars for their hashes. */
            const char *hash = json_get_string(json_get(page->child, "lfs"), "oid");
            ok = !hash || *hash != '*' || explain_refusal(client, 403, "GatedRepo", error);
            cJSON_AddItemToArray(tree, cJSON_DetachItemViaPointer(page, page->child));
        }
        cJSON_Delete(page);
    }
    buffer_free(&url);
    if (ok)
        return tree;
    cJSON_Delete(tree);
    return NULL;
}

bool hub_client_get_file(struct hub_client *client, const char *commit, const char *name,
                         struct hub_sink *sink, struct error *error)
{
    struct buffer url = {0};
    buffer_printf(&url, "%s/%s/resolve/%s/", client->endpoint, client->repository, commit);
    append_encoded(&url, name, "-._~/");
    bool ok = get(client, &url, sink, hub_environment_retry_seconds(), error);
    buffer_free(&url);
    return ok;
}
