/* Turns texts, ids, pairs and messages into prompts that fit the model. Each prompt records how many tokens
 * were truncated. */
#include <stdlib.h>

#include "base/log.h"
#include "coordinator/api/openai_chat.h"
#include "coordinator/api/pooled/pooled.h"
#include "coordinator/api/prompt.h"

#define MAX_OUTPUT_VALUES (1 << 26)
/* An instruction or a query is repeated for every text, so a small request could ask for much work. */
#define MAX_RENDERED_BYTES (32 * MIB)

static const struct served_model *model_of(const struct pooled_inference *self)
{
    return self->inference.request.model;
}

static struct prompt *add_prompt(struct pooled_inference *self, struct error *error)
{
    struct request *request = &self->inference.request;
    int32_t most = request->model->options.limits.inputs;
    if (request->prompts.count >= (size_t)most) {
        error_format(error, "a request takes at most %d inputs; send several, or raise --max-inputs", most);
        return NULL;
    }
    ARRAY_PUSH(&request->prompts, (struct prompt){0});
    return &request->prompts.items[request->prompts.count - 1];
}

static bool count_bytes(struct pooled_inference *self, const char *text, struct error *error)
{
    self->rendered_bytes += text ? strlen(text) : 0;
    return self->rendered_bytes <= MAX_RENDERED_BYTES ||
           FAIL(error,
                "with the instruction or query before each, the texts take over %s; send several requests",
                size_text(MAX_RENDERED_BYTES).text);
}

/* `by_habit` is whether the model's own library would have truncated this input. */
static bool allow_cut(const struct pooled_inference *self, const struct prompt *prompt, bool by_habit,
                      struct error *error)
{
    return prompt->dropped == 0 || self->cutting == CUT_ALWAYS ||
           (self->cutting == CUT_AS_THE_LIBRARY && by_habit) ||
           FAIL(error,
                "it has %zu tokens; " PROMPT_CONTEXT_IS " %d tokens; shorten it, or send "
                "truncate_prompt_tokens",
                prompt->tokens.count + prompt->dropped, self->limit);
}

/* Removes the tokens that are over the limit, and keeps the last `ending` tokens in any case. */
static void cut(const struct pooled_inference *self, struct prompt *prompt, size_t ending)
{
    struct token_list *tokens = &prompt->tokens;
    size_t limit = (size_t)self->limit;
    if (tokens->count <= limit)
        return;
    ending = self->cuts_left ? limit : MIN(ending, limit);
    memmove(tokens->items + limit - ending, tokens->items + tokens->count - ending,
            ending * sizeof *tokens->items);
    prompt->dropped = tokens->count - limit;
    tokens->count = limit;
    tokens->items = memory_resize(tokens->items, tokens->capacity = limit, sizeof *tokens->items);
}

static bool encode(struct pooled_inference *self, const char *prefix, const char *text,
                   bool add_special_tokens, struct token_list *out, struct error *error)
{
    if (!count_bytes(self, prefix, error))
        return false;
    struct buffer bytes = {0};
    json_unpack_text(&bytes, prefix ? prefix : "");
    json_unpack_text(&bytes, text);
    bool ok = prompt_from_bytes(model_of(self), &bytes, add_special_tokens, out, error);
    buffer_free(&bytes);
    return ok;
}

static struct prompt *add_framed(struct pooled_inference *self, const struct token_list *first,
                                 const struct token_list *second, struct error *error)
{
    const struct served_model *model = model_of(self);
    struct framing framing = {(size_t)self->limit, self->cuts_left, self->add_special_tokens};
    struct framed framed;
    struct prompt *prompt = add_prompt(self, error);
    if (!prompt || !tokenizer_frame(model->tokenizer, first, second, framing, &framed, error))
        return NULL;
    prompt->tokens = framed.tokens;
    prompt->dropped = framed.dropped;
    if (model->settings->gives_token_types && framed.second_type_from < framed.tokens.count)
        prompt->pooling.second_type_from = (int32_t)framed.second_type_from;
    bool ok = prompt_check_tokens(model, &prompt->tokens, error) &&
              allow_cut(self, prompt, second || model->task.kind == TASK_EMBED, error);
    return ok ? prompt : NULL;
}

