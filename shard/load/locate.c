#include "shard/load/locate.h"

#include <fnmatch.h>
#include <stdio.h>

#include "checkpoint/quantized_tensor.h"

const struct tensor_spec locate_embedding = {.parts = {{.module = NAME_EMBEDDING}}, .is_embedding = true};
const struct tensor_spec locate_output_head = {.parts = {{.module = NAME_OUTPUT_HEAD}},
                                               .scope = SCOPE_OUTPUT_HEAD};
const struct name_prefixes locate_usual_prefixes[FAMILY_MAX_PREFIXES] = {{"model.", ""}, {"", ""}};

static const struct tensor_names *names_of(const struct locator *locator, const struct tensor_spec *spec)
{
    return spec->owner == OWNER_TOWER ? locator->family->tower_names : &locator->family->names;
}

static struct tensor_name own_name(const struct locator *locator, const struct tensor_spec *spec,
                                   const char *usual)
{
    const struct tensor_names *names = names_of(locator, spec);
    const char *start = "";
    for (int i = 0; i < FAMILY_MAX_RENAMES && names->renames[i].usual; i++) {
        const char *pattern = names->renames[i].usual;
        size_t length = strlen(pattern);
        if (strncmp(pattern, usual, length) == 0 && (usual[length] == '\0' || pattern[length - 1] == '.')) {
            start = names->renames[i].own;
            usual += length;
            break;
        }
    }
    struct tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s", start, usual);
    return name;
}

/* All of a name that comes before the module's own, up to the layer. */
static struct tensor_name scope_name(const struct locator *locator, const struct tensor_spec *spec)
{
    struct name_prefixes prefixes = spec->owner == OWNER_TOWER ? locator->tower_prefixes : locator->prefixes;
    struct tensor_name name = {""};
    switch (spec->scope) {
    case SCOPE_BODY:
        snprintf(name.text, sizeof name.text, "%s", prefixes.body);
        break;
    case SCOPE_LAYER:
    case SCOPE_EXPERT:
        if (locator->has_midlayer && spec->layer == 0)
            snprintf(name.text, sizeof name.text, "%smidlayer.", prefixes.body);
        else
            snprintf(name.text, sizeof name.text, "%s%.40s.%d.", prefixes.body,
                     locator->layers ? locator->layers : own_name(locator, spec, NAME_LAYERS).text,
                     locator->config->drafter.saved_layer + spec->layer);
        break;
    case SCOPE_OUTPUT_HEAD:
        snprintf(name.text, sizeof name.text, "%s", prefixes.head);
        break;
    case SCOPE_ROOT:
        if (spec->folder)
            snprintf(name.text, sizeof name.text, "%s/", spec->folder);
        break;
    }
    return name;
}

#define APPEND(name, ...) \
    snprintf((name).text + strlen((name).text), sizeof(name).text - strlen((name).text), __VA_ARGS__)

static struct tensor_name name_with(const struct locator *locator, const struct tensor_spec *spec,
                                    const char *module)
{
    struct tensor_name name = scope_name(locator, spec);
    if (spec->scope == SCOPE_EXPERT)
        APPEND(name, "%.60s.%d.", own_name(locator, spec, NAME_EXPERTS).text, spec->expert);
    APPEND(name, "%.100s%s", own_name(locator, spec, module).text,
           spec->has_bare_name         ? ""
           : spec->kind == TENSOR_BIAS ? ".bias"
                                       : ".weight");
    return name;
}

struct tensor_name locate_name(const struct locator *locator, const struct tensor_spec *spec, int part)
{
    return name_with(locator, spec, spec->parts[part].module);
}

struct tensor_name locate_stacked_name(const struct locator *locator, const struct tensor_spec *spec)
{
    struct tensor_name name = scope_name(locator, spec);
    APPEND(name, "%.100s", own_name(locator, spec, spec->stacked).text);
    return name;
}

static const struct tensor *find(const struct locator *locator, const struct tensor_spec *spec, int part)
{
    struct tensor_name name = locate_name(locator, spec, part);
    const struct tensor *tensor = checkpoint_find(locator->checkpoint, name.text);
    if (!tensor && spec->parts[part].alias)
        return checkpoint_find(locator->checkpoint, name_with(locator, spec, spec->parts[part].alias).text);
    if (tensor || !strstr(name.text, "LayerNorm."))
        return tensor;
    /* The first BERT checkpoints have TensorFlow's names. */
    *strrchr(name.text, '.') = '\0';
    APPEND(name, "%s", spec->kind == TENSOR_BIAS ? ".beta" : ".gamma");
    return checkpoint_find(locator->checkpoint, name.text);
}

