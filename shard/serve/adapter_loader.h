/* A thread that reads adapters into their slots while the shard goes on stepping, and tells the coordinator
 * how each load ended. The thread calls neither collectives nor the back end. On a CPU it writes the slot
 * itself. For a GPU it leaves a packed adapter, which the stepping thread uploads between two steps. */
#pragma once

#include "shard/serve/monitor.h"
#include "shard/serve/start.h"

struct adapter_loader;

/* NULL without --max-loras. The arguments must outlive it. */
struct adapter_loader *adapter_loader_start(const struct started *started,
                                            const struct engine_options *options, struct monitor *monitor);
/* Drops the loads that have not ended. Accepts NULL. */
void adapter_loader_stop(struct adapter_loader *loader);

/* Takes the payload of LINK_LOAD_ADAPTER. Every earlier plan has been submitted. */
void adapter_loader_queue(struct adapter_loader *loader, struct link_reader payload);
/* Call it before each step, so that the step sees every load that has been answered. Accepts NULL. */
void adapter_loader_install(struct adapter_loader *loader);

/* Before any loader runs: does all of a load on the calling thread, to see whether it fails. What the order's
 * slot then holds must not be used. */
bool adapter_loader_try(const struct started *started, const struct engine_options *options,
                        const struct link_adapter *order, struct error *error);
