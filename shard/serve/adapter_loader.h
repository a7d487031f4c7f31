/* A thread that reads adapters into their slots while the shard goes on stepping, and tells the coordinator
 * how each load ended. It makes no collective call and none to the back end. On a host it writes the slot
 * itself. For a GPU it leaves an image, which the stepping thread uploads between two steps. */
#pragma once

#include "shard/serve/monitor.h"
#include "shard/serve/start.h"

struct adapter_loader;

/* NULL without --max-loras. The arguments must outlive it. */
struct adapter_loader *adapter_loader_start(const struct started *started,
                                            const struct engine_options *options, struct monitor *monitor);
/* Drops the loads that have not ended. Takes NULL. */
void adapter_loader_stop(struct adapter_loader *loader);

/* Takes the payload of LINK_LOAD_ADAPTER. Every earlier plan has been submitted. */
void adapter_loader_queue(struct adapter_loader *loader, struct link_reader payload);
/* Call before each step. It will see every load that has been answered. Takes NULL. */
void adapter_loader_install(struct adapter_loader *loader);

/* Before any loader runs: does all of a load on the calling thread, to see whether it fails. What the order's
 * slot then holds must not be used. */
bool adapter_loader_try(const struct started *started, const struct engine_options *options,
                        const struct link_adapter *order, struct error *error);
