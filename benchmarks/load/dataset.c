#include "benchmarks/load/dataset.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"

#define BLANKS " \t\r\n"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

struct reader {
    struct dataset *dataset;
    const struct settings *settings;
    size_t unanswered;
};

static bool is_one_of(const char *word, const char *first, const char *second)
{
    return word && (strcasecmp(word, first) == 0 || strcasecmp(word, second) == 0);
}

/* Takes the first question that the next turn answers. */
static bool read_conversation(struct reader *reader, const cJSON *record, struct error *error)
{
    const cJSON *turns = json_get(record, "conversations");
    if (!cJSON_IsArray(turns))
        return FAIL(error, "there is no \"conversations\" list; for records with a \"prompt\", use "
                           "--dataset-name custom");
    for (const cJSON *turn = turns->child; turn; turn = turn->next)
        if (!json_get_string(turn, "from") || !json_get_string(turn, "value"))
            return FAIL(error, "each turn of \"conversations\" needs the strings \"from\" and \"value\"");
    for (const cJSON *turn = turns->child; turn && turn->next; turn = turn->next) {
        const char *question = json_get_string(turn, "value");
        const char *reply = json_get_string(turn->next, "value");
        if (is_one_of(json_get_string(turn, "from"), "human", "user") &&
            !is_one_of(json_get_string(turn->next, "from"), "human", "user") && *question && *reply) {
            ARRAY_PUSH(reader->dataset,
                       (struct dataset_row){cJSON_CreateString(question), memory_duplicate_string(reply), 0});
            return true;
        }
    }
    reader->unanswered++;
    return true;
}

static bool is_list_of(const cJSON *list, bool messages)
{
    if (!cJSON_IsArray(list) || !list->child)
        return false;
    int64_t token;
    for (const cJSON *item = list->child; item; item = item->next)
        if (messages ? !json_get_string(item, "role") : !json_to_integer(item, &token) || token < 0)
            return false;
    return true;
}

static bool read_custom(struct reader *reader, cJSON *record, struct error *error)
{
    bool chat = reader->settings->chat;
    cJSON *messages = json_get(record, "messages");
    cJSON *prompt = json_get(record, "prompt");
    if (messages && (chat || !prompt)) {
        if (!chat)
            return FAIL(error, "\"messages\" go to the chat endpoint; add --backend openai-chat");
        if (!is_list_of(messages, true))
            return FAIL(error, "\"messages\" must be a list of objects, each with a \"role\"");
        prompt = messages;
    } else if (!prompt) {
        return FAIL(error, "there is no \"prompt\" or \"messages\"; %s",
                    json_get(record, "conversations") ? "for conversations, use --dataset-name sharegpt"
                                                      : "a record looks like {\"prompt\": \"Hello\"}");
    } else if (!(cJSON_IsString(prompt) && *prompt->valuestring) && (chat || !is_list_of(prompt, false))) {
        return FAIL(error, "\"prompt\" must be a string that is not empty%s",
                    chat ? "" : ", or a list of token ids");
    }
    int32_t output_tokens = 0;
    if (!json_read_int32(record, "max_tokens", 1, INT32_MAX, &output_tokens, error) ||
        !json_read_int32(record, "output_tokens", 1, INT32_MAX, &output_tokens, error))
        return false;
    ARRAY_PUSH(reader->dataset,
               (struct dataset_row){cJSON_DetachItemViaPointer(record, prompt), NULL, output_tokens});
    return true;
}

static bool read_record(struct reader *reader, cJSON *record, struct error *error)
{
    return reader->settings->options->dataset == BENCH_SHAREGPT ? read_conversation(reader, record, error)
                                                                : read_custom(reader, record, error);
}

static bool read_array(struct reader *reader, const cJSON *records, struct error *error)
{
    size_t number = 1;
    for (cJSON *record = records->child; record; record = record->next, number++) {
        if (!read_record(reader, record, error)) {
            error_prefix(error, "record %zu", number);
            return false;
        }
    }
    return true;
}

static bool read_line(struct reader *reader, const char *line, size_t length, size_t number,
                      struct error *error)
{
    cJSON *record = json_parse(line, length, error);
    if (!record) {
        /* Parses the line again after blank lines, so that the error has the line's number in the file. */
        struct buffer placed = {0};
        memset(buffer_extend(&placed, number - 1), '\n', number - 1);
        buffer_append(&placed, line, length);
        cJSON_Delete(json_parse(placed.data, placed.length, error));
        buffer_free(&placed);
        return false;
    }
    bool ok = read_record(reader, record, error);
    if (!ok)
        error_prefix(error, "line %zu", number);
    cJSON_Delete(record);
    return ok;
}

static bool read_lines(struct reader *reader, const struct buffer *text, struct error *error)
{
    const char *end = text->data + text->length;
    size_t number = 1;
    for (const char *line = text->data; line < end; number++) {
        /* Concatenated files have byte order marks on later lines too. */
        if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
            line += strlen(BYTE_ORDER_MARK);
        size_t length = strcspn(line, "\r\n");
        if (strspn(line, BLANKS) < length && !read_line(reader, line, length, number, error))
            return false;
        line += length + 1 + (strncmp(line + length, "\r\n", 2) == 0);
    }
    return true;
}

static bool read_text(struct reader *reader, const struct buffer *text, struct error *error)
{
    const char *start = buffer_text(text);
    if (strlen(start) != text->length)
        return FAIL(error, "it holds NUL bytes, as UTF-16 and compressed files do; save it as plain UTF-8");
    if (start[strspn(start, BLANKS)] != '[')
        return text->length == 0 || read_lines(reader, text, error);
    cJSON *records = json_parse(start, text->length, error);
    bool ok = records && read_array(reader, records, error);
    cJSON_Delete(records);
    return ok;
}

bool dataset_load(struct dataset *dataset, const struct settings *settings, struct error *error)
{
    const char *path = settings->options->dataset_path;
    struct reader reader = {dataset, settings, 0};
    struct buffer text = {0};
    bool ok = file_read_text(path, &text, error);
    if (ok && !read_text(&reader, &text, error)) {
        error_prefix(error, "%s", path);
        ok = false;
    }
    buffer_free(&text);
    if (ok && reader.unanswered)
        log_info("%s: leaving out the conversations with no answered question: %zu", path, reader.unanswered);
    return ok && (dataset->count > 0 || FAIL(error, "%s holds no prompts; it needs at least one", path));
}

void dataset_free(struct dataset *dataset)
{
    for (size_t i = 0; i < dataset->count; i++) {
        cJSON_Delete(dataset->items[i].prompt);
        free(dataset->items[i].reply);
    }
    free(dataset->items);
}
