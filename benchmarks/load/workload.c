#include "benchmarks/load/workload.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/numbers.h"
#include "benchmarks/load/words.h"

#define USUAL_OUTPUT_TOKENS 256
#define BYTES_PER_TOKEN 4
#define TAG_TOKENS 4

/* The length limits by which vLLM's benchmark filters ShareGPT conversations. */
#define SHAREGPT_SHORTEST 4
#define SHAREGPT_LONGEST_PROMPT 1024
#define SHAREGPT_LONGEST 2048

/* For a server that cannot tokenize: ids that every vocabulary has. */
#define FIRST_SAFE_TOKEN 32
#define LAST_SAFE_TOKEN 127

/* Independent streams of randomness. */
enum purpose {
    FOR_ORDER,
    FOR_INPUT_LENGTH,
    FOR_OUTPUT_LENGTH,
    FOR_PREFIX,
    FOR_SUFFIX,
    FOR_TAG,
    FOR_ADAPTER,
};

static uint64_t key_for(const struct workload *workload, enum purpose purpose, int32_t phase, uint64_t index)
{
    uint64_t seed = random_at((uint64_t)workload->settings->options->seed, purpose);
    return random_at(random_at(seed, (uint64_t)phase), index);
}

bool workload_init(struct workload *workload, const struct settings *settings, struct error *error)
{
    *workload = (struct workload){.settings = settings};
    struct dataset *rows = &workload->dataset;
    if (settings->options->dataset_path && !dataset_load(rows, settings, error))
        return false;
    for (size_t left = rows->count; left > 1 && !settings->options->keep_order; left--) {
        struct dataset_row *chosen = &rows->items[key_for(workload, FOR_ORDER, 0, left) % left];
        struct dataset_row row = *chosen;
        *chosen = rows->items[left - 1];
        rows->items[left - 1] = row;
    }
    return true;
}

void workload_free(struct workload *workload)
{
    dataset_free(&workload->dataset);
    free(workload->tokens.items);
}

static void find_tokens(struct workload *workload, struct target *target)
{
    struct buffer text = {0};
    for (size_t i = 0; i < word_count; i++)
        buffer_printf(&text, " %s", words[i]);
    cJSON *tokens = target_tokenize(target, text.data);
    int64_t token;
    for (const cJSON *item = tokens ? tokens->child : NULL; item; item = item->next)
        if (json_to_integer(item, &token))
            ARRAY_PUSH(&workload->tokens, (int32_t)token);
    if (workload->tokens.count == 0)
        for (int32_t safe = FIRST_SAFE_TOKEN; safe <= LAST_SAFE_TOKEN; safe++)
            ARRAY_PUSH(&workload->tokens, safe);
    cJSON_Delete(tokens);
    buffer_free(&text);
}

static int32_t count_tokens(struct target *target, const char *text, bool *estimating)
{
    cJSON *tokens = *estimating ? NULL : target_tokenize(target, text);
    if (!tokens && !*estimating)
        log_warning("the server's /tokenize gives no tokens, so lengths are estimated at %d bytes a token",
                    BYTES_PER_TOKEN);
    *estimating = !tokens;
    int32_t count = tokens ? cJSON_GetArraySize(tokens) : (int32_t)DIVIDE_UP(strlen(text), BYTES_PER_TOKEN);
    cJSON_Delete(tokens);
    return count;
}

static int32_t first_given(int32_t preferred, int32_t otherwise)
{
    return preferred ? preferred : otherwise;
}

/* Keeps the first `wanted` conversations of a usual size, each asking for as many tokens as its answer
 * has. */
