/* A pass before cJSON checks the text, and rewrites what cJSON would refuse or truncate. A pass after cJSON
 * stores the original text of a number in `valuestring`, wherever the double loses information. */
#include "base/json.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

/* Every integer of up to this many characters is exact in a double. */
#define EXACT_INTEGER_LENGTH 15

struct spelling {
    size_t ordinal; /* which number of the document this is */
    const char *text;
    size_t length;
};

struct scan {
    const char *at;
    const char *end;
    const char *copied; /* the input before this is in `rewritten` */
    struct buffer rewritten;
    size_t numbers;
    ARRAY(struct spelling) spellings;
    size_t next_spelling;
    struct json_limits *limits; /* may be NULL */
    struct error excess;
};

static bool looking_at(const struct scan *scan, const char *word)
{
    size_t length = strlen(word);
    return (size_t)(scan->end - scan->at) >= length && memcmp(scan->at, word, length) == 0;
}

/* Replaces the next `length` bytes. */
static void rewrite(struct scan *scan, size_t length, const char *replacement)
{
    buffer_append(&scan->rewritten, scan->copied, (size_t)(scan->at - scan->copied));
    buffer_append_string(&scan->rewritten, replacement);
    scan->at += length;
    scan->copied = scan->at;
}

static const char *scan_string(struct scan *scan)
{
    for (scan->at++; scan->at < scan->end && *scan->at != '"';) {
        if ((unsigned char)*scan->at < 0x20)
            return "a control character in a string must be escaped";
        if (*scan->at != '\\') {
            scan->at++;
        } else if (looking_at(scan, "\\u0000")) {
            rewrite(scan, 6, "\xC0\x80");
        } else if (looking_at(scan, "\\u")) {
            /* cJSON reads anything but four hex digits as U+0000, which would end the string. */
            scan->at += 2;
            for (int i = 0; i < 4; i++, scan->at++)
                if (scan->at == scan->end || !*scan->at || !strchr("0123456789abcdefABCDEF", *scan->at))
                    return "\\u needs four hex digits";
        } else {
            scan->at += scan->at + 1 < scan->end ? 2 : 1;
        }
    }
    if (scan->at == scan->end)
        return "a string is not closed";
    scan->at++;
    return NULL;
}

static bool skip_one_of(struct scan *scan, const char *bytes)
{
    bool found = scan->at < scan->end && *scan->at && strchr(bytes, *scan->at);
    scan->at += found;
    return found;
}

static bool skip_digits(struct scan *scan)
{
    const char *start = scan->at;
    while (scan->at < scan->end && *scan->at >= '0' && *scan->at <= '9')
        scan->at++;
    return scan->at > start;
}

/* cJSON accepts any number that strtod does. A number's original text may be written back, so this checks
 * that the text is valid JSON. */
static bool scan_number(struct scan *scan)
{
    const char *start = scan->at;
    bool plain = false;
    scan->at += *start == '-';
    if (looking_at(scan, "Infinity")) {
        rewrite(scan, 8, "1e999");
    } else if (looking_at(scan, "NaN")) {
        rewrite(scan, 3, "0");
    } else {
        if (!skip_one_of(scan, "0") && !skip_digits(scan))
            return false;
        const char *whole_end = scan->at;
        if (skip_one_of(scan, ".") && !skip_digits(scan))
            return false;
        if (skip_one_of(scan, "eE") && (skip_one_of(scan, "+-"), !skip_digits(scan)))
            return false;
        plain = scan->at == whole_end;
    }
    if (skip_one_of(scan, "0123456789.eE+-IN"))
        return false;
    size_t length = (size_t)(scan->at - start);
    if (!plain || length > EXACT_INTEGER_LENGTH)
        ARRAY_PUSH(&scan->spellings, (struct spelling){scan->numbers, start, length});
    scan->numbers++;
    return true;
}

static const char *find_excess(struct scan *scan, int depth)
{
    const struct json_limits *limits = scan->limits;
    int deepest = limits ? limits->depth : JSON_MAX_DEPTH;
    if (depth > deepest)
        error_format(&scan->excess, "arrays and objects are nested more than %d deep%s", deepest,
                     limits ? "; flatten them, or raise --max-json-depth" : "");
    else if (limits && limits->values_seen > limits->values)
        error_format(&scan->excess, "there are more than %d values; send fewer, or raise --max-json-values",
                     limits->values);
    else
        return NULL;
    return scan->excess.message;
}

