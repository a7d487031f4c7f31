/* Fills a shard's store of supplied rows from the attachments that the coordinator sends ahead of a plan. */
#pragma once

#include "shard/models/tower.h"

/* The same on every shard. */
struct store_shape supply_store_shape(const struct link_setup *setup, bool on_gpu);

/* Takes the payload of a LINK_ATTACHMENT frame, on every shard of the first stage. The rows are there for the
 * next step that is submitted. */
void supply_take(const struct decoder *model, const struct tower *tower, struct link_reader payload);
