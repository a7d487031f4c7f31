/* Decides which files a model needs, and whether the cache or the hub supplies them. */
#include "hub/hub.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/adapter_config.h"
#include "hub/download.h"
#include "hub/environment.h"

#define CONFIG "config.json"
#define TOKENIZER "tokenizer.json"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"

/* The files other than the checkpoint. Each is fetched if the repository has it. */
static const struct small_file {
    const char *pattern;
    enum hub_files group;
} small_files[] = {
    {CONFIG, HUB_CONFIG},
    {"generation_config.json", HUB_CONFIG},
    {"quantize_config.json", HUB_CONFIG},
    {"quant_config.json", HUB_CONFIG},
    {"hf_quant_config.json", HUB_CONFIG},
    {"quantization_config.json", HUB_CONFIG},
    {"modules.json", HUB_CONFIG},
    {"sentence_*_config.json", HUB_CONFIG},
    {"config_sentence_transformers.json", HUB_CONFIG},
    {"[0-9]*_*/config.json", HUB_CONFIG},
    {"[0-9]*_Dense/" WEIGHTS, HUB_WEIGHTS},
    {"args.json", HUB_CONFIG},
    {"*processor_config.json", HUB_CONFIG},
    {TOKENIZER, HUB_TOKENIZER},
    {"tokenizer_config.json", HUB_TOKENIZER},
    {"special_tokens_map.json", HUB_TOKENIZER},
    {"added_tokens.json", HUB_TOKENIZER},
    {"chat_template.jinja", HUB_TOKENIZER},
    {"chat_template.json", HUB_TOKENIZER},
    {"additional_chat_templates/*.jinja", HUB_TOKENIZER},
    {ADAPTER_CONFIG_FILE, HUB_ADAPTER},
    {ADAPTER_WEIGHTS_FILE, HUB_ADAPTER},
};

/* These are fetched only from a repository that has no tokenizer.json. */
static const char *const older_tokenizer_files[] = {"vocab.txt", "vocab.json", "merges.txt",
                                                    "tiktoken.model"};

struct pull {
    const char *repository;
    const char *revision;
    unsigned files;
    struct hub_cache cache;
    struct hub_client *client;
    const char *commit;
    char *snapshot;
    struct hub_listing listing;
    struct hub_wanted wanted; /* files of the listing that the next download fetches */
};

static bool has_weights(const struct hub_listing *listing)
{
    return hub_listing_find(listing, WEIGHTS) || hub_listing_find(listing, WEIGHTS_INDEX);
}

/* A merged model may still have its adapter's files beside its weights. */
bool hub_holds_adapter(const char *folder)
{
    return file_exists(folder, ADAPTER_CONFIG_FILE) && !file_exists(folder, WEIGHTS) &&
           !file_exists(folder, WEIGHTS_INDEX);
}

static unsigned files_wanted(unsigned files, bool is_adapter)
{
    return (files & HUB_OR_ADAPTER) && is_adapter ? HUB_ADAPTER | HUB_TOKENIZER : files;
}

static bool lists_adapter(const struct hub_listing *listing)
{
    return hub_listing_find(listing, ADAPTER_CONFIG_FILE) && !has_weights(listing);
}

static bool check_adapter(const char *model, const struct hub_listing *listing, struct error *error)
{
    if (!hub_listing_find(listing, ADAPTER_CONFIG_FILE))
        return FAIL(error, "%s has no " ADAPTER_CONFIG_FILE "; give an adapter that PEFT saved", model);
    return hub_listing_find(listing, ADAPTER_WEIGHTS_FILE) ||
           FAIL(error, "%s has no " ADAPTER_WEIGHTS_FILE "%s", model,
                hub_listing_find(listing, "adapter_model.bin")
                    ? ", only PyTorch pickle weights (adapter_model.bin); load it with PEFT and save it again"
                    : "");
}

