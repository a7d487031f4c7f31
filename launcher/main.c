/* The `trireme` command: picks a subcommand, parses its flags and runs it. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/log_format.h"
#include "base/memory.h"
#include "hub/base.h"
#include "launcher/batch.h"
#include "launcher/bench.h"
#include "launcher/config_file.h"
#include "launcher/doctor.h"
#include "launcher/keys.h"
#include "launcher/mpirun.h"
#include "launcher/nodes/agent.h"
#include "launcher/plan.h"
#include "launcher/serve.h"

#define EXIT_USAGE 2
#define RANK_0_SECONDS 5

static int pull(const struct options *options)
{
    struct error error;
    char *folder = hub_resolve_base(options->coordinator.model, options->coordinator.revision,
                                    HUB_CONFIG | HUB_TOKENIZER | HUB_WEIGHTS | HUB_REFRESH, NULL, &error);
    if (!folder) {
        log_error("%s", error.message);
        return EXIT_FAILURE;
    }
    puts(folder);
    free(folder);
    return EXIT_SUCCESS;
}

static const struct subcommand {
    const char *name;
    enum command command;
    int (*run)(const struct options *options);
    const char *operands;
    const char *summary;
} subcommands[] = {
    {"serve", COMMAND_SERVE, serve, "MODEL [flags]",
     "Serve a Hugging Face folder or hub id over HTTP. Also runs under mpirun."},
    {"bench", COMMAND_BENCH, bench, "[MODEL] [flags]",
     "Measure any OpenAI-compatible server. Given MODEL, start one, with the flags of serve."},
    {"run-batch", COMMAND_BATCH, batch_run, "MODEL -i INPUT -o OUTPUT [flags]",
     "Answer a file of requests in order, with the flags of serve. Resumes after an interruption."},
    {"plan", COMMAND_PLAN, plan_command, "MODEL [flags]",
     "Estimate each layout's memory and speed from the model's config, and recommend one."},
    {"doctor", COMMAND_DOCTOR, doctor, "[flags]",
     "Show each rank's host and versions, check its GPU, and time the all-reduce. Also runs under mpirun."},
    {"pull", COMMAND_PULL, pull, "MODEL [flags]",
     "Download a hub model into the Hugging Face cache, and print its folder."},
    {"coordinator", COMMAND_COORDINATOR, serve_as_coordinator, "MODEL --link-listen HOST:PORT [flags]",
     "Serve HTTP, with each group of shards that joins as a replica."},
    {"shard", COMMAND_SHARD, serve_as_shard, "[MODEL] --coordinator HOST:PORT",
     "Under mpirun, be one shard of a group. The coordinator sets all other options."},
};

static void print_overview(FILE *out)
{
    fputs("Usage: trireme COMMAND [arguments]\n\n", out);
    for (size_t i = 0; i < COUNT_OF(subcommands); i++)
        fprintf(out, "  %-13s%s\n", subcommands[i].name, subcommands[i].summary);
    fputs("\n`trireme COMMAND --help` lists a command's flags, and `trireme --version` gives the version.\n",
          out);
}

static bool asks_for_help(const char *argument)
{
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
}

/* Under mpirun all ranks usually find the same error, and rank 0's exit ends the others before they print it.
 * A rank that is still alive has an error of its own, such as a config file that its host lacks. */
static int refuse(const struct error *error)
{
    int32_t rank;
    int32_t ranks;
    if (mpirun_find_rank(&rank, &ranks) && rank > 0) {
        sleep(RANK_0_SECONDS);
        log_error("rank %d: %s", rank, error->message);
    } else {
        log_error("%s", error->message);
    }
    return EXIT_USAGE;
}

/* The command line names the config file and wins over it, so it is read before and after. */
static bool parse(struct option_table table, int count, char **arguments, struct options *options,
                  struct error *error)
{
    const char **model = &options->coordinator.model;
    if (!option_parse(table, count, arguments, options, model, error))
        return false;
    const char *path = options->config;
    if (!path)
        return true;
    *options = (struct options){0};
    option_set_defaults(table, options);
    if (!config_file_apply(table, path, options, error))
        return false;
    const char *file_model = *model;
    *model = NULL;
    bool ok = option_take_arguments(table, count, arguments, options, model, error);
    *model = *model ? *model : file_model;
    return ok;
}

/* A pod's variables count only for a server that nothing else tells where its shards are. */
static bool complete_nodes(enum command command, struct options *options, struct error *error)
{
    int32_t rank;
    int32_t ranks;
    bool has_other_way = options->hostfile || options->link_listen;
    struct node_options *nodes = &options->nodes;
    if (!node_options_complete(
            nodes, command == COMMAND_SERVE && !has_other_way && !mpirun_find_rank(&rank, &ranks), error))
        return false;
    if (nodes->count > 1 && (has_other_way || getenv("OMPI_COMM_WORLD_RANK")))
        return FAIL(error, "--nnodes is one way to reach other hosts, and %s another; use only one",
                    options->hostfile      ? "--hostfile"
                    : options->link_listen ? "--link-listen"
                                           : "mpirun");
    return nodes->rank == 0 || command == COMMAND_SERVE ||
           FAIL(error, "only node 0 can run this command; the others run `trireme serve`");
}

static bool is_set_to_one(const char *variable)
{
    const char *value = getenv(variable);
    return value && strcmp(value, "1") == 0;
}

