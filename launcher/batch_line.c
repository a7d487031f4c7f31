#include "launcher/batch_line.h"

#include <string.h>

#define OPENING "{\"id\":\""
#define GOOD_ENDING ",\"error\":null}"

static void write_error(struct buffer *line, const char *code, const char *message)
{
    buffer_printf(line, ",\"error\":{\"code\":\"%s\",\"message\":", code);
    json_write_string(line, message);
    buffer_append_string(line, "}}\n");
}

bool batch_line_write(struct buffer *line, const struct batch_id *id, const struct batch_request *request,
                      long status, const struct buffer *reply, struct error *failure)
{
    struct batch_id_text name = batch_id_spell(id);
    buffer_printf(line, OPENING "%s\",\"custom_id\":%s,\"response\":", name.text, request->custom_id.data);
    if (!request->route) {
        buffer_append_string(line, "null");
        write_error(line, "invalid_line", request->body.data);
        return FAIL(failure, "%s", request->body.data);
    }
    buffer_printf(line, "{\"status_code\":%ld,\"request_id\":\"%s\",\"body\":", status, name.text);
    if (status == 200) {
        buffer_append(line, reply->data, reply->length);
        buffer_append_string(line, "}" GOOD_ENDING "\n");
        return true;
    }
    /* The HTTP layer's own refusals are not JSON. */
    cJSON *body = json_parse(reply->data, reply->length, failure);
    const char *message = json_get_string(body, "message");
    if (message)
        error_format(failure, "%s", message);
    else
        error_format(failure, "the server answered with status %ld", status);
    buffer_printf(line, "%s}", body ? reply->data : "{}");
    write_error(line, status >= 500 ? "server_error" : "invalid_request",
                message ? message : failure->message);
    cJSON_Delete(body);
    return false;
}

bool batch_line_read_id(const struct buffer *line, struct batch_id *id)
{
    return strncmp(buffer_text(line), OPENING, strlen(OPENING)) == 0 &&
           batch_id_parse(buffer_text(line) + strlen(OPENING), id);
}

bool batch_line_is_failure(const struct buffer *line)
{
    size_t end = line->length;
    while (end > 0 && (line->data[end - 1] == '\n' || line->data[end - 1] == '\r'))
        end--;
    return end < strlen(GOOD_ENDING) ||
           memcmp(line->data + end - strlen(GOOD_ENDING), GOOD_ENDING, strlen(GOOD_ENDING)) != 0;
}

bool batch_line_may_be_cut(const struct buffer *text)
{
    static const char start[] = OPENING BATCH_ID_PREFIX;
    return strncmp(buffer_text(text), start, MIN(text->length, strlen(start))) == 0;
}