static struct name_prefixes find_tower_prefixes(const struct checkpoint *checkpoint,
                                                const struct model_config *config)
{
    static const struct tensor_spec probe = {.parts = {{.module = NAME_POSITIONS}}, .owner = OWNER_TOWER};
    struct locator locator = {checkpoint, config, .family = family_of(config)};
    if (!config->tower.kind)
        return locator.tower_prefixes;
    const struct name_prefixes *prefixes = locator.family->tower_names->prefixes;
    for (int i = 1; checkpoint && i < FAMILY_MAX_PREFIXES && prefixes[i].body; i++) {
        locator.tower_prefixes = prefixes[i];
        if (find(&locator, &probe, 0))
            return prefixes[i];
    }
    return prefixes[0];
}

static struct locator with_saved_layers(struct locator locator)
{
    static const struct tensor_spec probe = {.parts = {{.module = NAME_NORM_BEFORE_ATTENTION}},
                                             .scope = SCOPE_LAYER};
    const struct drafter_spec *drafter = &locator.config->drafter;
    if (drafter->kind == DRAFTER_MTP && drafter->layout == MTP_APART)
        locator.prefixes.body = "mtp.";
    if (drafter->kind == DRAFTER_MTP && drafter->layout == MTP_OF_STREAMS)
        locator.layers = "mtp";
    struct locator other = locator;
    other.has_midlayer = drafter->kind == DRAFTER_EAGLE3;
    other.layers = locator.family->names.other_layers;
    return locator.checkpoint && (other.layers || other.has_midlayer) && find(&other, &probe, 0) ? other
                                                                                                 : locator;
}

struct locator locator_create(const struct checkpoint *checkpoint, const struct model_config *config)
{
    static const struct tensor_spec final_norm = {.parts = {{.module = NAME_FINAL_NORM}}};
    const struct family *family = family_of(config);
    const struct name_prefixes *prefixes =
        family->names.prefixes[0].body ? family->names.prefixes : locate_usual_prefixes;
    /* The prefix is detected from the final norm. The embedding is used only in a model without one, since a
     * tied embedding may be missing. */
    const struct tensor_spec *probe =
        config->stack.norms.placement == NORM_OF_STREAM ? &locate_embedding : &final_norm;
    struct locator locator = {checkpoint, config, family, prefixes[0],
                              .tower_prefixes = find_tower_prefixes(checkpoint, config)};
    for (int i = 1; checkpoint && i < FAMILY_MAX_PREFIXES && prefixes[i].body; i++) {
        struct locator other = {checkpoint, config, family, prefixes[i],
                                .tower_prefixes = locator.tower_prefixes};
        if (find(&other, probe, 0))
            return with_saved_layers(other);
    }
    return with_saved_layers(locator);
}

/* Of a tied embedding and output head, either may be the one that was saved. */
static const struct tensor *find_tied(const struct locator *locator)
{
    const struct tensor *embedding = find(locator, &locate_embedding, 0);
    return embedding ? embedding : find(locator, &locate_output_head, 0);
}

static bool has_transposed_experts(const struct locator *locator, const struct tensor_spec *spec,
                                   struct location location)
{
    if (location.tensor->quantized || location.tensor->rank != 3)
        return false;
    return location.tensor_rows == spec->columns.size ? names_of(locator, spec)->transposed_experts
                                                      : location.tensor->shape[1] == spec->columns.size;
}

struct location locate(const struct locator *locator, const struct tensor_spec *spec, int part)
{
    bool is_output_head = spec->scope == SCOPE_OUTPUT_HEAD && spec->owner != OWNER_TOWER;
    bool tied = locator->config->embedding.tied && (spec->is_embedding || is_output_head);
    struct location location = {.tensor = tied ? find_tied(locator) : find(locator, spec, part),
                                .transposed = names_of(locator, spec)->transposed_layers &&
                                              spec->scope == SCOPE_LAYER && spec->kind == TENSOR_MATRIX};
    if (spec->source == SOURCE_PICKED_ROWS) {
        location.tensor_rows = spec->parts[part].rows.size;
        return location;
    }
    if (spec->parts[part].saved.total) {
        location.tensor_rows = spec->parts[part].saved.total;
        location.first_row = spec->parts[part].saved.first;
        return location;
    }
    if (!location.tensor && spec->stacked) {
        location.tensor = checkpoint_find(locator->checkpoint, locate_stacked_name(locator, spec).text);
        location.stacked = location.tensor;
    }
    struct tensor_name module = own_name(locator, spec, spec->parts[part].module);
    for (int other = 0; other < tensor_part_count(spec); other++) {
        if (other == part)
            location.first_row = location.tensor_rows;
        if (location.stacked || other == part ||
            strcmp(own_name(locator, spec, spec->parts[other].module).text, module.text) == 0)
            location.tensor_rows += spec->parts[other].rows.size;
    }
    if (location.stacked) {
        location.first_row += spec->expert * location.tensor_rows;
        location.transposed = has_transposed_experts(locator, spec, location);
    }
    return location;
}