/* Trainers start vLLM with both. The second alone opens nothing, since it lets any client name any folder. */
static void take_trainer_variables(struct api_options *api)
{
    api->admin_routes |= is_set_to_one("VLLM_SERVER_DEV_MODE");
    api->runtime_adapters |= api->admin_routes && is_set_to_one("VLLM_ALLOW_RUNTIME_LORA_UPDATING");
}

static int run(const struct subcommand *subcommand, int count, char **arguments)
{
    bool benchmarks = subcommand->command == COMMAND_BENCH;
    struct option_table table = benchmarks                             ? bench_option_table()
                                : subcommand->command == COMMAND_PLAN  ? plan_option_table()
                                : subcommand->command == COMMAND_BATCH ? batch_option_table()
                                                                       : options_for(subcommand->command);
    /* vLLM's spelling is `bench serve`. */
    if (benchmarks && count > 0 && strcmp(arguments[0], "serve") == 0)
        count--, arguments++;
    for (int i = 0; i < count; i++) {
        bool all = strcmp(arguments[i], "--help=all") == 0;
        if (all || asks_for_help(arguments[i])) {
            printf("Usage: trireme %s %s\n\n%s\n", subcommand->name, subcommand->operands,
                   subcommand->summary);
            option_print_help(table, all, stdout);
            return EXIT_SUCCESS;
        }
    }
    struct options options = {0};
    struct error error;
    bool is_parsed = parse(table, count, arguments, &options, &error);
    /* A flag that stands before a wrong one has counted, so that error is in the right form too. */
    if (!log_format_choose(MAX(options.log_format, LOG_AUTO), &error))
        return refuse(&error);
    if (!is_parsed) {
        if (subcommand->command == COMMAND_SHARD)
            error_format(&error, "%s; the flags of serve go to the coordinator", error.message);
        return refuse(&error);
    }
    bool is_only_client = benchmarks && !options.coordinator.model;
    if (!is_only_client && !complete_nodes(subcommand->command, &options, &error))
        return refuse(&error);
    bool has_keys =
        subcommand->command & (COMMAND_SERVE | COMMAND_COORDINATOR | COMMAND_BENCH | COMMAND_BATCH);
    /* The hosts of other ranks need not have the key, and a benchmark without a model is only a client. */
    int32_t rank = 0;
    int32_t ranks;
    mpirun_find_rank(&rank, &ranks);
    bool serves = (options.nodes.count > 1 ? options.nodes.rank : rank) == 0 && !is_only_client;
    if (has_keys && !keys_take(&options, serves, &error))
        return refuse(&error);
    if (subcommand->command & (COMMAND_SERVE | COMMAND_COORDINATOR))
        take_trainer_variables(&options.coordinator.api);
    if (options.download_folder)
        setenv("HF_HUB_CACHE", options.download_folder, 1); /* which the shards inherit */
    if (benchmarks)
        return bench_check_flags(&options, &error) ? subcommand->run(&options) : refuse(&error);
    if (subcommand->command == COMMAND_DOCTOR) {
        error_format(&error, "doctor takes no model; usage: trireme doctor %s", subcommand->operands);
        return options.coordinator.model ? refuse(&error) : subcommand->run(&options);
    }
    bool coordinates = subcommand->command == COMMAND_COORDINATOR;
    if (coordinates && options.hostfile) {
        error_format(
            &error,
            "a coordinator starts no shards; give --hostfile to their mpirun, or use `trireme serve`");
        return refuse(&error);
    }
    if (!(subcommand->command == COMMAND_SHARD ? options.link_address : options.coordinator.model) ||
        (coordinates && !options.link_listen) ||
        (subcommand->command == COMMAND_BATCH && !(options.batch.input && options.batch.output))) {
        error_format(&error, "an argument is missing; usage: trireme %s %s", subcommand->name,
                     subcommand->operands);
        return refuse(&error);
    }
    return subcommand->run(&options);
}

int main(int count, char **arguments)
{
    /* A write past `ulimit -f` then fails with an error to report, where the signal would end us silently. */
    signal(SIGXFSZ, SIG_IGN);
    if (count < 2 || asks_for_help(arguments[1]) || strcmp(arguments[1], "help") == 0) {
        print_overview(count < 2 ? stderr : stdout);
        return count < 2 ? EXIT_USAGE : EXIT_SUCCESS;
    }
    if (strcmp(arguments[1], "--version") == 0) {
        printf("trireme " TRIREME_VERSION " (build %s)\n", link_build_id);
        return EXIT_SUCCESS;
    }
    if (strcmp(arguments[1], AGENT_COMMAND) == 0)
        return agent_run(count - 2, arguments + 2);
    size_t length = strlen(arguments[1]);
    const struct subcommand *nearest = subcommands;
    for (size_t i = 1; i < COUNT_OF(subcommands); i++)
        if (option_distance(arguments[1], length, subcommands[i].name) <
            option_distance(arguments[1], length, nearest->name))
            nearest = &subcommands[i];
    if (strcmp(arguments[1], nearest->name) == 0)
        return run(nearest, count - 2, arguments + 2);
    struct error error;
    if (option_distance(arguments[1], length, nearest->name) == SIZE_MAX)
        error_format(&error, "unknown command %s; --help lists them all", arguments[1]);
    else
        error_format(&error, "unknown command %s; the nearest is %s, and --help lists them all", arguments[1],
                     nearest->name);
    return refuse(&error);
}
