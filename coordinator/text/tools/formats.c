#include "coordinator/text/tools/formats.h"

#define OBJECT(arguments_key) "{\"name\": \"" HOLE_NAME "\", \"" arguments_key "\": "

#define FUNCTION_TAGS(wrapper, line)                                                                  \
    .style = ARGUMENTS_TAGGED, .head = "<" wrapper ">\n<function=" HOLE_NAME ">\n",                   \
    .tail = "</function>\n</" wrapper ">", .separator = "\n", .key = "<parameter=" HOLE_KEY ">" line, \
    .value_end = line "</parameter>\n"

#define GLM(line)                                                                            \
    .style = ARGUMENTS_TAGGED, .head = "<tool_call>" HOLE_NAME line, .tail = "</tool_call>", \
    .separator = "" line, .key = "<arg_key>" HOLE_KEY "</arg_key>" line "<arg_value>",       \
    .value_end = "</arg_value>" line

#define DEEPSEEK_SECTION \
    .style = ARGUMENTS_JSON, .opener = "<｜tool▁calls▁begin｜>", .closer = "<｜tool▁calls▁end｜>"

#define DSML(section)                                                                                   \
    .style = ARGUMENTS_TAGGED, .opener = "<｜DSML｜" section ">\n", .closer = "</｜DSML｜" section ">", \
    .head = "<｜DSML｜invoke name=\"" HOLE_NAME "\">\n", .tail = "</｜DSML｜invoke>\n",                 \
    .key = "<｜DSML｜parameter name=\"" HOLE_KEY "\" string=\"false\">",                                \
    .string_key = "<｜DSML｜parameter name=\"" HOLE_KEY "\" string=\"true\">",                          \
    .value_end = "</｜DSML｜parameter>\n"

#define PYTHON                                                                                               \
    .style = ARGUMENTS_LITERALS, .head = HOLE_NAME "(", .tail = ")", .separator = ", ", .key = HOLE_KEY "=", \
    .comma = ", "

#define HARMONY_NEXT "<|end|><|start|>assistant"
#define HARMONY_RECIPIENT " to=functions." HOLE_NAME

/* A template that renders no calls gets the first row whose marker it has, so a row comes before any whose
 * marker its templates would also contain. */