/* Returns what is wrong at `scan->at`, or NULL. The grammar is left to cJSON. */
static const char *scan_document(struct scan *scan)
{
    int depth = 0;
    while (scan->at < scan->end) {
        char byte = *scan->at;
        if (byte == '"') {
            const char *problem = scan_string(scan);
            if (problem)
                return problem;
        } else if (byte == '-' || (byte >= '0' && byte <= '9') ||
                   (byte == 'I' && looking_at(scan, "Infinity")) ||
                   (byte == 'N' && looking_at(scan, "NaN"))) {
            const char *start = scan->at;
            if (!scan_number(scan)) {
                scan->at = start;
                return "this is not a number";
            }
        } else {
            bool opens = byte == '[' || byte == '{';
            depth += opens - (byte == ']' || byte == '}');
            if (scan->limits)
                scan->limits->values_seen += opens || byte == ',';
            const char *excess = find_excess(scan, depth);
            if (excess)
                return excess;
            scan->at++;
        }
    }
    return NULL;
}

static void restore_spellings(struct scan *scan, cJSON *item)
{
    for (; item && scan->next_spelling < scan->spellings.count; item = item->next) {
        const struct spelling *spelling = &scan->spellings.items[scan->next_spelling];
        if (item->child) {
            restore_spellings(scan, item->child);
        } else if (cJSON_IsNumber(item) && scan->numbers++ == spelling->ordinal) {
            item->valuestring = memcpy(memory_new(spelling->length + 1, 1), spelling->text, spelling->length);
            if (strchr(item->valuestring, 'N'))
                item->valuedouble = NAN;
            scan->next_spelling++;
        }
    }
}

static void report(struct error *error, const char *text, const char *at, const char *problem)
{
    size_t line = 1;
    const char *line_start = text;
    for (const char *byte = text; byte < at; byte++) {
        if (*byte == '\n') {
            line++;
            line_start = byte + 1;
        }
    }
    error_format(error, "invalid JSON at line %zu, column %td: %s", line, at - line_start + 1, problem);
}

static cJSON *parse_scanned(const char *text, size_t length, struct error *error)
{
    const char *stop = text;
    const char *end = text + length;
    cJSON *root = cJSON_ParseWithLengthOpts(text, length, &stop, false);
    while (root && stop < end && (*stop == ' ' || *stop == '\n' || *stop == '\r' || *stop == '\t'))
        stop++;
    if (root && stop == end)
        return root;
    report(error, text, stop,
           root ? "more text follows the value"
                : "a character or escape is wrong here, or the text ends early");
    cJSON_Delete(root);
    return NULL;
}

cJSON *json_parse(const char *text, size_t length, struct error *error)
{
    return json_parse_within(text, length, NULL, error);
}

cJSON *json_parse_within(const char *text, size_t length, struct json_limits *limits, struct error *error)
{
    if (length == 0) {
        error_format(error, "invalid JSON: the text is empty");
        return NULL;
    }
    size_t valid = utf8_valid_prefix(text, length);
    if (valid < length) {
        report(error, text, text + valid, "the text is not UTF-8");
        return NULL;
    }

    struct scan scan = {.at = text, .end = text + length, .copied = text, .limits = limits};
    const char *problem = scan_document(&scan);
    cJSON *root = NULL;
    if (problem) {
        report(error, text, scan.at, problem);
    } else if (scan.copied == text) {
        root = parse_scanned(text, length, error);
    } else {
        rewrite(&scan, 0, "");
        root = parse_scanned(scan.rewritten.data, scan.rewritten.length, error);
    }
    scan.numbers = 0;
    restore_spellings(&scan, root);
    buffer_free(&scan.rewritten);
    free(scan.spellings.items);
    return root;
}

cJSON *json_parse_file(const char *folder, const char *name, struct error *error)
{
    char *path = file_join(folder, name);
    struct buffer text = {0};
    cJSON *root = NULL;
    if (file_read_text(path, &text, error)) {
        root = json_parse(text.data, text.length, error);
        if (!root)
            error_prefix(error, "%s", path);
    }
    buffer_free(&text);
    free(path);
    return root;
}

bool json_parse_optional_file(const char *folder, const char *name, cJSON **root, struct error *error)
{
    bool exists = file_exists(folder, name);
    *root = exists ? json_parse_file(folder, name, error) : NULL;
    return *root || !exists;
}

void json_set(cJSON *object, const char *key, cJSON *value)
{
    CHECK(value);
    cJSON *old = json_get(object, key);
    old = old ? old : cJSON_GetObjectItemCaseSensitive(object, key);
    if (!old) {
        CHECK(cJSON_AddItemToObject(object, key, value));
        return;
    }
    free(value->string); /* the copy of an object's member still has that member's key */
    value->string = memory_duplicate_string(key);
    CHECK(cJSON_ReplaceItemViaPointer(object, old, value));
}

