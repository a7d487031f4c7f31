#include "coordinator/telemetry/traces/settings.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "base/numbers.h"

#define TRACES_PATH "v1/traces"
#define GRPC_PORT "4317"
#define HTTP_ADVICE "give the collector's OTLP/HTTP address, such as http://localhost:4318"

/* An empty variable counts as unset. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

struct variable_name {
    char text[64];
};

/* The exporter's variable for traces, if it is set, and otherwise the one for all signals. */
static struct variable_name exporter_name(const char *ending)
{
    struct variable_name name;
    snprintf(name.text, sizeof name.text, "OTEL_EXPORTER_OTLP_TRACES_%s", ending);
    if (!variable(name.text))
        snprintf(name.text, sizeof name.text, "OTEL_EXPORTER_OTLP_%s", ending);
    return name;
}

static bool read_number(const char *name, double lowest, double highest, double *value, struct error *error)
{
    const char *text = variable(name);
    if (!text)
        return true;
    char *end;
    *value = strtod(text, &end);
    return (!*end && *value >= lowest && *value <= highest) ||
           FAIL(error, "%s is \"%s\"; it must be a number from %.10g to %.10g", name, text, lowest, highest);
}

/* The URL */

enum path_rule {
    PATH_AS_GIVEN,
    PATH_ADDED_IF_NONE,
    PATH_ADDED,
};

/* The caller frees it. Empty if the URL has no such part. */
static char *url_part(CURLU *url, CURLUPart part)
{
    char *found = NULL;
    curl_url_get(url, part, &found, 0);
    char *copy = memory_duplicate_string(found ? found : "");
    curl_free(found);
    return copy;
}

static void complete_path(CURLU *url, enum path_rule rule)
{
    char *given = url_part(url, CURLUPART_PATH); /* at least "/" */
    if (rule == PATH_ADDED || (rule == PATH_ADDED_IF_NONE && strcmp(given, "/") == 0)) {
        struct buffer path = {0};
        buffer_printf(&path, "%s%s" TRACES_PATH, given, given[strlen(given) - 1] == '/' ? "" : "/");
        curl_url_set(url, CURLUPART_PATH, path.data, 0);
        buffer_free(&path);
    }
    free(given);
}

static void take_url(struct trace_settings *settings, CURLU *url)
{
    static const CURLUPart private_parts[] = {CURLUPART_USER, CURLUPART_PASSWORD, CURLUPART_QUERY,
                                              CURLUPART_FRAGMENT};
    settings->url = url_part(url, CURLUPART_URL);
    for (size_t i = 0; i < COUNT_OF(private_parts); i++)
        curl_url_set(url, private_parts[i], NULL, 0);
    settings->shown_url = url_part(url, CURLUPART_URL);
    char *host = url_part(url, CURLUPART_HOST);
    char *port = url_part(url, CURLUPART_PORT);
    settings->is_loopback = strncmp(host, "127.", strlen("127.")) == 0 || strcmp(host, "localhost") == 0 ||
                            strcmp(host, "[::1]") == 0;
    if (strcmp(port, GRPC_PORT) == 0)
        log_warning("collectors take gRPC on port " GRPC_PORT ", but spans are sent by HTTP; unless this one "
                    "differs, use port 4318");
    free(host);
    free(port);
}

static bool read_url(struct trace_settings *settings, const char *source, const char *text,
                     enum path_rule rule, struct error *error)
{
    if (strncasecmp(text, "grpc", strlen("grpc")) == 0 && strstr(text, "://"))
        return FAIL(error, "%s is a gRPC URL, and gRPC is not supported; " HTTP_ADVICE, source);
    CURLU *url = curl_url();
    CHECK(url);
    bool ok = (strncasecmp(text, "http://", strlen("http://")) == 0 ||
               strncasecmp(text, "https://", strlen("https://")) == 0) &&
              curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK;
    if (ok) {
        complete_path(url, rule);
        take_url(settings, url);
    }
    curl_url_cleanup(url);
    return ok ||
           FAIL(error, "%s is not an http or https URL, and gRPC is not supported; " HTTP_ADVICE, source);
}