static bool explain_missing_weights(const char *model, const struct hub_listing *listing, struct error *error)
{
    const struct hub_file *other = hub_listing_match(listing, "pytorch_model*.bin");
    if (other)
        return FAIL(error,
                    "%s has only PyTorch pickle weights (%s), and Trireme reads safetensors; convert them in "
                    "Python with transformers.AutoModelForCausalLM.from_pretrained(\"%s\").save_pretrained("
                    "\"FOLDER\"), and copy the tokenizer files there",
                    model, other->name, model);
    other = hub_listing_match(listing, "*.gguf");
    if (other)
        return FAIL(
            error,
            "%s has only GGUF weights (%s), and Trireme reads safetensors; use the model that they were "
            "made from, or convert them in Python with transformers.AutoModelForCausalLM."
            "from_pretrained(\"%s\", gguf_file=\"%s\").save_pretrained(\"FOLDER\"), and the same with "
            "AutoTokenizer",
            model, other->name, model, other->name);
    return FAIL(error,
                "%s has no weights: neither " WEIGHTS " nor " WEIGHTS_INDEX
                "; --load-format dummy runs it with random ones",
                model);
}

static bool check_essentials(const char *model, const struct hub_listing *listing, unsigned files,
                             struct error *error)
{
    if (files & HUB_ADAPTER)
        return check_adapter(model, listing, error);
    bool lacks_config = (files & HUB_CONFIG) && !hub_listing_find(listing, CONFIG);
    if (lacks_config && (has_weights(listing) || !hub_listing_match(listing, "*.gguf")))
        return FAIL(error, "%s has no " CONFIG "; give a model in the Hugging Face layout", model);
    if (lacks_config || ((files & HUB_WEIGHTS) && !has_weights(listing)))
        return explain_missing_weights(model, listing, error);
    return true;
}

typedef bool file_action(struct pull *pull, const char *name, struct error *error);

/* Stops at the first file that `action` fails on. The index must be in the snapshot. */
static bool for_each_indexed_file(struct pull *pull, file_action *action, struct error *error)
{
    cJSON *index = json_parse_file(pull->snapshot, WEIGHTS_INDEX, error);
    const cJSON *map = json_get(index, "weight_map");
    bool ok = index && (cJSON_IsObject(map) ||
                        FAIL(error, "the " WEIGHTS_INDEX " of %s has no weight_map", pull->repository));
    const char *previous = "";
    for (const cJSON *entry = ok ? map->child : NULL; ok && entry; entry = entry->next) {
        const char *name = cJSON_IsString(entry) ? entry->valuestring : "";
        if (!hub_is_inner_path(name))
            ok = FAIL(error, "the " WEIGHTS_INDEX " of %s names \"%s\", which is not a file of the model",
                      pull->repository, name);
        else if (strcmp(name, previous) != 0)
            ok = action(pull, name, error);
        previous = name;
    }
    cJSON_Delete(index);
    return ok;
}

static bool require_cached(struct pull *pull, const char *name, struct error *error)
{
    return file_exists(pull->snapshot, name) ||
           FAIL(error, "%s of %s is not in the cache (%s)", name, pull->repository, pull->cache.folder);
}

static bool want_file(struct pull *pull, const char *name, struct error *error)
{
    const struct hub_file *file = hub_listing_find(&pull->listing, name);
    for (size_t index = 0; index < pull->wanted.files.count; index++)
        if (pull->wanted.files.items[index] == file)
            return true;
    if (file_exists(pull->snapshot, name))
        return true;
    if (!file)
        return FAIL(error, "%s lacks %s, which its " WEIGHTS_INDEX " names; try another --revision",
                    pull->repository, name);
    ARRAY_PUSH(&pull->wanted.files, file);
    return true;
}

static bool fetch_wanted(struct pull *pull, struct error *error)
{
    bool ok = hub_download(&pull->cache, pull->client, pull->repository, pull->commit, &pull->wanted, error);
    pull->wanted.files.count = 0;
    return ok;
}

/* Whether the snapshot has all the required files. */
static bool is_usable(struct pull *pull, struct error *error)
{
    if (files_wanted(pull->files, hub_holds_adapter(pull->snapshot)) & HUB_ADAPTER)
        return require_cached(pull, ADAPTER_CONFIG_FILE, error) &&
               require_cached(pull, ADAPTER_WEIGHTS_FILE, error);
    if ((pull->files & HUB_CONFIG) && !require_cached(pull, CONFIG, error))
        return false;
    if ((pull->files & HUB_TOKENIZER) && !file_exists(pull->snapshot, "vocab.txt") &&
        !file_exists(pull->snapshot, "merges.txt") && !file_exists(pull->snapshot, "tiktoken.model") &&
        !require_cached(pull, TOKENIZER, error))
        return false;
    if (!(pull->files & HUB_WEIGHTS))
        return true;
    if (!file_exists(pull->snapshot, WEIGHTS) && file_exists(pull->snapshot, WEIGHTS_INDEX))
        return for_each_indexed_file(pull, require_cached, error);
    return require_cached(pull, WEIGHTS, error);
}

