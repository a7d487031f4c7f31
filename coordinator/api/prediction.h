/* OpenAI's `prediction`: a text that the reply will likely resemble. It changes only how soon the reply
 * comes.
 */
#pragma once

#include "coordinator/api/fields.h"

field_reader prediction_read;
