/* What the last pipeline stage does after its layers: it samples tokens, or it pools vectors. See
 * model/ending.h. */
#pragma once

#include "shard/models/model.h"

/* From the last block's output to the step's result. Collective over the stage. */
void ending_forward(const struct model *model, const struct batch *batch);

/* A step without rows: it samples from the logits of the step before, which deferred its draws. */
void ending_sample_deferred(const struct model *model, const struct batch *batch);
