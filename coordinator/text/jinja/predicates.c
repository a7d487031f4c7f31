/* Jinja's tests: what may follow `is`, and what `select` and its relatives name. */
#include "coordinator/text/jinja/builtin.h"

#define KIND(name) (1 << VALUE_##name)
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT))
#define VIEWS (KIND(DICT_KEYS) | KIND(DICT_VALUES) | KIND(DICT_ITEMS))

static struct value has_kind(const struct call *call)
{
    return boolean_value((call->variant & (1 << call->self.kind)) != 0);
}

static struct value is_boolean(const struct call *call)
{
    return boolean_value(call->self.kind == VALUE_BOOLEAN && call->self.integer == call->variant);
}

static struct value compares(const struct call *call)
{
    return boolean_value(
        jinja_compare(call->context, (enum operation)call->variant, call->self, call->arguments[0]));
}

static struct value leaves_remainder(const struct call *call)
{
    struct value divisor = call->arguments[0].kind == VALUE_MISSING ? integer_value(2) : call->arguments[0];
    struct value remainder = jinja_calculate(call->context, OPERATION_MODULO, call->self, divisor);
    return boolean_value(jinja_equal(call->context, remainder, integer_value(call->variant)));
}

static struct value has_case(const struct call *call)
{
    return boolean_value(
        jinja_has_case(call->context, jinja_str(call->context, call->self), (enum letter_case)call->variant));
}

/* Python's `is`. Equal numbers and strings count as one object. */
static struct value is_same(const struct call *call)
{
    struct value self = call->self;
    struct value other = call->arguments[0];
    if (self.kind != other.kind || self.kind == VALUE_UNDEFINED)
        return boolean_value(false);
    if (holds_list(self))
        return boolean_value(self.list.items == other.list.items && self.list.count == other.list.count);
    return boolean_value(self.kind == VALUE_DICT ? self.dict == other.dict
                                                 : jinja_equal(call->context, self, other));
}

static struct value is_escaped(const struct call *call)
{
    return boolean_value(call->self.markup);
}

static struct value names_filter(const struct call *call)
{
    return boolean_value(call->self.kind == VALUE_STRING && jinja_find_filter(call->self.text));
}

static struct value names_test(const struct call *call)
{
    return boolean_value(call->self.kind == VALUE_STRING && jinja_find_test(call->self.text));
}

const struct builtin jinja_tests[] = {
    {"defined", has_kind, "", ~KIND(UNDEFINED)},
    {"undefined", has_kind, "", KIND(UNDEFINED)},
    {"none", has_kind, "", KIND(NONE)},
    {"boolean", has_kind, "", KIND(BOOLEAN)},
    {"integer", has_kind, "", KIND(INTEGER) | KIND(HUGE_INTEGER)},
    {"float", has_kind, "", KIND(FLOAT)},
    {"number", has_kind, "", KIND(BOOLEAN) | KIND(INTEGER) | KIND(HUGE_INTEGER) | KIND(FLOAT)},
    {"string", has_kind, "", KIND(STRING)},
    {"mapping", has_kind, "", KIND(DICT)},
    {"sequence", has_kind, "", SEQUENCES},
    {"iterable", has_kind, "", SEQUENCES | VIEWS | KIND(GENERATOR) | KIND(LOOP)},
    {"callable", has_kind, "", KIND(UNDEFINED) | KIND(MACRO) | KIND(FUNCTION) | KIND(LOOP)},
    {"true", is_boolean, "", true},
    {"false", is_boolean, "", false},
    {"even", leaves_remainder, "", 0},
    {"odd", leaves_remainder, "", 1},
    {"divisibleby", leaves_remainder, "num", 0},
    {"lower", has_case, "", CASE_LOWER},
    {"upper", has_case, "", CASE_UPPER},
    {"sameas", is_same, "other", 0},
    {"escaped", is_escaped, "", 0},
    {"filter", names_filter, "", 0},
    {"test", names_test, "", 0},
    {"in", compares, "seq", OPERATION_IN},
    {"==", compares, "other", OPERATION_EQUAL},
    {"eq", compares, "other", OPERATION_EQUAL},
    {"equalto", compares, "other", OPERATION_EQUAL},
    {"!=", compares, "other", OPERATION_NOT_EQUAL},
    {"ne", compares, "other", OPERATION_NOT_EQUAL},
    {"<", compares, "other", OPERATION_LESS},
    {"lt", compares, "other", OPERATION_LESS},
    {"lessthan", compares, "other", OPERATION_LESS},
    {"<=", compares, "other", OPERATION_LESS_OR_EQUAL},
    {"le", compares, "other", OPERATION_LESS_OR_EQUAL},
    {">", compares, "other", OPERATION_GREATER},
    {"gt", compares, "other", OPERATION_GREATER},
    {"greaterthan", compares, "other", OPERATION_GREATER},
    {">=", compares, "other", OPERATION_GREATER_OR_EQUAL},
    {"ge", compares, "other", OPERATION_GREATER_OR_EQUAL},
    {0},
};
