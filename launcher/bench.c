#include "launcher/bench.h"

#include <stdlib.h>

#include "base/log.h"
#include "launcher/own_server.h"

/* `options` is a copy, because the benchmark and its server each fill in options for the other. */
static bool run(struct options *options, struct error *error)
{
    if (options->coordinator.served_names.count)
        options->bench.model = options->coordinator.served_names.items[0];
    options->bench.tokenizer = options->coordinator.tokenizer;
    bool own_server = options->coordinator.model;
    if (own_server && options->coordinator.http.keys.count)
        options->bench.key = options->coordinator.http.keys.items[0];
    if (own_server && !own_server_choose_port(options->bench.host, &options->bench.port, error))
        return false;
    options->coordinator.host = options->bench.host;
    options->coordinator.port = options->bench.port;
    struct own_server server = {-1, -1};
    struct bench *benchmark = bench_create(&options->bench, error);
    bool ok = benchmark && (!own_server || own_server_start(options, &server, error)) &&
              bench_run(benchmark, server.exit_descriptor, error);
    if (server.pid > 0)
        own_server_stop(&server);
    if (benchmark)
        bench_destroy(benchmark);
    return ok;
}

int bench(const struct options *options)
{
    struct options completed = *options;
    struct error error;
    if (run(&completed, &error))
        return EXIT_SUCCESS;
    log_error("%s", error.message);
    return EXIT_FAILURE;
}
