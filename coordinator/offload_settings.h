/* Checks the flags for KV outside the device, and puts them into the shards' form. */
#pragma once

#include "coordinator/coordinator.h"

bool offload_settings_read(const struct coordinator_options *options, struct offload_options *offload,
                           struct error *error);
