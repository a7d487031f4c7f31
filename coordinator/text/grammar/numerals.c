#include "coordinator/text/grammar/numerals.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "coordinator/text/grammar/interner.h"

#define MAX_INTEGER_DIGITS 20
#define EXACT_DIGITS 15 /* of a double */
#define MAX_FACTOR 1000

void numeral_write(struct buffer *out, const cJSON *number)
{
    double value = number->valuedouble;
    if (value == 0 || (number->valuestring && json_is_integer(number))) {
        buffer_append_string(out, value == 0 ? "0" : number->valuestring);
        return;
    }
    size_t start = out->length;
    int decimals = fabs(value) < 1 ? (int)-log10(fabs(value)) : 0;
    do {
        buffer_truncate(out, start);
        buffer_printf(out, "%.*f", decimals++, value);
    } while (strtod(out->data + start, NULL) != value);
}

/* What an automaton remembers of the text so far. */
struct progress {
    int32_t negative;
    int32_t in_fraction;
    int32_t digits;
    int32_t value;
};

struct reader {
    /* False if the character cannot follow. */
    bool (*read)(const struct reader *reader, struct progress *progress, char character);
    bool (*accepts)(const struct reader *reader, struct progress progress);

    bool fractions;
    struct numeral {
        bool negative;
        const char *whole;
        int32_t whole_length;
        const char *fraction;
        int32_t fraction_length;
    } numeral;
    int side;
    bool inclusive;
    int32_t factor; /* the numeral's digits as one integer, without the decimal point */
};

static struct numeral split(const char *text)
{
    struct numeral numeral = {.negative = *text == '-', .whole = text + (*text == '-')};
    numeral.whole_length = (int32_t)strcspn(numeral.whole, ".");
    numeral.fraction = numeral.whole + numeral.whole_length + (numeral.whole[numeral.whole_length] == '.');
    numeral.fraction_length = (int32_t)strlen(numeral.fraction);
    return numeral;
}

static bool explore(struct dfa *dfa, const struct reader *reader, struct budget *budget)
{
    dfa_free(dfa);
    struct interner states = {0};
    interner_add(&states, &(struct progress){0}, sizeof(struct progress));
    bool ok = true;
    for (uint32_t state = 0; ok && state < states.keys.count; state++) {
        size_t size;
        struct progress progress = *(const struct progress *)interner_key(&states, state, &size);
        dfa_add_state(dfa, reader->accepts(reader, progress));
        for (const char *character = "-.0123456789"; *character; character++) {
            struct progress next = progress;
            if (reader->read(reader, &next, *character))
                dfa_add_edge(dfa, *character, *character, interner_add(&states, &next, sizeof next));
        }
        ok = budget_spend(budget, 100);
    }
    interner_free(&states);
    return ok;
}

/* The flags that `read_plain` keeps in `progress.value`. Its count in `progress.digits` leaves out a zero
 * before the decimal point. */
enum {
    NEEDS_DIGIT = 0,
    HAS_DIGIT = 1,
    NONZERO = 2,
};

static bool read_plain(const struct reader *reader, struct progress *progress, char character)
{
    if (character == '-')
        return !progress->in_fraction && progress->value == NEEDS_DIGIT && !progress->negative++;
    if (character == '.') {
        bool after_digit = progress->value & HAS_DIGIT;
        progress->value &= ~HAS_DIGIT;
        return reader->fractions && after_digit && !progress->in_fraction++;
    }
    if (!progress->in_fraction && progress->value == HAS_DIGIT)
        return false; /* a leading zero */
    progress->value |= HAS_DIGIT | (character == '0' ? 0 : NONZERO);
    progress->digits += progress->in_fraction || progress->value & NONZERO;
    progress->negative &= !(progress->value & NONZERO); /* the sign matters only to keep out -0 */
    return progress->digits <= (progress->in_fraction ? EXACT_DIGITS : MAX_INTEGER_DIGITS);
}