/* transformers and older hub clients save no listing, but leave a mark for each file they did not find. */
static bool is_complete_without_listing(struct pull *pull)
{
    for (size_t index = 0; index < COUNT_OF(small_files); index++) {
        const char *name = small_files[index].pattern;
        if ((pull->files & small_files[index].group) && !strchr(name, '*') &&
            !file_exists(pull->snapshot, name) &&
            !hub_cache_has(&pull->cache, ".no_exist", pull->commit, name))
            return false;
    }
    struct error incomplete;
    return is_usable(pull, &incomplete);
}

static bool is_wanted_small_file(const struct pull *pull, const char *name)
{
    unsigned files = pull->files;
    for (size_t index = 0; index < COUNT_OF(older_tokenizer_files); index++)
        if (strcmp(name, older_tokenizer_files[index]) == 0)
            return (files & HUB_TOKENIZER) && !hub_listing_find(&pull->listing, TOKENIZER);
    for (size_t index = 0; index < COUNT_OF(small_files); index++)
        if ((files & small_files[index].group) &&
            fnmatch(small_files[index].pattern, name, FNM_PATHNAME) == 0)
            return true;
    return false;
}

static void select_commit(struct pull *pull, const char *commit)
{
    pull->commit = commit;
    free(pull->snapshot);
    pull->snapshot = hub_cache_path(&pull->cache, "snapshots/%s", commit);
}

/* Completes the selected commit. With a saved listing and every file in place, it makes no request. */
static bool fetch_missing(struct pull *pull, struct error *error)
{
    if (!hub_listing_read(&pull->listing, &pull->cache, pull->commit)) {
        if (is_complete_without_listing(pull))
            return true;
        if (!hub_listing_fetch(&pull->listing, &pull->cache, pull->client, pull->commit, error))
            return false;
    }
    pull->files = files_wanted(pull->files, lists_adapter(&pull->listing));
    if (!check_essentials(pull->repository, &pull->listing, pull->files, error))
        return false;
    for (size_t index = 0; index < pull->listing.files.count; index++) {
        const char *name = pull->listing.files.items[index].name;
        if (is_wanted_small_file(pull, name) && !want_file(pull, name, error))
            return false;
    }
    if (!fetch_wanted(pull, error))
        return false;
    if (!(pull->files & HUB_WEIGHTS))
        return true;
    if (hub_listing_find(&pull->listing, WEIGHTS))
        return want_file(pull, WEIGHTS, error) && fetch_wanted(pull, error);
    return want_file(pull, WEIGHTS_INDEX, error) && fetch_wanted(pull, error) &&
           for_each_indexed_file(pull, want_file, error) && fetch_wanted(pull, error);
}

static bool pull_offline(struct pull *pull, const char *known_commit, struct error *error)
{
    if (known_commit) {
        select_commit(pull, known_commit);
        if (is_usable(pull, error))
            return true;
    } else {
        error_format(error, "%s is not a folder, and its revision \"%s\" is not in the cache (%s)",
                     pull->repository, pull->revision, pull->cache.folder);
    }
    return FAIL(error, "%s; unset HF_HUB_OFFLINE to download it", error->message);
}

/* The revision's ref moves to a new commit only once that commit is complete, so a failed update breaks
 * nothing. */
static bool pull_current(struct pull *pull, const char *known_commit, struct error *error)
{
    char *commit = hub_client_get_commit(pull->client, error);
    if (!commit)
        return false;
    select_commit(pull, commit);
    char *ref = hub_cache_path(&pull->cache, "refs/%s", pull->revision);
    bool ok = fetch_missing(pull, error) &&
              ((known_commit && strcmp(commit, known_commit) == 0) || hub_cache_write(ref, commit, error));
    free(ref);
    free(commit);
    pull->commit = NULL;
    return ok;
}