/* sentence-transformers counts the instruction's tokens alone, without a special token at its end. */
static bool skip_instruction(struct pooled_inference *self, struct prompt *prompt, struct error *error)
{
    struct token_list tokens = {0};
    if (!model_of(self)->settings->skips_prompt || !self->instruction || !*self->instruction)
        return true;
    bool ok = encode(self, NULL, self->instruction, self->add_special_tokens, &tokens, error);
    if (tokens.count > 0 && prompt->tokens.count > 0) {
        size_t count =
            tokens.count - tokenizer_is_special(model_of(self)->tokenizer, tokens.items[tokens.count - 1]);
        prompt->pooling.skipped = (int32_t)MIN(count, prompt->tokens.count - 1);
    }
    free(tokens.items);
    return ok;
}

/* The client's messages and instruction must all reach the model. Messages that the server built (`own`) are
 * rendered as the library would. */
static bool render(const struct pooled_inference *self, cJSON *body, bool own, struct prompt *prompt,
                   struct error *error)
{
    return own && !self->instruction_given
               ? openai_chat_tokenize_own(model_of(self), body, &prompt->tokens, error)
               : openai_chat_tokenize(model_of(self), body, &prompt->tokens, &prompt->images, error);
}

/* How many tokens the template puts after the last message, found as the common suffix of two renderings. */
static bool measure_ending(const struct pooled_inference *self, cJSON *body, bool own, size_t *ending,
                           struct error *error)
{
    static const char *const fillers[] = {"a", "7"};
    struct token_list tokens[2] = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(fillers); i++) {
        cJSON *last = json_get(body, "messages")->child->prev;
        CHECK(cJSON_SetValuestring(json_get(last, "content"), fillers[i]));
        struct prompt rendered = {0};
        ok = render(self, body, own, &rendered, error);
        tokens[i] = rendered.tokens;
    }
    *ending = 0;
    while (*ending < MIN(tokens[0].count, tokens[1].count) &&
           tokens[0].items[tokens[0].count - 1 - *ending] == tokens[1].items[tokens[1].count - 1 - *ending])
        ++*ending;
    free(tokens[0].items);
    free(tokens[1].items);
    return ok;
}

/* The answer is read at the template's end, so truncation spares that end. This overwrites the last
 * message. */
static bool add_rendered(struct pooled_inference *self, cJSON *body, bool own, bool by_habit,
                         struct error *error)
{
    struct prompt *prompt = add_prompt(self, error);
    size_t ending = 0;
    if (!prompt || !render(self, body, own, prompt, error) ||
        (prompt->tokens.count > (size_t)self->limit && !measure_ending(self, body, own, &ending, error)))
        return false;
    cut(self, prompt, ending);
    return allow_cut(self, prompt, by_habit, error);
}

static void add_message(cJSON *messages, const char *role, const char *content)
{
    cJSON *message = cJSON_CreateObject();
    CHECK(cJSON_AddStringToObject(message, "role", role) &&
          cJSON_AddStringToObject(message, "content", content) && cJSON_AddItemToArray(messages, message));
}

