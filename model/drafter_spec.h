/* What a model that drafts tokens for another one, its target, has beyond an ordinary model. */
#pragma once

#include "model/stack_spec.h"

/* The last two read *features* of the target: the row at position t takes the target's feature at t and the
 * token at t + 1, and guesses the token at t + 2. */
enum drafter_kind {
    DRAFTER_NONE,
    DRAFTER_MODEL,  /* an ordinary decoder with the target's vocabulary */
    DRAFTER_EAGLE3, /* a feature is a projection of the target's taps */
    DRAFTER_MTP,    /* a feature is the target's final hidden state */
};

/* Where the target's checkpoint has its layer for multi-token prediction. */
enum mtp_layout {
    MTP_AFTER_LAYERS, /* as one more of its layers */
    MTP_APART,        /* under "mtp." */
    MTP_OF_STREAMS,   /* DeepSeek-V4's, under "mtp.0.". A feature is all residual streams, each normalized */
};

struct drafter_spec {
    enum drafter_kind kind;

    /* Of DRAFTER_MTP. */
    enum mtp_layout layout;
    int32_t saved_layer; /* the number that its layer has in the checkpoint */
    /* If not 0, a row reads only so many positions. The drafter then has a cache group of its own; see
     * `cache_groups_add_drafter`. */
    int32_t window;

    /* Of DRAFTER_EAGLE3. */
    int32_t tap_count;
    int32_t tap_width;
    int32_t head_tokens; /* how many of the target's tokens its output head has */
    bool norms_each_tap;
    bool norms_all_taps;
    bool norms_residual; /* the residual stream starts from the normalized feature */

    bool hands_on_normalized; /* a pass gives the next its output after the final norm, and not before */
};

static inline bool drafter_reads_features(const struct drafter_spec *spec)
{
    return spec->kind == DRAFTER_EAGLE3 || spec->kind == DRAFTER_MTP;
}