struct range locate_rows(const struct tensor_part *part, struct range rows)
{
    int32_t unit = part->rows.unit;
    if (!part->saved.stride)
        return rows;
    return (struct range){rows.first / unit * part->saved.stride + rows.first % unit,
                          MIN(rows.count, unit - rows.first % unit)};
}

/* A checkpoint's classifier is of no use if it has another number of labels than the adapters' have. */
static bool is_placeholder(const struct locator *locator, const struct tensor_spec *spec)
{
    if (!spec->may_be_placeholder)
        return false;
    const struct tensor *saved = locator->checkpoint ? find(locator, spec, 0) : NULL;
    return !saved || saved->dtype == DTYPE_AUTO || saved->rank != 2 ||
           saved->shape[0] != spec->parts[0].rows.size || saved->shape[1] != spec->columns.size;
}

/* A scale of the KV cache counts only if it is one number. Some checkpoints have one for each head. */
static bool is_saved(const struct locator *locator, const struct tensor_spec *spec)
{
    const struct tensor *tensor = locator->checkpoint ? find(locator, spec, 0) : NULL;
    return tensor && (spec->kind != TENSOR_NORM_SCALE || tensor->rank == 0 ||
                      (tensor->rank == 1 && tensor->shape[0] == 1));
}

enum tensor_content locate_content(const struct locator *locator, const struct model_slice *slice,
                                   const struct tensor_spec *spec)
{
    if (spec->source == SOURCE_IDENTITY || is_placeholder(locator, spec))
        return CONTENT_IDENTITY;
    if (spec->source == SOURCE_EMBEDDING || is_placeholder(locator, &slice->tensors.items[spec->bias_of]))
        return CONTENT_NONE;
    if (spec->source == SOURCE_IF_SAVED)
        return is_saved(locator, spec) ? CONTENT_SAVED : CONTENT_NONE;
    return locator->checkpoint ? CONTENT_SAVED : CONTENT_RANDOM;
}

bool locate_parts_alike(const struct locator *locator, const struct tensor_spec *spec)
{
    for (int part = 1; part < tensor_part_count(spec); part++)
        if (!quantized_alike(locator->checkpoint, locate(locator, spec, 0).tensor,
                             locate(locator, spec, part).tensor))
            return false;
    return true;
}

bool locate_is_resized(const struct locator *locator, const struct tensor_spec *spec)
{
    return spec->has_token_rows && locator->config->stored_vocabulary_size;
}

bool locate_keeps_codes(const struct locator *locator, const struct tensor_spec *spec)
{
    if (!locator->checkpoint || !tensor_may_be_quantized(spec) || locate_is_resized(locator, spec))
        return false;
    const struct tensor *tensor = locate(locator, spec, 0).tensor;
    return tensor && tensor->quantized && locate_parts_alike(locator, spec);
}

static bool is_in_tower(const struct locator *locator, const char *name)
{
    const struct tensor_names *names = locator->family->tower_names;
    for (int i = 0; names && i < FAMILY_MAX_PREFIXES && names->prefixes[i].body; i++) {
        struct name_prefixes prefixes = names->prefixes[i];
        if (strncmp(name, prefixes.body, strlen(prefixes.body)) == 0 ||
            strncmp(name, prefixes.head, strlen(prefixes.head)) == 0)
            return true;
    }
    return false;
}

bool locate_family_ignores(const struct locator *locator, const char *name)
{
    if (!locator->config->tower.kind && is_in_tower(locator, name))
        return true;
    const char *const *patterns = locator->family->ignored;
    for (int i = 0; i < FAMILY_MAX_IGNORED && patterns[i]; i++)
        if (fnmatch(patterns[i], name, 0) == 0)
            return true;
    const struct model_config *config = locator->config;
    for (int32_t i = 0; i < config->drafting_layers; i++) {
        struct tensor_name layer = scope_name(
            locator, &(struct tensor_spec){.scope = SCOPE_LAYER, .layer = config->stack.layer_count + i});
        if (strncmp(name, layer.text, strlen(layer.text)) == 0)
            return true;
    }
    /* Older checkpoints of any family have RoPE's frequencies, which follow from the config. */
    return fnmatch("*rotary_emb.inv_freq", name, 0) == 0;
}

bool locate_is_output_head(const struct locator *locator, const char *name)
{
    return strcmp(name, locate_name(locator, &locate_output_head, 0).text) == 0;
}

bool locate_tied_pair(const struct locator *locator, const struct tensor *pair[2])
{
    pair[0] = find(locator, &locate_embedding, 0);
    pair[1] = find(locator, &locate_output_head, 0);
    return locator->config->embedding.tied && pair[0] && pair[1] &&
           ending_of(locator->config).reads_output_head;
}
