/* The `normalizer` section of tokenizer.json: steps that rewrite a text before it is cut into words. */
#pragma once

#include "base/memory.h"
#include "coordinator/text/tokenizer/text_pattern.h"

/* Part of the text on its way to the model. */
struct passage {
    struct slice text;
    /* How many leading bytes stem from the first character of the whole input. Metaspace's "first" scheme
     * asks whether any do, and no other trace of the original positions is kept. */
    size_t opening;
};

static inline struct passage passage_part(struct passage whole, size_t start, size_t end)
{
    size_t opening = whole.opening < end ? whole.opening : end;
    return (struct passage){slice_part(whole.text, start, end), opening > start ? opening - start : 0};
}

/* All zeros changes nothing. */
struct normalizer {
    ARRAY(struct normalize_step) steps;
};

/* Memory that one thread reuses from text to text. All zeros is empty. */
struct normalizer_scratch {
    struct buffer texts[2];
    struct text_matcher matcher;
};

/* The caller frees the normalizer whether or not this succeeds. */
bool normalizer_read(struct normalizer *normalizer, const cJSON *root, struct error *error);
/* Makes lower-casing the first step, unless it is a step already. */
void normalizer_lower_case(struct normalizer *normalizer);
void normalizer_free(struct normalizer *normalizer);

/* Rewrites `passage`, whose text then lasts until `scratch` is next used. */
bool normalizer_apply(const struct normalizer *normalizer, struct passage *passage,
                      struct normalizer_scratch *scratch, struct error *error);
void normalizer_scratch_free(struct normalizer_scratch *scratch);
