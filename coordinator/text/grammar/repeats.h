/* Keeps a property name from being written twice in one object, and an item twice in an array with
 * uniqueItems; such an item counts as a name here. Where names are open-ended, no automaton can
 * do that, so each sequence remembers its own names, and the machine's masks are narrowed by them.
 *
 * A token is barred if it ends a repeated name, or if only repeats could follow it. */
#pragma once

#include "coordinator/text/grammar/machine.h"
#include "coordinator/text/grammar/vocabulary.h"
#include "coordinator/text/grammar/written_names.h"

/* Both functions take the machine's state after the text that `names` has read. */

/* Reads a token that the machine allows. Returns false, and changes nothing, if the token is barred. */
bool repeats_accept(struct machine *machine, const struct vocabulary *vocabulary, struct written_names *names,
                    uint32_t state, uint32_t token);
/* Takes the barred tokens out of the state's mask. The result counts only if the machine has credit left. */
void repeats_narrow(struct machine *machine, const struct vocabulary *vocabulary, struct written_names *names,
                    uint32_t state, uint32_t *mask);
