#include "launcher/batch_input.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

static void fail(struct batch_input *input, const char *action)
{
    input->failed = true;
    error_format(&input->failure, "cannot %s %s: %s", action, input->path, strerror(errno));
}

/* Returns the line's length, or -1. */
static ssize_t read_line(struct batch_input *input)
{
    ssize_t count = input->replays ? getline(&input->line, &input->capacity, input->recording) : -1;
    input->replays = count >= 0;
    if (input->replays)
        return count;
    count = getline(&input->line, &input->capacity, input->file);
    if (ferror(input->file))
        fail(input, "read");
    if (count > 0 && input->is_pipe && input->records) {
        input->recording = input->recording ? input->recording : tmpfile();
        if (!input->recording || fwrite(input->line, 1, (size_t)count, input->recording) != (size_t)count ||
            fflush(input->recording) != 0)
            fail(input, "keep a temporary copy of");
    }
    return input->failed ? -1 : count;
}

/* The next line that is not blank, without space at its end. Files that were joined have a byte order mark on
 * a later line too. */
static const char *next_line(struct batch_input *input, size_t *length)
{
    for (ssize_t count; (count = read_line(input)) >= 0;) {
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
    return !input->failed || FAIL(error, "%s", input->failure.message);
}

/* Refuses a file in the wrong format. Otherwise every line would fail, and no error would name the cause. */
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

bool batch_input_open(struct batch_input *input, const char *path, struct error *error)
{
    *input = (struct batch_input){.path = path, .file = fopen(path, "re"), .records = true};
    if (!input->file)
        return FAIL(error, "cannot open %s: %s", path, strerror(errno));
    input->is_pipe = fseek(input->file, 0, SEEK_SET) != 0;
    if (input->is_pipe)
        return true;
    bool ok = true;
    for (struct batch_request request; ok && batch_input_next(input, &request); batch_request_free(&request))
        ok = input->taken > 1 || check_form(path, request.text, request.length, error);
    batch_input_rewind(input);
    return ok && batch_input_check(input, error) &&
           (input->seen.count > 0 ||
            FAIL(error, "%s has no requests; it takes one JSON object on each line", path));
}

void batch_input_rewind(struct batch_input *input)
{
    FILE *start = input->is_pipe ? input->recording : input->file;
    if (start && fseek(start, 0, SEEK_SET) != 0)
        fail(input, "read");
    input->replays = input->recording;
    input->taken = input->line_number = 0;
}

void batch_input_close(struct batch_input *input)
{
    if (input->file)
        fclose(input->file);
    if (input->recording)
        fclose(input->recording);
    free(input->seen.items);
    free(input->by_custom_id);
    free(input->line);
}

uint64_t batch_hash(uint64_t hash, const char *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        hash = random_at(hash, (unsigned char)bytes[i]);
    return hash;
}

/* The entry of the table that has this custom_id, or else the empty one where it belongs. */
static size_t *find_custom_id(const struct batch_input *input, uint64_t hash)
{
    size_t at = hash % input->table_size;
    while (input->by_custom_id[at] && input->seen.items[input->by_custom_id[at] - 1].custom_id_hash != hash)
        at = (at + 1) % input->table_size;
    return &input->by_custom_id[at];
}

static void remember(struct batch_input *input, const struct batch_request *request)
{
    if (2 * input->seen.count >= input->table_size) {
        free(input->by_custom_id);
        input->table_size = 4 * input->seen.count + 64;
        input->by_custom_id = memory_new(input->table_size, sizeof *input->by_custom_id);
        for (size_t place = 1; place <= input->seen.count; place++)
            *find_custom_id(input, input->seen.items[place - 1].custom_id_hash) = place;
    }
    struct batch_sighting sighting = {.hash = request->hash,
                                      .custom_id_hash =
                                          batch_hash(0, request->custom_id.data, request->custom_id.length),
                                      .line_number = request->line_number};
    size_t *entry = find_custom_id(input, sighting.custom_id_hash);
    sighting.twin_line_number = *entry ? input->seen.items[*entry - 1].line_number : 0;
    ARRAY_PUSH(&input->seen, sighting);
    *entry = input->seen.count;
}

bool batch_input_check_custom_ids(const struct batch_input *input, size_t first, struct error *error)
{
    for (size_t place = first; place < input->seen.count; place++) {
        const struct batch_sighting *sighting = &input->seen.items[place];
        if (sighting->twin_line_number)
            return FAIL(error, "lines %zu and %zu of %s have the same custom_id; give each request its own",
                        sighting->twin_line_number, sighting->line_number, input->path);
    }
    return true;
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

static char *copy_string(const cJSON *object, const char *key)
{
    const char *text = json_get_string(object, key);
    return text ? memory_duplicate_string(text) : NULL;
}

bool batch_input_next(struct batch_input *input, struct batch_request *request)
{
    size_t length;
    const char *text = next_line(input, &length);
    uint64_t hash = text ? batch_hash(input->taken + 1, text, length) : 0;
    if (!input->failed && input->taken < input->seen.count && hash != input->seen.items[input->taken].hash) {
        input->failed = true;
        error_format(&input->failure, "%s was %s during the run, at request %zu of %zu", input->path,
                     text && !feof(input->file) ? "changed" : "cut short", input->taken + 1,
                     input->seen.count);
    }
    if (!text || input->failed)
        return false;
    input->taken++;
    *request = (struct batch_request){
        .line_number = input->line_number, .hash = hash, .text = text, .length = length};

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
    request->model = copy_string(body, "model");
    request->adapter_path = copy_string(json_get(body, "adapter_request"), "path");
    request->has_tools = json_get(body, "tools") || json_get(body, "functions");
    cJSON_Delete(line);
    if (input->taken > input->seen.count)
        remember(input, request);
    return true;
}

void batch_request_free(struct batch_request *request)
{
    buffer_free(&request->custom_id);
    buffer_free(&request->body);
    free(request->model);
    free(request->adapter_path);
    *request = (struct batch_request){0};
}