static bool read_endpoint(struct trace_settings *settings, const char *flag, struct error *error)
{
    struct variable_name name = exporter_name("ENDPOINT");
    if (flag)
        return read_url(settings, "--otlp-traces-endpoint", flag, PATH_ADDED_IF_NONE, error);
    return read_url(settings, name.text, variable(name.text),
                    strstr(name.text, "TRACES") ? PATH_AS_GIVEN : PATH_ADDED, error);
}

/* A collector takes both of HTTP's encodings at one address, so http/json needs no other treatment. */
static bool check_protocol(struct error *error)
{
    struct variable_name name = exporter_name("PROTOCOL");
    const char *protocol = variable(name.text);
    return !protocol || strcmp(protocol, "http/protobuf") == 0 || strcmp(protocol, "http/json") == 0 ||
           FAIL(error, "%s is \"%s\", which is not supported; set it to http/protobuf, and " HTTP_ADVICE,
                name.text, protocol);
}

/* Lists */

/* Appends the text without the spaces around it, and with each %XX decoded. */
static void decode(struct buffer *out, const char *text, const char *end)
{
    while (text < end && isspace((unsigned char)*text))
        text++;
    while (text < end && isspace((unsigned char)end[-1]))
        end--;
    while (text < end) {
        bool is_escape = end - text >= 3 && *text == '%' && isxdigit((unsigned char)text[1]) &&
                         isxdigit((unsigned char)text[2]);
        char byte = *text;
        if (is_escape)
            byte = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
        buffer_append_byte(out, byte);
        text += is_escape ? 3 : 1;
    }
}

static bool has_control_character(const struct buffer *text)
{
    for (size_t i = 0; i < text->length; i++)
        if (iscntrl((unsigned char)text->data[i]))
            return true;
    return false;
}

/* Sets a member of `pairs` for each item of a variable such as "team=oars,site=a%20b". */
static bool read_pairs(const char *name, cJSON *pairs, struct error *error)
{
    bool ok = true;
    const char *text = variable(name);
    for (int item = 1; ok && text && *text; item++) {
        const char *end = text + strcspn(text, ",");
        const char *equals = text + strcspn(text, "=,");
        struct buffer key = {0};
        struct buffer value = {0};
        decode(&key, text, equals);
        decode(&value, MIN(equals + 1, end), end);
        if (key.length > 0 && equals < end && !has_control_character(&key) && !has_control_character(&value))
            json_set(pairs, key.data, cJSON_CreateString(buffer_text(&value)));
        else if (key.length > 0 || equals < end)
            ok = FAIL(error, "item %d of %s must be NAME=VALUE, with no control character", item, name);
        buffer_free(&key);
        buffer_free(&value);
        text = end + (*end == ',');
    }
    return ok;
}

static void add_header(struct trace_settings *settings, const char *name, const char *value)
{
    struct buffer line = {0};
    buffer_printf(&line, "%s:%s%s", name, *value ? " " : "", value);
    settings->headers = curl_slist_append(settings->headers, line.data);
    CHECK(settings->headers);
    buffer_free(&line);
}

static bool read_headers(struct trace_settings *settings, struct error *error)
{
    cJSON *pairs = cJSON_CreateObject();
    bool ok = read_pairs(exporter_name("HEADERS").text, pairs, error);
    add_header(settings, "Content-Type", "application/x-protobuf");
    add_header(settings, "Expect", ""); /* libcurl would wait for "100 Continue" before a large batch */
    for (const cJSON *pair = pairs->child; pair; pair = pair->next)
        add_header(settings, pair->string, pair->valuestring);
    cJSON_Delete(pairs);
    return ok;
}

static bool read_resource(struct trace_settings *settings, struct error *error)
{
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    cJSON *pairs = cJSON_CreateObject();
    cJSON_AddStringToObject(pairs, "service.name", "trireme");
    cJSON_AddStringToObject(pairs, "service.version", TRIREME_VERSION);
    cJSON_AddStringToObject(pairs, "host.name", host);
    bool ok = read_pairs("OTEL_RESOURCE_ATTRIBUTES", pairs, error);
    if (variable("OTEL_SERVICE_NAME"))
        json_set(pairs, "service.name", cJSON_CreateString(variable("OTEL_SERVICE_NAME")));
    for (const cJSON *pair = pairs->child; pair; pair = pair->next)
        otlp_add_text(&settings->resource, pair->string, pair->valuestring);
    cJSON_Delete(pairs);
    return ok;
}

