/* The flags that control the log and the traces. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct telemetry_options {
    bool no_request_lines;
    bool logs_prompts;
    int32_t prompt_characters; /* of a prompt to log; -1 leaves it to `logs_prompts` */
    bool no_summaries;
    double summary_seconds;
    const char *traces_endpoint; /* may be NULL */
    const char *description;     /* no flag: the JSON that /cluster gives as `server` */
};
