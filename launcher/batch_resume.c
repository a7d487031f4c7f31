#include "launcher/batch_resume.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

#define WAY_OUT "choose another --output-file, or start again with --overwrite"
#define MAX_SPELLINGS 9

/* Adds the path both with and without a final slash. */
static void add_spelling(const char **spellings, int32_t *count, const char *prefix, const char *path)
{
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    for (int slash = 0; slash < 2; slash++) {
        struct buffer text = {0};
        buffer_printf(&text, "%s%.*s%s", prefix, (int)length, path, slash ? "/" : "");
        bool is_new = true;
        for (int32_t i = 0; i < *count; i++)
            is_new = is_new && strcmp(spellings[i], text.data) != 0;
        if (is_new)
            spellings[(*count)++] = option_keep(buffer_release(&text));
        buffer_free(&text);
    }
}

struct name_list batch_model_spellings(const char *model)
{
    const char **spellings = option_keep(memory_new(MAX_SPELLINGS, sizeof *spellings));
    int32_t count = 1;
    spellings[0] = model;
    char *absolute = file_is_folder(model) ? realpath(model, NULL) : NULL;
    char *here = getcwd(NULL, 0);
    if (absolute && here) {
        bool is_below = strncmp(absolute, here, strlen(here)) == 0 && absolute[strlen(here)] == '/';
        const char *relative = *model != '/' ? model + (strncmp(model, "./", 2) == 0 && model[2] ? 2 : 0)
                               : is_below    ? absolute + strlen(here) + 1
                                             : NULL;
        add_spelling(spellings, &count, "", model);
        add_spelling(spellings, &count, "", absolute);
        if (relative) {
            add_spelling(spellings, &count, "", relative);
            add_spelling(spellings, &count, "./", relative);
        }
    }
    free(here);
    free(absolute);
    return (struct name_list){spellings, count};
}

static bool answers(const struct batch_resume *resume, const struct batch_id *id,
                    const struct batch_request *request)
{
    for (int32_t i = 0; id->is_bare && i < resume->model_spellings.count; i++) {
        const char *model = resume->model_spellings.items[i];
        uint64_t start = batch_hash(resume->input->taken, model, strlen(model));
        if (batch_hash(start, request->text, request->length) == id->request)
            return true;
    }
    return !id->is_bare && id->request == request->hash;
}

/* Whether the reply, or its input, may have been cut off by the context length. A longer context might then
 * give another reply. */
static bool met_the_context(const struct buffer *line, uint32_t context)
{
    struct error ignored;
    cJSON *root = json_parse(line->data, line->length, &ignored);
    const cJSON *body = json_get(json_get(root, "response"), "body");
    const cJSON *choices = json_get(body, "choices");
    bool stopped_short = !choices;
    for (const cJSON *choice = choices ? choices->child : NULL; choice; choice = choice->next) {
        const char *reason = json_get_string(choice, "finish_reason");
        stopped_short = stopped_short || (reason && strcmp(reason, "length") == 0);
    }
    int64_t tokens = 0;
    json_read_int64(json_get(body, "usage"), "total_tokens", 0, INT64_MAX, &tokens, &ignored);
    cJSON_Delete(root);
    return stopped_short && tokens >= context;
}

static enum batch_verdict refuse_as_foreign(const struct batch_resume *resume, size_t place,
                                            struct error *error)
{
    error_format(error, "line %zu of %s does not answer request %zu of %s with this model; " WAY_OUT, place,
                 resume->output->path, place, resume->input->path);
    return BATCH_REFUSE;
}

enum batch_verdict batch_resume_judge(const struct batch_resume *resume, const struct batch_request *request,
                                      const struct buffer *line, struct error *error)
{
    size_t place = resume->input->taken;
    struct batch_id earlier;
    if (!batch_line_read_id(line, &earlier))
        return refuse_as_foreign(resume, place, error);
    /* A failed line is always retried: any change since, even to the request, may have fixed it. */
    if (batch_line_is_failure(line))
        return BATCH_ASK_AGAIN;
    if (!answers(resume, &earlier, request))
        return refuse_as_foreign(resume, place, error);
    if (!resume->identity || earlier.is_bare)
        return BATCH_KEEP;

    struct batch_id present;
    if (!batch_identity_of(resume->identity, request, &present, error))
        return BATCH_REFUSE;
    struct error difference;
    if (!batch_identity_compare(resume->identity, &earlier, &present, &difference)) {
        error_format(error, "line %zu of %s was made with %s; " WAY_OUT, place, resume->output->path,
                     difference.message);
        return BATCH_REFUSE;
    }
    return present.context > earlier.context && met_the_context(line, earlier.context) ? BATCH_ASK_AGAIN
                                                                                       : BATCH_KEEP;
}

static bool survey_line(const struct batch_resume *resume, const struct buffer *line,
                        struct batch_survey *survey, struct error *error)
{
    struct batch_request request;
    if (!batch_input_next(resume->input, &request)) {
        if (batch_input_check(resume->input, error))
            refuse_as_foreign(resume, resume->input->taken + 1, error);
        return false;
    }
    enum batch_verdict verdict = batch_resume_judge(resume, &request, line, error);
    batch_request_free(&request);
    struct batch_id id;
    survey->to_ask_again += verdict == BATCH_ASK_AGAIN;
    survey->bare += verdict == BATCH_KEEP && batch_line_read_id(line, &id) && id.is_bare;
    return verdict != BATCH_REFUSE;
}

bool batch_resume_survey(const struct batch_resume *resume, struct batch_survey *survey, struct error *error)
{
    *survey = (struct batch_survey){0};
    batch_input_rewind(resume->input);
    batch_output_rewind(resume->output);
    struct buffer line = {0};
    bool ok = true;
    while (ok && resume->input->taken < resume->output->earlier)
        ok = batch_output_read(resume->output, &line, error) && survey_line(resume, &line, survey, error);
    buffer_free(&line);
    return ok;
}
