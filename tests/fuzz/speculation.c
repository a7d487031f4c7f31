/* The input is the value of --speculative-config. What is accepted is within the scheduler's limits. */
#include "coordinator/speculative_config.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(const char *data, size_t size)
{
    struct buffer text = {0};
    buffer_append(&text, data, size);
    struct speculative_config config;
    struct error error;
    if (speculative_config_read(&config, buffer_text(&text), &error)) {
        CHECK(config.options.depth >= 0 && config.options.depth <= SAMPLING_MAX_PROPOSALS);
        CHECK(config.options.least_match >= 1 && config.options.least_match <= LOOKUP_LONGEST_MATCH);
        CHECK(config.method == METHOD_LOOKUP || config.method == METHOD_MTP || config.model ||
              config.subfolder);
    }
    speculative_config_free(&config);
    buffer_free(&text);
}