/* The rest */

static bool read_file_name(const char *ending, const char **path, struct error *error)
{
    struct variable_name name = exporter_name(ending);
    *path = variable(name.text);
    return !*path || access(*path, R_OK) == 0 || FAIL(error, "%s names no file that can be read", name.text);
}

static bool read_sampler(struct trace_settings *settings, struct error *error)
{
    static const char prefix[] = "parentbased_";
    const char *given = variable("OTEL_TRACES_SAMPLER");
    const char *sampler = given ? given : "parentbased_always_on";
    settings->follows_parent = strncasecmp(sampler, prefix, strlen(prefix)) == 0;
    const char *rule = sampler + (settings->follows_parent ? strlen(prefix) : 0);
    settings->sampled_share = strcasecmp(rule, "always_off") == 0 ? 0 : 1;
    if (strcasecmp(rule, "traceidratio") == 0)
        return read_number("OTEL_TRACES_SAMPLER_ARG", 0, 1, &settings->sampled_share, error);
    return settings->sampled_share == 0 || strcasecmp(rule, "always_on") == 0 ||
           FAIL(error,
                "OTEL_TRACES_SAMPLER is \"%s\"; it must be always_on, always_off or traceidratio, with or "
                "without %s before it",
                sampler, prefix);
}

/* The defaults are those of OpenTelemetry's specification. */
static bool read_limits(struct trace_settings *settings, struct error *error)
{
    double timeout_milliseconds = 10000;
    double delay_milliseconds = 5000;
    double queue = 2048;
    double batch = 512;
    if (!read_number(exporter_name("TIMEOUT").text, 1, 1e9, &timeout_milliseconds, error) ||
        !read_number("OTEL_BSP_SCHEDULE_DELAY", 0, 1e9, &delay_milliseconds, error) ||
        !read_number("OTEL_BSP_MAX_QUEUE_SIZE", 1, 1e6, &queue, error) ||
        !read_number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 1, 1e6, &batch, error))
        return false;
    settings->timeout_seconds = timeout_milliseconds / 1000;
    settings->delay_seconds = delay_milliseconds / 1000;
    settings->queue_spans = (size_t)queue;
    settings->batch_spans = (size_t)MIN(batch, queue);
    return true;
}

/* The name of a variable that turns tracing off, or NULL. */
static const char *find_veto(void)
{
    const char *disabled = variable("OTEL_SDK_DISABLED");
    const char *exporters = variable("OTEL_TRACES_EXPORTER");
    if (disabled && strcasecmp(disabled, "true") == 0)
        return "OTEL_SDK_DISABLED";
    return exporters && !strstr(exporters, "otlp") ? "OTEL_TRACES_EXPORTER" : NULL;
}

bool trace_settings_read(struct trace_settings *settings, const char *endpoint, struct error *error)
{
    *settings = (struct trace_settings){.resource.owner = OTLP_RESOURCE};
    const char *veto = find_veto();
    if (endpoint && veto)
        log_info("--otlp-traces-endpoint has no effect: %s turns tracing off", veto);
    if (veto || (!endpoint && !variable(exporter_name("ENDPOINT").text)))
        return true;
    return check_protocol(error) && read_endpoint(settings, endpoint, error) &&
           read_headers(settings, error) && read_resource(settings, error) && read_sampler(settings, error) &&
           read_limits(settings, error) &&
           read_file_name("CERTIFICATE", &settings->trusted_certificates, error) &&
           read_file_name("CLIENT_CERTIFICATE", &settings->client_certificate, error) &&
           read_file_name("CLIENT_KEY", &settings->client_key, error);
}

void trace_settings_free(struct trace_settings *settings)
{
    free(settings->url);
    free(settings->shown_url);
    curl_slist_free_all(settings->headers);
    buffer_free(&settings->resource.bytes);
}