void json_merge(cJSON *object, const cJSON *changes)
{
    for (const cJSON *member = cJSON_IsObject(changes) ? changes->child : NULL; member;
         member = member->next) {
        cJSON_DeleteItemFromObjectCaseSensitive(object, member->string);
        CHECK(cJSON_AddItemToObject(object, member->string, cJSON_Duplicate(member, true)));
    }
}

cJSON *json_get(const cJSON *object, const char *key)
{
    cJSON *found = NULL;
    if (object && cJSON_IsObject(object))
        for (cJSON *member = object->child; member; member = member->next)
            if (strcmp(member->string, key) == 0)
                found = member;
    return cJSON_IsNull(found) ? NULL : found;
}

const char *json_get_string(const cJSON *object, const char *key)
{
    return cJSON_GetStringValue(json_get(object, key));
}

bool json_is_integer(const cJSON *item)
{
    if (!cJSON_IsNumber(item))
        return false;
    return item->valuestring ? !strpbrk(item->valuestring, ".eEIN")
                             : item->valuedouble == floor(item->valuedouble);
}

bool json_to_integer(const cJSON *item, int64_t *value)
{
    if (!cJSON_IsNumber(item))
        return false;
    if (item->valuestring && json_is_integer(item)) {
        errno = 0;
        *value = strtoll(item->valuestring, NULL, 10);
        return errno == 0;
    }
    if (!(fabs(item->valuedouble) <= 0x1p53) || item->valuedouble != floor(item->valuedouble))
        return false;
    *value = (int64_t)item->valuedouble;
    return true;
}

void json_unpack_text(struct buffer *out, const char *packed)
{
    for (const char *nul; (nul = strstr(packed, "\xC0\x80")); packed = nul + 2) {
        buffer_append(out, packed, (size_t)(nul - packed));
        buffer_append_byte(out, '\0');
    }
    buffer_append_string(out, packed);
}

/* What to call a value in an error. */
static struct error describe(const cJSON *item)
{
    struct error name;
    if (cJSON_IsNumber(item) && item->valuestring)
        error_format(&name, "%.40s", item->valuestring);
    else if (cJSON_IsNumber(item))
        error_format(&name, "%.17g", item->valuedouble);
    else if (cJSON_IsBool(item))
        error_format(&name, "%s", cJSON_IsTrue(item) ? "true" : "false");
    else
        error_format(&name, "%s",
                     cJSON_IsString(item)  ? "a string"
                     : cJSON_IsArray(item) ? "a list"
                                           : "an object");
    return name;
}

bool json_read_bool(const cJSON *object, const char *key, bool *value, struct error *error)
{
    const cJSON *item = json_get(object, key);
    if (!item)
        return true;
    if (!cJSON_IsBool(item))
        return FAIL(error, "%s is %s; it must be true or false", key, describe(item).message);
    *value = cJSON_IsTrue(item);
    return true;
}

bool json_read_int64(const cJSON *object, const char *key, int64_t lowest, int64_t highest, int64_t *value,
                     struct error *error)
{
    const cJSON *item = json_get(object, key);
    int64_t number;
    if (!item)
        return true;
    if (!json_to_integer(item, &number) || number < lowest || number > highest)
        return FAIL(error, "%s is %s; it must be an integer from %" PRId64 " to %" PRId64, key,
                    describe(item).message, lowest, highest);
    *value = number;
    return true;
}

bool json_read_int32(const cJSON *object, const char *key, int32_t lowest, int32_t highest, int32_t *value,
                     struct error *error)
{
    int64_t wide = *value;
    bool ok = json_read_int64(object, key, lowest, highest, &wide, error);
    *value = (int32_t)wide;
    return ok;
}

bool json_read_number(const cJSON *object, const char *key, double lowest, double highest, double *value,
                      struct error *error)
{
    const cJSON *item = json_get(object, key);
    if (!item)
        return true;
    if (!cJSON_IsNumber(item) || !(item->valuedouble >= lowest && item->valuedouble <= highest))
        return FAIL(error, "%s is %s; it must be a number from %g to %g", key, describe(item).message, lowest,
                    highest);
    *value = item->valuedouble;
    return true;
}

bool json_read_string(const cJSON *object, const char *key, const char **value, struct error *error)
{
    const cJSON *item = json_get(object, key);
    if (!item)
        return true;
    if (!cJSON_IsString(item))
        return FAIL(error, "%s is %s; it must be a string", key, describe(item).message);
    *value = item->valuestring;
    return true;
}
