#include "benchmarks/load/conditions.h"

#include "base/host.h"
#include "base/memory.h"

static void copy_member(cJSON *to, const cJSON *from, const char *key)
{
    const cJSON *member = json_get(from, key);
    json_set(to, key, member ? cJSON_Duplicate(member, true) : cJSON_CreateNull());
}

static cJSON *list_shards(const cJSON *cluster)
{
    static const char *const keys[] = {"rank", "device", "description", "threads"};
    const cJSON *replicas = json_get(cluster, "replicas");
    if (!cJSON_IsArray(replicas))
        return cJSON_CreateNull();
    cJSON *list = cJSON_CreateArray();
    for (const cJSON *replica = replicas->child; replica; replica = replica->next) {
        const cJSON *shards = json_get(replica, "shards");
        for (const cJSON *shard = shards ? shards->child : NULL; shard; shard = shard->next) {
            cJSON *entry = cJSON_CreateObject();
            const cJSON *number = json_get(replica, "id");
            json_set(entry, "replica", number ? cJSON_Duplicate(number, true) : cJSON_CreateNull());
            for (size_t i = 0; i < COUNT_OF(keys); i++)
                copy_member(entry, shard, keys[i]);
            cJSON_AddItemToArray(list, entry);
        }
    }
    return list;
}

/* Trireme tells all in /cluster. vLLM and some others have /version. */
cJSON *conditions_of_server(struct target *target)
{
    static const char *const keys[] = {"version", "build", "hardware", "flags"};
    cJSON *cluster = target_look_up(target, "/cluster");
    const cJSON *told = json_get(cluster, "server");
    cJSON *server = cJSON_CreateObject();
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        copy_member(server, told, keys[i]);
    json_set(server, "shards", list_shards(cluster));
    cJSON_Delete(cluster);
    if (!json_get(server, "version")) {
        cJSON *version = target_look_up(target, "/version");
        copy_member(server, version, "version");
        cJSON_Delete(version);
    }
    return server;
}

cJSON *conditions_of_client(void)
{
    cJSON *client = cJSON_CreateObject();
    cJSON_AddStringToObject(client, "version", TRIREME_VERSION);
    cJSON_AddItemToObject(client, "hardware", host_describe_hardware());
    return client;
}
