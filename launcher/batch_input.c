#include "launcher/batch_input.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/json.h"
#include "common/memory.h"
#include "common/numbers.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* The next line that is not blank, without space at its end. Files that were joined have a byte order mark on
 * a later line too. */
static const char *next_line(struct batch_input *input, size_t *length)
{
    for (ssize_t count;
         (count = getline(&input->line, &input->capacity, input->file)) >= 0 && !ferror(input->file);) {
        input->line_number++;
        const char *start = input->line;
        const char *end = start + count;
        start += strncmp(start, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0 ? strlen(BYTE_ORDER_MARK) : 0;
        while (end > start && isspace((unsigned char)end[-1]))
            end--;
        *length = (size_t)(end - start);
        if (*length > 0)
            return start;
    }
    return NULL;
}

bool batch_input_check(const struct batch_input *input, struct error *error)
{
    return !ferror(input->file) || FAIL(error, "cannot read %s: %s", input->path, strerror(errno));
}

/* In these files every line would fail, and none would tell why. */
static bool check_form(const char *path, const char *first_line, size_t length, struct error *error)
{
    if (memchr(first_line, '\0', length))
        return FAIL(error, "%s is not UTF-8 text; if it is UTF-16 or compressed, save it as plain UTF-8",
                    path);
    if (*first_line == '[')
        return FAIL(error, "%s is a JSON list; write one object on each line, as jq -c '.[]' does", path);
    return !memmem(first_line, length, "}\r{", 3) ||
           FAIL(error, "the lines of %s end in CR alone; save it with LF or CRLF", path);
}

bool batch_input_open(struct batch_input *input, const char *path, const char *model, struct error *error)
{
    *input = (struct batch_input){.path = path, .model = model, .file = fopen(path, "re")};
    if (!input->file)
        return FAIL(error, "cannot open %s: %s", path, strerror(errno));
    if (fseek(input->file, 0, SEEK_SET) != 0)
        return true;
    size_t length;
    for (const char *line; (line = next_line(input, &length)); input->total++)
        if (input->total == 0 && !check_form(path, line, length, error))
            return false;
    if (!batch_input_check(input, error))
        return false;
    input->line_number = 0;
    return (input->total > 0 ||
            FAIL(error, "%s has no requests; it takes one JSON object on each line", path)) &&
           (fseek(input->file, 0, SEEK_SET) == 0 || FAIL(error, "cannot read %s: %s", path, strerror(errno)));
}

void batch_input_close(struct batch_input *input)
{
    if (input->file)
        fclose(input->file);
    free(input->line);
}

static uint64_t hash_bytes(uint64_t hash, const char *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        hash = random_at(hash, (unsigned char)bytes[i]);
    return hash;
}

/* A line with no url goes to the first route whose field it has. */
static const struct {
    const char *url;
    const char *field;
} routes[] = {
    {"/v1/chat/completions", "messages"},
    {"/v1/completions", "prompt"},
    {"/v1/embeddings", "input"},
    {"/rerank", "query"},
    {"/score", "text_1"},
    {"/v1/score", "queries"},
    {"/v1/rerank", NULL},
    {"/v2/rerank", NULL},
    {"/classify", NULL},
    {"/pooling", NULL},
};

static bool find_route(const cJSON *line, const cJSON *body, const char **route, struct error *error)
{
    const char *method = "POST";
    const char *url = NULL;
    for (size_t i = 0; !url && i < COUNT_OF(routes); i++)
        url = routes[i].field && json_get(body, routes[i].field) ? routes[i].url : NULL;
    if (!cJSON_IsObject(body))
        return FAIL(error, body == line ? "a line must be one JSON object" : "body must be an object");
    if (body != line &&
        (!json_read_string(line, "method", &method, error) || !json_read_string(line, "url", &url, error)))
        return false;
    if (!url)
        return FAIL(error,
                    "a line needs messages, prompt, input, query or text_1, or a body that has one of them");
    if (strcasecmp(method, "POST") != 0)
        return FAIL(error, "method is %.40s; it must be POST", method);
    if (cJSON_IsTrue(json_get(body, "stream")))
        return FAIL(error, "a batch cannot be streamed; set stream to false");
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(url, routes[i].url) == 0)
            *route = routes[i].url;
    return *route || FAIL(error,
                          "url is %.200s; it must be /v1/chat/completions, /v1/completions, /v1/embeddings, "
                          "/rerank, /score, /classify or /pooling",
                          url);
}

bool batch_input_next(struct batch_input *input, struct batch_request *request)
{
    size_t length;
    const char *text = next_line(input, &length);
    if (!text)
        return false;
    *request = (struct batch_request){.line_number = input->line_number};
    uint64_t hash = hash_bytes(hash_bytes(++input->taken, input->model, strlen(input->model)), text, length);
    snprintf(request->id, sizeof request->id, "batch_req_%016" PRIx64, hash);

    struct error error;
    cJSON *line = json_parse(text, length, &error);
    const cJSON *custom_id = json_get(line, json_get(line, "custom_id") ? "custom_id" : "id");
    if (custom_id)
        json_write_value(&request->custom_id, custom_id);
    else
        buffer_printf(&request->custom_id, "\"request-%zu\"", input->taken);
    const cJSON *body = json_get(line, "body") ? json_get(line, "body") : line;
    if (line && find_route(line, body, &request->route, &error))
        json_write_value(&request->body, body);
    else
        buffer_append_string(&request->body, error.message);
    cJSON_Delete(line);
    return true;
}

void batch_request_free(struct batch_request *request)
{
    buffer_free(&request->custom_id);
    buffer_free(&request->body);
}