/* As sentence-transformers has it: the instruction is a system message. `document` may be NULL. */
static bool add_as_messages(struct pooled_inference *self, const char *text, const char *document,
                            struct error *error)
{
    if (!count_bytes(self, self->instruction, error) || (document && !count_bytes(self, text, error)))
        return false;
    const cJSON *variables = model_of(self)->settings->template_variables;
    cJSON *body = cJSON_CreateObject();
    cJSON *messages = cJSON_AddArrayToObject(body, "messages");
    if (self->instruction && *self->instruction)
        add_message(messages, "system", self->instruction);
    add_message(messages, document ? "query" : "user", text);
    if (document)
        add_message(messages, "document", document);
    json_merge(cJSON_AddObjectToObject(body, "chat_template_kwargs"), variables);
    json_merge(json_get(body, "chat_template_kwargs"), self->template_variables);
    CHECK(cJSON_AddBoolToObject(body, "add_generation_prompt",
                                cJSON_IsTrue(json_get(variables, "add_generation_prompt"))));
    bool ok = add_rendered(self, body, true, document || model_of(self)->task.kind == TASK_EMBED, error);
    cJSON_Delete(body);
    return ok;
}

bool pooled_add_text(struct pooled_inference *self, const char *text, struct error *error)
{
    if (model_of(self)->settings->texts_use_template)
        return add_as_messages(self, text, NULL, error);
    struct token_list tokens = {0};
    bool ok = encode(self, self->instruction, text, false, &tokens, error);
    struct prompt *prompt = ok ? add_framed(self, &tokens, NULL, error) : NULL;
    free(tokens.items);
    return prompt && skip_instruction(self, prompt, error);
}

/* `query_tokens` are those of `query` unless they are empty; the caller frees them. */
static bool add_pair(struct pooled_inference *self, const char *query, struct token_list *query_tokens,
                     const char *document, struct error *error)
{
    if (model_of(self)->settings->pairs_use_template)
        return add_as_messages(self, query, document, error);
    struct token_list tokens = {0};
    bool ok =
        (query_tokens->count > 0 || (count_bytes(self, query, error) &&
                                     encode(self, self->instruction, query, false, query_tokens, error))) &&
        encode(self, NULL, document, false, &tokens, error) && add_framed(self, query_tokens, &tokens, error);
    free(tokens.items);
    return ok;
}

/* An encoder needs the special tokens that its tokenizer puts around a text, and so does a decoder that is
 * pooled at a closing one. Ids that lack them most likely come from another tokenizer. */
static bool check_framing(const struct pooled_inference *self, const struct token_list *ids,
                          struct error *error)
{
    const struct served_model *model = model_of(self);
    if (!model->tokenizer || !self->add_special_tokens || model->settings->texts_use_template)
        return true;
    int32_t text = -1;
    struct framed framed;
    if (!tokenizer_frame(model->tokenizer, &(struct token_list){.items = &text, .count = 1}, NULL,
                         (struct framing){.limit = SIZE_MAX, .add_special_tokens = true}, &framed, error))
        return false;
    const struct token_list *frame = &framed.tokens;
    size_t before = 0;
    while (frame->items[before] != text)
        before++;
    size_t after = frame->count - before - 1;
    bool ok = (after == 0 && !model->settings->is_encoder) ||
              (ids->count >= before + after && memcmp(ids->items, frame->items, before * sizeof text) == 0 &&
               memcmp(ids->items + ids->count - after, frame->items + before + 1, after * sizeof text) == 0);
    if (!ok) {
        struct buffer form = {0};
        for (size_t i = 0; i < before; i++)
            buffer_printf(&form, "%d, ", frame->items[i]);
        buffer_append_string(&form, "...");
        for (size_t i = before + 1; i < frame->count; i++)
            buffer_printf(&form, ", %d", frame->items[i]);
        error_format(error,
                     "these ids lack this model's special tokens, with which an input is [%s]; add those, or "
                     "set add_special_tokens to false to use the ids as they are",
                     form.data);
        buffer_free(&form);
    }
    free(framed.tokens.items);
    return ok;
}

