#include "shard/serve/adapter_base.h"

#include "shard/load/load.h"

bool base_is_read_by(const struct adapter_files *files, const struct adapter_layout *whole)
{
    for (size_t i = 0; i < whole->targets.count; i++) {
        const struct adapter_target *target = &whole->targets.items[i];
        for (int part = 0; part < target->site.part_count; part++) {
            struct adapted_module module = adapter_find_module(files, target, part);
            if (module.magnitude || module.whole || module.bias)
                return true;
        }
    }
    return false;
}

static bool compare_with_loaded(const struct started *started, bool *differs, struct error *error)
{
    struct model_slice *whole = model_slice_whole(&started->config);
    struct identity now = identity_create(whole);
    struct collectives alone = collectives_alone();
    bool ok = load_hash_only(&started->files->checkpoint, whole, &now, error) &&
              identity_combine(&now, &alone, error);
    *differs = now.body != started->identity.body || now.head != started->identity.head;
    identity_free(&now);
    model_slice_free(whole);
    return ok;
}

static bool refuse(const char *path, struct error *error)
{
    return FAIL(error,
                "it needs the base model's own weights, and %s has changed since the server started; put the "
                "old file's contents back, or start the server again",
                path);
}

bool base_check(struct base_verdict *verdict, const struct started *started, struct error *error)
{
    const char *path = "its checkpoint";
    struct base_verdict now = {.changes = checkpoint_changes(&started->files->checkpoint, &path)};
    if (now.changes && now.changes != verdict->changes) {
        if (!compare_with_loaded(started, &now.differs, error)) {
            error_prefix(error, "it needs the base model's own weights, which have changed since the start");
            return false;
        }
        *verdict = now;
    }
    return !verdict->differs || refuse(path, error);
}

bool base_check_unwritten(const struct base_verdict *verdict, const struct started *started,
                          struct error *error)
{
    const char *path = NULL;
    uint64_t changes = checkpoint_changes(&started->files->checkpoint, &path);
    return !changes || changes == verdict->changes || refuse(path, error);
}
