#include "hub/listing.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"

enum {
    TREE_FORMAT_VERSION = 1 /* huggingface_hub's */
};

/* `large_hash` is NULL for a small file that is stored in git. */
static bool add(struct hub_listing *listing, const char *name, const cJSON *size, const char *git_hash,
                const char *large_hash)
{
    int64_t bytes;
    if (!name || !hub_is_inner_path(name) || !size || !json_to_integer(size, &bytes) || bytes < 0 ||
        !hub_is_hash(git_hash, HUB_SHA1_DIGITS) ||
        (large_hash && !hub_is_hash(large_hash, HUB_SHA256_DIGITS)))
        return false;
    struct hub_file file = {memory_duplicate_string(name),
                            memory_duplicate_string(large_hash ? large_hash : git_hash), (uint64_t)bytes};
    ARRAY_PUSH(&listing->files, file);
    return true;
}

bool hub_listing_read(struct hub_listing *listing, const struct hub_cache *cache, const char *commit)
{
    struct error not_cached;
    struct buffer name = {0};
    buffer_printf(&name, "trees/%s.json", commit);
    cJSON *tree = json_parse_file(cache->folder, name.data, &not_cached);
    buffer_free(&name);

    const cJSON *files = json_get(tree, "files");
    bool known = cJSON_GetNumberValue(json_get(tree, "format_version")) == TREE_FORMAT_VERSION &&
                 cJSON_IsObject(files);
    for (const cJSON *file = known ? files->child : NULL; file; file = file->next)
        add(listing, file->string, json_get(file, "size"), json_get_string(file, "blob_id"),
            json_get_string(file, "lfs_sha256"));
    cJSON_Delete(tree);
    return known;
}

static void write_entry(struct buffer *saved, const struct hub_file *file, const cJSON *entry)
{
    json_write_string(saved, file->name);
    buffer_printf(saved, ": {\"size\": %" PRIu64 ", \"blob_id\": \"%s\"", file->size,
                  json_get_string(entry, "oid"));
    if (hub_is_hash(file->hash, HUB_SHA256_DIGITS))
        buffer_printf(saved, ", \"lfs_sha256\": \"%s\", \"lfs_size\": %" PRIu64, file->hash, file->size);
    const char *xet_hash = json_get_string(entry, "xetHash");
    if (hub_is_hash(xet_hash, HUB_SHA256_DIGITS))
        buffer_printf(saved, ", \"xet_hash\": \"%s\"", xet_hash);
    buffer_append_byte(saved, '}');
}

bool hub_listing_fetch(struct hub_listing *listing, const struct hub_cache *cache, struct hub_client *client,
                       const char *commit, struct error *error)
{
    cJSON *tree = hub_client_get_tree(client, commit, error);
    if (!tree)
        return false;
    struct buffer saved = {0};
    buffer_printf(&saved, "{\"format_version\": %d, \"files\": {", TREE_FORMAT_VERSION);
    for (const cJSON *entry = tree->child; entry; entry = entry->next) {
        const char *type = json_get_string(entry, "type");
        if (type && strcmp(type, "file") == 0 &&
            add(listing, json_get_string(entry, "path"), json_get(entry, "size"),
                json_get_string(entry, "oid"), json_get_string(json_get(entry, "lfs"), "oid"))) {
            buffer_append_string(&saved, listing->files.count > 1 ? ",\n " : "\n ");
            write_entry(&saved, &listing->files.items[listing->files.count - 1], entry);
        }
    }
    buffer_append_string(&saved, "\n}}\n");

    /* A read-only cache may hold the files already. If not, the first download says what is wrong. */
    struct error not_saved;
    char *path = hub_cache_path(cache, "trees/%s.json", commit);
    hub_cache_write(path, saved.data, &not_saved);
    free(path);
    buffer_free(&saved);
    cJSON_Delete(tree);
    return true;
}

void hub_listing_scan(struct hub_listing *listing, const char *folder)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return;
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (file_exists(folder, entry->d_name))
            ARRAY_PUSH(&listing->files, (struct hub_file){.name = memory_duplicate_string(entry->d_name)});
    closedir(entries);
}

const struct hub_file *hub_listing_match(const struct hub_listing *listing, const char *pattern)
{
    for (size_t index = 0; index < listing->files.count; index++)
        if (fnmatch(pattern, listing->files.items[index].name, 0) == 0)
            return &listing->files.items[index];
    return NULL;
}

const struct hub_file *hub_listing_find(const struct hub_listing *listing, const char *name)
{
    for (size_t index = 0; index < listing->files.count; index++)
        if (strcmp(name, listing->files.items[index].name) == 0)
            return &listing->files.items[index];
    return NULL;
}

void hub_listing_free(struct hub_listing *listing)
{
    for (size_t index = 0; index < listing->files.count; index++) {
        free(listing->files.items[index].name);
        free(listing->files.items[index].hash);
    }
    free(listing->files.items);
    *listing = (struct hub_listing){0};
}
