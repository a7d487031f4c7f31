#include "launcher/batch_output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/json.h"
#include "common/log.h"
#include "common/numbers.h"

#define FAILURES_LOGGED 10
#define GOOD_ENDING ",\"error\":null}\n"

static bool fail_to_write(const struct batch_output *output, struct error *error)
{
    return FAIL(error, "cannot write %s: %s", output->path, strerror(errno));
}

/* Whether the line is, or would have become, the answer to the input's next request. With `whole`, takes it.
 */
static bool answers_next(struct batch_input *input, const char *line, size_t length, bool whole)
{
    struct batch_request request = {.id = "batch_req_"};
    if (whole && !batch_input_next(input, &request))
        return false;
    char opening[sizeof request.id + 16];
    size_t expected = (size_t)snprintf(opening, sizeof opening, "{\"id\":\"%s", request.id);
    batch_request_free(&request);
    return strncmp(line, opening, MIN(length, expected)) == 0;
}

static bool resume(struct batch_output *output, struct batch_input *input, struct error *error)
{
    char *line = NULL;
    size_t capacity = 0;
    off_t kept = 0;
    bool ok = true;
    for (ssize_t length; ok && (length = getline(&line, &capacity, output->file)) > 0;) {
        bool whole = line[length - 1] == '\n';
        ok = answers_next(input, line, (size_t)length, whole) ||
             FAIL(error,
                  "line %zu of %s does not answer request %zu of %s with this model; choose another "
                  "--output-file, or start again with --overwrite",
                  output->written + 1, output->path, output->written + 1, input->path);
        if (ok && whole) {
            kept += length;
            output->written++;
            output->failed += strcmp(line + length - strlen(GOOD_ENDING), GOOD_ENDING) != 0;
        }
    }
    free(line);
    return ok && ((!ferror(output->file) && ftruncate(fileno(output->file), kept) == 0 &&
                   fseeko(output->file, kept, SEEK_SET) == 0) ||
                  fail_to_write(output, error));
}

bool batch_output_open(struct batch_output *output, const char *path, bool overwrite,
                       struct batch_input *input, struct error *error)
{
    struct stat own, other;
    bool exists = stat(path, &own) == 0;
    if (exists && fstat(fileno(input->file), &other) == 0 && own.st_dev == other.st_dev &&
        own.st_ino == other.st_ino)
        return FAIL(error, "%s is both the input and the output; choose another --output-file", path);
    bool regular = !exists || S_ISREG(own.st_mode);
    *output = (struct batch_output){.path = path, .file = fopen(path, regular ? "a+e" : "we")};
    if (!output->file)
        return fail_to_write(output, error);
    if (!regular)
        return true;

    /* This kind of lock is not passed on to the server, which may outlast a run that is killed. */
    if (lockf(fileno(output->file), F_TLOCK, 0) != 0 && (errno == EACCES || errno == EAGAIN))
        return FAIL(error, "another run is writing %s; wait for it, or choose another --output-file", path);
    return overwrite ? ftruncate(fileno(output->file), 0) == 0 || fail_to_write(output, error)
                     : resume(output, input, error);
}

bool batch_output_close(struct batch_output *output, struct error *error)
{
    return !output->file || fclose(output->file) == 0 || fail_to_write(output, error);
}

static void write_failure(struct batch_output *output, const struct batch_request *request, const char *code,
                          const char *message, struct buffer *line)
{
    buffer_printf(line, ",\"error\":{\"code\":\"%s\",\"message\":", code);
    json_write_string(line, message);
    buffer_append_string(line, "}}\n");
    if (++output->failed <= FAILURES_LOGGED)
        log_warning("line %zu: %s", request->line_number, message);
}

static void write_response(struct batch_output *output, const struct batch_request *request, long status,
                           const struct buffer *reply, struct buffer *line)
{
    buffer_printf(line, "{\"status_code\":%ld,\"request_id\":\"%s\",\"body\":", status, request->id);
    if (status == 200) {
        buffer_append(line, reply->data, reply->length);
        buffer_append_string(line, "}" GOOD_ENDING);
        return;
    }
    /* The HTTP layer's own refusals are not JSON. */
    struct error reason;
    cJSON *body = json_parse(reply->data, reply->length, &reason);
    const char *message = json_get_string(body, "message");
    error_format(&reason, "the server answered with status %ld", status);
    buffer_printf(line, "%s}", body ? reply->data : "{}");
    write_failure(output, request, status >= 500 ? "server_error" : "invalid_request",
                  message ? message : reason.message, line);
    cJSON_Delete(body);
}

bool batch_output_write(struct batch_output *output, const struct batch_request *request, long status,
                        const struct buffer *reply, struct error *error)
{
    struct buffer line = {0};
    buffer_printf(&line, "{\"id\":\"%s\",\"custom_id\":%s,\"response\":", request->id,
                  request->custom_id.data);
    if (request->route) {
        write_response(output, request, status, reply, &line);
    } else {
        buffer_append_string(&line, "null");
        write_failure(output, request, "invalid_line", request->body.data, &line);
    }
    bool ok = (fwrite(line.data, 1, line.length, output->file) == line.length && fflush(output->file) == 0) ||
              fail_to_write(output, error);
    output->written += ok;
    buffer_free(&line);
    return ok;
}