static bool pull_known(struct pull *pull, const char *known_commit, struct error *error)
{
    select_commit(pull, known_commit);
    if (fetch_missing(pull, error))
        return true;
    /* Without a listing, the optional files that the cache lacks may not exist at all. */
    struct error unusable;
    if (pull->listing.files.count > 0 || !hub_client_unreachable(pull->client) || !is_usable(pull, &unusable))
        return false;
    log_warning("the hub is out of reach; using the cached files of %s", pull->repository);
    return true;
}

static char *absolute_path(const char *path, struct error *error)
{
    char *absolute = realpath(path, NULL);
    if (!absolute)
        error_format(error, "cannot open %s: %s", path, strerror(errno));
    return absolute;
}

static char *resolve_repository(const char *repository, const char *revision, unsigned files,
                                struct error *error)
{
    struct pull pull = {.repository = repository,
                        .revision = revision,
                        .files = files,
                        .cache = hub_cache_open(repository),
                        .client = hub_client_new(repository, revision)};
    bool pinned = hub_is_hash(revision, HUB_SHA1_DIGITS);
    char *known_commit =
        pinned ? memory_duplicate_string(revision) : hub_cache_read_ref(&pull.cache, revision);

    bool ok;
    if (hub_environment_offline())
        ok = pull_offline(&pull, known_commit, error);
    else if (known_commit && (pinned || !(files & HUB_REFRESH)))
        ok = pull_known(&pull, known_commit, error);
    else
        ok = pull_current(&pull, known_commit, error);
    if (ok && !file_is_folder(pull.snapshot))
        ok = FAIL(error, "%s has no " TOKENIZER "; give a model in the Hugging Face layout", repository);
    char *folder = ok ? absolute_path(pull.snapshot, error) : NULL;

    free(known_commit);
    free(pull.snapshot);
    free(pull.wanted.files.items);
    hub_listing_free(&pull.listing);
    hub_client_free(pull.client);
    hub_cache_close(&pull.cache);
    return folder;
}

static char *resolve_folder(const char *folder, unsigned files, struct error *error)
{
    if (access(folder, R_OK | X_OK) != 0) {
        error_format(error, "cannot read the folder %s: %s", folder, strerror(errno));
        return NULL;
    }
    struct hub_listing listing = {0};
    hub_listing_scan(&listing, folder);
    bool ok = check_essentials(folder, &listing, files_wanted(files, lists_adapter(&listing)), error);
    hub_listing_free(&listing);
    return ok ? absolute_path(folder, error) : NULL;
}

/* NAME or OWNER/NAME, by the hub's rules. "--" is the cache's separator. */
static bool is_hub_id(const char *model)
{
    static const char allowed[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._/";
    return model[strspn(model, allowed)] == '\0' && strchr(model, '/') == strrchr(model, '/') &&
           hub_is_inner_path(model) && model[0] != '.' && model[0] != '-' && !strstr(model, "--") &&
           !strstr(model, "..");
}

char *hub_resolve(const char *model, const char *revision, unsigned files, struct error *error)
{
    revision = revision ? revision : "main";
    if (file_is_folder(model))
        return resolve_folder(model, files, error);

    if ((files & HUB_ADAPTER) && (access(model, F_OK) == 0 || !is_hub_id(model)))
        error_format(
            error, "there is no folder \"%s\"; give a folder that PEFT saved, or a hub id such as OWNER/NAME",
            model);
    else if (access(model, F_OK) == 0)
        error_format(
            error, "%s is a file; give the folder that holds " CONFIG " and the safetensors weights%s", model,
            fnmatch("*.gguf", model, 0) == 0
                ? " (transformers can convert GGUF: from_pretrained with gguf_file, then save_pretrained)"
                : "");
    else if (!is_hub_id(model))
        error_format(error, "there is no folder \"%s\"; give a model folder, or a hub id such as OWNER/NAME",
                     model);
    else if (!hub_is_inner_path(revision))
        error_format(error, "\"%s\" is not a revision; give --revision a branch, a tag or a commit",
                     revision);
    else
        return resolve_repository(model, revision, files, error);
    return NULL;
}