static bool add_ids(struct pooled_inference *self, const cJSON *list, struct error *error)
{
    if (self->instruction_given)
        return FAIL(error, "token ids are taken as they are, so no instruction or prompt can go before them");
    struct prompt *prompt = add_prompt(self, error);
    if (!prompt)
        return false;
    if (!prompt_from_ids(model_of(self), list, "ids", &prompt->tokens, error) ||
        !check_framing(self, &prompt->tokens, error)) {
        if (model_of(self)->task.kind == TASK_EMBED)
            error_format(
                error,
                "%s. If they come from another tokenizer, send text: with LangChain's OpenAIEmbeddings, "
                "pass check_embedding_ctx_length=False",
                error->message);
        return false;
    }
    cut(self, prompt, 0);
    return allow_cut(self, prompt, false, error);
}

static bool add_input(struct pooled_inference *self, const cJSON *item, struct error *error)
{
    if (cJSON_IsString(item))
        return pooled_add_text(self, item->valuestring, error);
    if (!cJSON_IsArray(item) || !item->child)
        return FAIL(error, "it must be a string or a list of token ids, and no list may be empty");
    if (!cJSON_IsString(item->child))
        return add_ids(self, item, error);
    const cJSON *second = item->child->next;
    if (!cJSON_IsString(second) || second->next || model_of(self)->task.kind == TASK_EMBED)
        return FAIL(error, "a list of strings inside the list is a pair: two texts, for a model with a head");
    struct token_list first = {0};
    bool ok = add_pair(self, item->child->valuestring, &first, second->valuestring, error);
    free(first.items);
    return ok;
}

static bool name_input(const cJSON *field, bool is_list, size_t index, struct error *error)
{
    if (is_list)
        error_prefix(error, "%s[%zu]", field->string, index);
    else
        error_prefix(error, "%s", field->string);
    return false;
}

bool pooled_add_inputs(struct pooled_inference *self, const cJSON *inputs, struct error *error)
{
    bool several = cJSON_IsArray(inputs) && inputs->child && !cJSON_IsNumber(inputs->child);
    size_t index = 0;
    self->single = !several;
    for (const cJSON *item = several ? inputs->child : inputs; item; item = several ? item->next : NULL) {
        if (!add_input(self, item, error))
            return name_input(inputs, several, index, error);
        index++;
    }
    return true;
}

bool pooled_add_chat(struct pooled_inference *self, cJSON *body, bool templated, struct error *error)
{
    if (templated)
        return (!self->instruction_given ||
                FAIL(error, "messages take no instruction or prompt; put it in a system message")) &&
               add_rendered(self, body, false, false, error);
    cJSON *messages = json_get(body, "messages");
    if (!openai_chat_prepare_messages(self->inference.request.model, messages, error))
        return false;
    struct buffer text = {0};
    for (const cJSON *message = messages->child; message; message = message->next)
        if (*json_get_string(message, "content"))
            buffer_printf(&text, "%s%s", text.length ? " " : "", json_get_string(message, "content"));
    bool ok = pooled_add_text(self, buffer_text(&text), error);
    buffer_free(&text);
    return ok;
}

static const cJSON *first_text(const cJSON *texts)
{
    return cJSON_IsArray(texts) ? texts->child : texts;
}

static const cJSON *next_text(const cJSON *texts, const cJSON *text)
{
    return cJSON_IsArray(texts) ? text->next : NULL;
}

/* Returns 0, with the error set, unless `texts` is a string or a list of strings. */
static int32_t count_texts(const cJSON *texts, struct error *error)
{
    const char *name = texts->string;
    int32_t count = 0;
    const cJSON *text = first_text(texts);
    for (; cJSON_IsString(text); text = next_text(texts, text))
        count++;
    if (text || count == 0)
        error_format(error, "%s must be a string, or a list of strings that is not empty", name);
    return text ? 0 : count;
}

static bool add_texts(struct pooled_inference *self, const cJSON *texts, struct error *error)
{
    size_t index = 0;
    for (const cJSON *text = first_text(texts); text; text = next_text(texts, text), index++)
        if (!pooled_add_text(self, text->valuestring, error))
            return name_input(texts, cJSON_IsArray(texts), index, error);
    return true;
}