static bool choose_conversations(struct workload *workload, struct target *target, size_t wanted,
                                 struct error *error)
{
    const struct bench_options *options = workload->settings->options;
    int32_t fixed = first_given(options->output_tokens, options->sharegpt_output_tokens);
    struct dataset kept = {0};
    size_t unusual = 0;
    bool estimating = false;
    for (size_t i = 0; i < workload->dataset.count && kept.count < wanted && !*target->interrupted; i++) {
        struct dataset_row *row = &workload->dataset.items[i];
        int32_t input = count_tokens(target, row->prompt->valuestring, &estimating);
        int32_t output = fixed ? fixed : count_tokens(target, row->reply, &estimating);
        if (input >= SHAREGPT_SHORTEST && input <= SHAREGPT_LONGEST_PROMPT &&
            (fixed || (output >= SHAREGPT_SHORTEST && input + output <= SHAREGPT_LONGEST))) {
            ARRAY_PUSH(&kept, (struct dataset_row){row->prompt, NULL, output});
            row->prompt = NULL;
        } else {
            unusual++;
        }
    }
    if (unusual)
        log_info("%s: leaving out the conversations that are too short or too long: %zu",
                 options->dataset_path, unusual);
    dataset_free(&workload->dataset);
    workload->dataset = kept;
    if (*target->interrupted)
        return FAIL(error, "interrupted while measuring the conversations");
    return kept.count > 0 ||
           FAIL(error,
                "no conversation of %s has a question of %d to %d tokens and an answer of %d or more, within "
                "%d together; --dataset-name custom sends prompts of any length",
                options->dataset_path, SHAREGPT_SHORTEST, SHAREGPT_LONGEST_PROMPT, SHAREGPT_SHORTEST,
                SHAREGPT_LONGEST);
}

bool workload_prepare(struct workload *workload, struct target *target, size_t most_requests,
                      struct error *error)
{
    const struct bench_options *options = workload->settings->options;
    workload->model = target->model;
    if (options->dataset == BENCH_SHAREGPT && !choose_conversations(workload, target, most_requests, error))
        return false;
    if (!options->dataset_path && options->token_ids && !workload->settings->chat)
        find_tokens(workload, target);
    if (options->dataset_path && workload->dataset.count < most_requests)
        log_info("the dataset has %zu usable prompts for %zu requests, so they repeat, behind a number that "
                 "keeps them out of the prefix cache",
                 workload->dataset.count, most_requests);
    return true;
}

/* Appends token ids with a comma before each, or words with a space before each. */
static void append_random(const struct workload *workload, uint64_t key, int32_t count, struct buffer *out)
{
    for (int32_t i = 0; i < count; i++) {
        uint64_t draw = random_at(key, (uint64_t)i);
        if (workload->tokens.count)
            buffer_printf(out, ",%d", workload->tokens.items[draw % workload->tokens.count]);
        else
            buffer_printf(out, " %s", words[draw % word_count]);
    }
}

static int32_t vary(int32_t length, double ratio, uint64_t draw)
{
    int32_t shortest = MAX(1, (int32_t)floor(length * (1 - ratio)));
    int32_t longest = (int32_t)ceil(length * (1 + ratio));
    return shortest + (int32_t)(draw % (uint64_t)(longest - shortest + 1));
}

static cJSON *make_random_prompt(const struct workload *workload, int32_t phase, size_t index,
                                 struct request *request, int32_t *output_tokens)
{
    const struct bench_options *options = workload->settings->options;
    bool repeats = options->dataset == BENCH_PREFIX_REPETITION;
    int32_t prefix = repeats ? options->repetition.prefix_tokens : options->random.prefix_tokens;
    int32_t prefixes = repeats ? options->repetition.prefixes : 1;
    int32_t suffix = first_given(options->input_tokens,
                                 repeats ? options->repetition.suffix_tokens : options->random.input_tokens);
    int32_t output = first_given(options->output_tokens,
                                 repeats ? options->repetition.output_tokens : options->random.output_tokens);
    double ratio = repeats ? 0 : options->random.range_ratio;
    suffix = vary(suffix, ratio, key_for(workload, FOR_INPUT_LENGTH, 0, index));
    *output_tokens = vary(output, ratio, key_for(workload, FOR_OUTPUT_LENGTH, 0, index));
    request->input_tokens = prefix + suffix;

    struct buffer text = {0};
    append_random(workload, key_for(workload, FOR_PREFIX, phase, index % prefixes), prefix, &text);
    append_random(workload, key_for(workload, FOR_SUFFIX, phase, index), suffix, &text);
    CHECK(text.data);
    if (workload->tokens.count) {
        text.data[0] = '[';
        buffer_append_byte(&text, ']');
    }
    cJSON *prompt = workload->tokens.count ? cJSON_CreateRaw(text.data) : cJSON_CreateString(text.data + 1);
    buffer_free(&text);
    return prompt;
}

