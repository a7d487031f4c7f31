/* Fills a shard's store of supplied rows from the attachments that the coordinator sends ahead of a plan. */
#pragma once

#include "shard/models/model.h"

/* Takes the payload of a LINK_ATTACHMENT frame, on every shard of the first stage. The rows are there for the
 * next step that is submitted. */
void supply_take(const struct model *model, struct link_reader payload);