/* A request's instruction applies only to the queries. */
static bool add_both_sides(struct pooled_inference *self, const cJSON *queries, const cJSON *documents,
                           struct error *error)
{
    const struct task_settings *settings = model_of(self)->settings;
    if (!self->instruction_given)
        self->instruction = task_settings_prompt(settings, "query");
    if (!add_texts(self, queries, error))
        return false;
    self->instruction = task_settings_prompt(settings, "document");
    return add_texts(self, documents, error);
}

static bool add_each_pair(struct pooled_inference *self, const cJSON *queries, const cJSON *documents,
                          struct error *error)
{
    struct token_list query_tokens = {0};
    const cJSON *query = first_text(queries);
    const cJSON *document = first_text(documents);
    size_t index = 0;
    while (document && add_pair(self, query->valuestring, &query_tokens, document->valuestring, error)) {
        if (next_text(queries, query)) {
            query = query->next;
            query_tokens.count = 0;
        }
        document = next_text(documents, document);
        index++;
    }
    free(query_tokens.items);
    return !document || name_input(documents, cJSON_IsArray(documents), index, error);
}

bool pooled_add_pairs(struct pooled_inference *self, const cJSON *queries, const cJSON *documents,
                      struct error *error)
{
    struct request *request = &self->inference.request;
    int32_t query_count = count_texts(queries, error);
    self->pair_count = query_count ? count_texts(documents, error) : 0;
    self->squash = SQUASH_SIGMOID;
    if (self->pair_count == 0)
        return false;
    if (query_count > 1 && query_count != self->pair_count)
        return FAIL(error, "%s has %d texts and %s has %d; send one of the first, or as many of each",
                    queries->string, query_count, documents->string, self->pair_count);
    if (!(request->model->task.kind == TASK_EMBED ? add_both_sides : add_each_pair)(self, queries, documents,
                                                                                    error))
        return false;
    struct prompt *prompt = request->prompts.items + request->prompts.count - self->pair_count;
    for (const cJSON *text = first_text(documents); request->echo && text; text = next_text(documents, text))
        json_unpack_text(&prompt++->text, text->valuestring);
    return true;
}

static bool choose_positions(const struct served_model *model, struct prompt *prompt, struct error *error)
{
    const struct task_settings *settings = model->settings;
    for (size_t i = 0; i < prompt->tokens.count; i++)
        if (!settings->scores_steps || prompt->tokens.items[i] == settings->step_token)
            ARRAY_PUSH(&prompt->positions, (int32_t)i);
    prompt->pooling.positions = prompt->positions.items;
    prompt->pooling.position_count = (int32_t)prompt->positions.count;
    if (prompt->positions.count > 0)
        return true;
    struct buffer name = {0};
    prompt_token_to_text(model, settings->step_token, &name);
    error_format(error, "it has no step to score; end each step with token %d, %.60s", settings->step_token,
                 buffer_text(&name));
    buffer_free(&name);
    return false;
}

bool pooled_complete(struct pooled_inference *self, struct error *error)
{
    struct request *request = &self->inference.request;
    const struct served_model *model = request->model;
    size_t values = 0;
    for (size_t i = 0; i < request->prompts.count; i++) {
        struct prompt *prompt = &request->prompts.items[i];
        if (!(prompt->tokens.count > 0 ||
              FAIL(error, "it is empty once tokenized; it needs at least one token")) ||
            (task_takes_positions(&model->task) && !choose_positions(model, prompt, error))) {
            error_prefix(error, "input %zu", i);
            return false;
        }
        values += MAX(prompt->positions.count, 1) * (size_t)model->task.outputs;
    }
    request->candidates = 1;
    request->generation.stops = &request->stops;
    request->generation.sampling = (struct sampling){.top_p = 1, .logprobs = SAMPLING_NO_LOGPROBS};
    return values <= MAX_OUTPUT_VALUES ||
           FAIL(error, "the reply would have over %d numbers; send several requests", MAX_OUTPUT_VALUES);
}