/* Changes how a prompt, a message or a part of one begins. */
static void add_tag(cJSON *item, uint64_t tag)
{
    if (cJSON_IsString(item)) {
        struct buffer text = {0};
        buffer_printf(&text, "%u %s", (unsigned)(tag % 900000 + 100000), item->valuestring);
        CHECK(cJSON_SetValuestring(item, text.data));
        buffer_free(&text);
    } else if (cJSON_IsObject(item)) {
        add_tag(json_get(item, json_get(item, "content") ? "content" : "text"), tag);
    } else if (item && cJSON_IsNumber(item->child)) {
        for (uint64_t i = 0; i < TAG_TOKENS; i++) {
            uint64_t token = FIRST_SAFE_TOKEN + random_at(tag, i) % (LAST_SAFE_TOKEN - FIRST_SAFE_TOKEN + 1);
            cJSON_InsertItemInArray(item, 0, cJSON_CreateNumber((double)token));
        }
    } else if (item) {
        add_tag(item->child, tag);
    }
}

static cJSON *take_row(const struct workload *workload, int32_t phase, size_t index, int32_t *output_tokens)
{
    const struct bench_options *options = workload->settings->options;
    const struct dataset_row *row = &workload->dataset.items[index % workload->dataset.count];
    int32_t fixed = options->dataset == BENCH_CUSTOM ? options->custom_output_tokens : 0;
    *output_tokens = first_given(first_given(options->output_tokens, fixed),
                                 first_given(row->output_tokens, USUAL_OUTPUT_TOKENS));
    cJSON *prompt = cJSON_Duplicate(row->prompt, true);
    size_t pass = index / workload->dataset.count;
    if (phase != PHASE_ONLY_RUN || pass > 0)
        add_tag(prompt, key_for(workload, FOR_TAG, phase, pass));
    return prompt;
}

static cJSON *as_messages(cJSON *prompt)
{
    if (cJSON_IsArray(prompt))
        return prompt;
    cJSON *messages = cJSON_CreateArray();
    cJSON *message = cJSON_CreateObject();
    cJSON_AddStringToObject(message, "role", "user");
    cJSON_AddItemToObject(message, "content", prompt);
    cJSON_AddItemToArray(messages, message);
    return messages;
}

static const char *model_of(const struct workload *workload, size_t index)
{
    const struct bench_options *options = workload->settings->options;
    if (options->adapters.count == 0)
        return workload->model;
    uint64_t turn =
        options->adapter_assignment == BENCH_IN_TURN ? index : key_for(workload, FOR_ADAPTER, 0, index);
    return options->adapters.items[turn % (uint64_t)options->adapters.count];
}

/* Takes ownership of `prompt`. */
static void write_body(const struct workload *workload, const char *model, cJSON *prompt,
                       int32_t output_tokens, struct buffer *out)
{
    const struct settings *settings = workload->settings;
    bool chat = settings->chat;
    cJSON *body = cJSON_CreateObject();
    cJSON_AddStringToObject(body, "model", model);
    cJSON_AddItemToObject(body, chat ? "messages" : "prompt", chat ? as_messages(prompt) : prompt);
    cJSON_AddNumberToObject(body, chat ? "max_completion_tokens" : "max_tokens", output_tokens);
    cJSON_AddTrueToObject(body, "stream");
    cJSON_AddTrueToObject(cJSON_AddObjectToObject(body, "stream_options"), "include_usage");
    /* Given a random prompt, a model may stop at once. */
    if (settings->options->ignore_end_tokens || !settings->options->dataset_path)
        cJSON_AddTrueToObject(body, "ignore_eos");
    for (const cJSON *member = settings->body->child; member; member = member->next) {
        cJSON_DeleteItemFromObjectCaseSensitive(body, member->string);
        if (!cJSON_IsNull(member))
            cJSON_AddItemToObject(body, member->string, cJSON_Duplicate(member, true));
    }
    json_write_value(out, body);
    cJSON_Delete(body);
}

void workload_fill(const struct workload *workload, int32_t phase, struct run *run)
{
    for (size_t i = 0; i < run->count; i++) {
        int32_t output_tokens;
        cJSON *prompt = workload->dataset.count
                            ? take_row(workload, phase, i, &output_tokens)
                            : make_random_prompt(workload, phase, i, &run->requests[i], &output_tokens);
        write_body(workload, model_of(workload, i), prompt, output_tokens, &run->requests[i].body);
    }
}