const struct known_calls known_calls[] = {
    {"seed_oss", "<seed:tool_call>", false, {FUNCTION_TAGS("seed:tool_call", "")}},
    {"qwen3_coder",
     "<parameter=",
     true,
     {FUNCTION_TAGS("tool_call", "\n"), .other_heads = {"<function=" HOLE_NAME ">"}}},
    {"glm45", "<arg_key>", false, {GLM("\n")}},
    {"glm47", NULL, false, {GLM("")}},
    {"granite",
     "<|tool_call|>",
     false,
     {.opener = "<|tool_call|>[",
      .head = OBJECT("arguments"),
      .tail = "}",
      .separator = ", ",
      .closer = "]",
      .other_heads = {"<tool_call>[{"}}},
    {"hermes",
     "<tool_call>",
     true,
     {.head = "<tool_call>\n" OBJECT("arguments"), .tail = "}\n</tool_call>", .separator = "\n"}},
    {"llama3_json",
     NULL,
     true,
     {.head = OBJECT("parameters"), .tail = "}", .separator = "; ", .lead = "<|python_tag|>"}},
    {"mistral",
     NULL,
     true,
     {.ids = IDS_SHORT,
      .opener = "[TOOL_CALLS] [",
      .head = OBJECT("arguments"),
      .tail = "}",
      .separator = ", ",
      .closer = "]"}},
    {"mistral",
     "[ARGS]",
     true,
     {.style = ARGUMENTS_JSON,
      .ids = IDS_SHORT,
      .head = "[TOOL_CALLS]" HOLE_NAME "[ARGS]",
      .other_heads = {"[TOOL_CALLS]" HOLE_NAME "[CALL_ID]" HOLE_ID "[ARGS]", "[TOOL_CALLS]" HOLE_NAME}}},
    {"minimax",
     NULL,
     false,
     {.opener = "<tool_calls>\n", .head = OBJECT("arguments"), .tail = "}\n", .closer = "</tool_calls>"}},
    {"minimax_m2",
     "<minimax:tool_call>",
     false,
     {.style = ARGUMENTS_TAGGED,
      .opener = "<minimax:tool_call>\n",
      .head = "<invoke name=\"" HOLE_NAME "\">\n",
      .tail = "</invoke>\n",
      .closer = "</minimax:tool_call>",
      .key = "<parameter name=\"" HOLE_KEY "\">",
      .value_end = "</parameter>\n"}},
    {"kimi_k2",
     "<|tool_calls_section_begin|>",
     true,
     {.style = ARGUMENTS_JSON,
      .ids = IDS_NAMED,
      .opener = "<|tool_calls_section_begin|>",
      .head = "<|tool_call_begin|>functions." HOLE_NAME ":" HOLE_INDEX "<|tool_call_argument_begin|>",
      .tail = "<|tool_call_end|>",
      .closer = "<|tool_calls_section_end|>"}},
    {"deepseek_v3",
     "<｜tool▁calls▁begin｜>",
     false,
     {DEEPSEEK_SECTION, .head = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>" HOLE_NAME "\n```json\n",
      .tail = "\n```<｜tool▁call▁end｜>", .separator = "\n"}},
    {"deepseek_v31",
     NULL,
     false,
     {DEEPSEEK_SECTION, .head = "<｜tool▁call▁begin｜>" HOLE_NAME "<｜tool▁sep｜>",
      .tail = "<｜tool▁call▁end｜>"}},
    {"deepseek_v32", NULL, false, {DSML("function_calls")}},
    {"deepseek_v4", NULL, false, {DSML("tool_calls")}},
    {"openai",
     NULL,
     true,
     {.style = ARGUMENTS_JSON,
      .head = "<|channel|>commentary" HARMONY_RECIPIENT " <|constrain|>json<|message|>",
      .separator = HARMONY_NEXT,
      .trail = "<|call|>",
      .other_heads = {HARMONY_RECIPIENT HOLE_ANY "<|message|>",
                      "<|channel|>commentary" HARMONY_RECIPIENT HOLE_ANY "<|message|>",
                      "<|channel|>analysis" HARMONY_RECIPIENT HOLE_ANY "<|message|>"}}},
    {"gemma4",
     NULL,
     true,
     {.style = ARGUMENTS_LITERALS,
      .head = "<|tool_call>call:" HOLE_NAME "{",
      .tail = "}<tool_call|>",
      .key = HOLE_KEY ":",
      .comma = ",",
      .quote = "<|\"|>",
      .trail = "<|tool_response>"}},
    {"lfm2",
     "<|tool_call_start|>",
     false,
     {PYTHON, .opener = "<|tool_call_start|>[", .closer = "]<|tool_call_end|>"}},
    {"pythonic",
     NULL,
     true,
     {PYTHON, .opener = "[", .closer = "]", .lead = "<|python_start|>", .trail = "<|python_end|>"}},
    {0},
};

const struct known_reasoning known_reasoning[] = {
    {"qwen3", .marks = {"<think>", "</think>"}},
    {"openai_gptoss", .marks = {"<|channel|>analysis<|message|>", HARMONY_NEXT},
     .text = {.opener = "<|channel|>final<|message|>",
              .closer = "<|end|>",
              .before_calls = HARMONY_NEXT,
              .other_opener = "<|channel|>" HOLE_TYPE "<|message|>"}},
    {"gemma4", .marks = {"<|channel>thought", "<channel|>"}},
    {"mistral", .marks = {"[THINK]", "[/THINK]"}},
    {"granite", .marks = {"Here is my thought process:", "Here is my response:"}},
    {"seed_oss", .marks = {"<seed:think>", "</seed:think>"}},
    {0},
};

bool call_format_tag(const struct call_format *format, char tag[PATTERN_BYTES])
{
    return pattern_first_tag(format->opener, tag) || pattern_first_tag(format->head, tag);
}

const struct call_format *call_format_named(const char *name)
{
    const struct known_calls *row = known_calls;
    while (row->name && strcmp(row->name, name) != 0)
        row++;
    return row->name ? &row->format : NULL;
}

const struct call_format *reply_format_calls_to_write(const struct reply_format *format)
{
    return reply_format_calls(format) ? &format->calls : call_format_named("llama3_json");
}

bool format_is_chosen(const char *names, int32_t choice, const char *name)
{
    while (choice-- > 0)
        names = strchr(names, '|') + 1;
    size_t length = strcspn(names, "|=");
    return length == strlen(name) && strncmp(names, name, length) == 0;
}