static bool accepts_plain(const struct reader *reader, struct progress progress)
{
    (void)reader;
    return progress.value & HAS_DIGIT && !progress.negative;
}

bool numerals_plain(struct dfa *dfa, bool fractions, struct budget *budget)
{
    return explore(dfa, &(struct reader){read_plain, accepts_plain, .fractions = fractions}, budget);
}

/* Here `value` is the sign of the first difference from the bound's digits. */
static bool read_against_bound(const struct reader *reader, struct progress *progress, char character)
{
    const struct numeral *bound = &reader->numeral;
    if (character == '-')
        return !progress->in_fraction && progress->digits == 0 && !progress->negative++;
    if (character == '.') {
        progress->value = progress->digits < bound->whole_length ? -1 : progress->value;
        progress->digits = 0;
        return !progress->in_fraction++;
    }
    bool beyond = progress->digits == (progress->in_fraction ? bound->fraction_length : bound->whole_length);
    int other = beyond ? '0' : (progress->in_fraction ? bound->fraction : bound->whole)[progress->digits];
    if (beyond && !progress->in_fraction)
        progress->value = 1;
    else if (progress->value == 0)
        progress->value = (character > other) - (character < other);
    progress->digits = progress->in_fraction && progress->value != 0 ? 0 : progress->digits + !beyond;
    return true;
}

static bool accepts_against_bound(const struct reader *reader, struct progress progress)
{
    if (!progress.in_fraction)
        read_against_bound(reader, &progress, '.');
    int magnitude = progress.value ? progress.value : -(progress.digits < reader->numeral.fraction_length);
    int order =
        (progress.negative ? -1 : 1) * (progress.negative == reader->numeral.negative ? magnitude : 1);
    return order == reader->side || (order == 0 && reader->inclusive);
}

bool numerals_beyond(struct dfa *dfa, const cJSON *bound, int side, bool inclusive, struct budget *budget)
{
    struct buffer text = {0};
    numeral_write(&text, bound);
    struct reader reader = {read_against_bound, accepts_against_bound, .numeral = split(text.data),
                            .side = side, .inclusive = inclusive};
    bool ok = explore(dfa, &reader, budget);
    buffer_free(&text);
    return ok;
}

/* Here `value` is a remainder, and `digits` are those after the point. */
static bool read_multiple(const struct reader *reader, struct progress *progress, char character)
{
    if (character == '-' || character == '.')
        return character == '-' || !progress->in_fraction++;
    if (progress->in_fraction && progress->digits == reader->numeral.fraction_length)
        return character == '0';
    progress->digits += progress->in_fraction;
    progress->value = (10 * progress->value + character - '0') % reader->factor;
    return true;
}

static bool accepts_multiple(const struct reader *reader, struct progress progress)
{
    for (; progress.digits < reader->numeral.fraction_length; progress.digits++)
        progress.value = 10 * progress.value % reader->factor;
    return progress.value == 0;
}

bool numerals_multiple_of(struct dfa *dfa, const cJSON *factor, struct budget *budget)
{
    struct buffer text = {0};
    numeral_write(&text, factor);
    struct reader reader = {read_multiple, accepts_multiple, .numeral = split(text.data)};
    for (const char *digit = reader.numeral.whole; *digit && reader.factor <= MAX_FACTOR; digit++)
        reader.factor = *digit == '.' ? reader.factor : 10 * reader.factor + *digit - '0';
    bool ok = !reader.numeral.negative && reader.factor > 0 && reader.factor <= MAX_FACTOR &&
              reader.numeral.fraction_length <= EXACT_DIGITS;
    ok = ok ? explore(dfa, &reader, budget)
            : FAIL(budget->error, "multipleOf is %g; it must be above 0, and at most %d without its point",
                   factor->valuedouble, MAX_FACTOR);
    buffer_free(&text);
    return ok;
}
