/* A JSON schema in disjunctive form. A clause is the keywords of one schema object, without its subschemas.
 * $ref, allOf, anyOf, oneOf, not, if and dependencies combine clauses, so a value has alternatives, each a
 * set of clauses that all apply. */
#pragma once

#include "base/json.h"
#include "coordinator/text/grammar/dfa.h"
#include "coordinator/text/grammar/interner.h"
#include "coordinator/text/tools/argument_types.h"

/* The keywords of the schemas that negation.c makes. They are not UTF-8, so no request can have them. */
#define OWN_IS "\xFF+"     /* the value fits the schema that is this member's child */
#define OWN_IS_NOT "\xFF-" /* it does not */
#define OWN_TYPES "\xFF:"  /* a set of types, as a number */
#define OWN_EXCEPT "\xFF!" /* a list of strings and numbers that the value is not */
#define OWN_UNLIKE "\xFF~" /* a pattern that the value does not match */
#define OWN_NO_MULTIPLE_OF "\xFF%"

enum keyword {
    KEY_REF,
    KEY_ALL_OF,
    KEY_ANY_OF,
    KEY_ONE_OF,
    KEY_TYPE,
    KEY_ENUM,
    KEY_CONST,
    KEY_MINIMUM,
    KEY_EXCLUSIVE_MINIMUM,
    KEY_MAXIMUM,
    KEY_EXCLUSIVE_MAXIMUM,
    KEY_MULTIPLE_OF,
    KEY_MIN_LENGTH,
    KEY_MAX_LENGTH,
    KEY_PATTERN,
    KEY_FORMAT,
    KEY_PREFIX_ITEMS,
    KEY_ITEMS,
    KEY_ADDITIONAL_ITEMS,
    KEY_MIN_ITEMS,
    KEY_MAX_ITEMS,
    KEY_PROPERTIES,
    KEY_PATTERN_PROPERTIES,
    KEY_ADDITIONAL_PROPERTIES,
    KEY_PROPERTY_NAMES,
    KEY_REQUIRED,
    KEY_DISCRIMINATOR,
    KEY_MIN_PROPERTIES,
    KEY_MAX_PROPERTIES,
    KEY_UNIQUE_ITEMS,
    KEY_NOT,
    KEY_IF,
    KEY_THEN,
    KEY_ELSE,
    KEY_DEPENDENT_REQUIRED,
    KEY_DEPENDENT_SCHEMAS,
    KEY_DEPENDENCIES,
    KEY_IS,
    KEY_IS_NOT,
    KEY_TYPES,
    KEY_EXCEPT,
    KEY_UNLIKE,
    KEY_NO_MULTIPLE_OF,
    KEYWORD_COUNT,
};

struct name_pattern {
    struct dfa narrow;
    struct dfa wide;
    const cJSON *schema;
};

struct clause {
    const cJSON *json;
    const cJSON *keywords[KEYWORD_COUNT]; /* each has been checked for its form */
    unsigned types;                       /* the types that the clause allows */
    unsigned constrained;                 /* the types that its other keywords constrain */
    struct interner property_names;       /* each with its terminating NUL */
    ARRAY(const cJSON *) property_schemas;
    ARRAY(struct name_pattern) patterns;
    ARRAY(const char *) required;

    enum {
        UNEXPANDED,
        EXPANDING,
        EXPANDED
    } progress;
    struct id_list alternatives;
};

/* Set the first two members, and leave the others zero. */
struct schema {
    const cJSON *root;
    struct budget *budget;
    struct interner places; /* each key is a clause's `json` pointer */
    ARRAY(struct clause *) clauses;
    struct interner sets; /* each key is an alternative: the numbers of its clauses */
    int depth;
    bool has_followed_reference;

    ARRAY(cJSON *) made;     /* by negation.c */
    struct interner negated; /* each key is the address of a part of the schema */
    ARRAY(const cJSON *) negations;
    const char *unnegated; /* NULL, or the first keyword for which a negation has no branch */
    /* A proof that no value fits needs all values that might, while negations leave some out. So proofs use
     * a second, loose reading of the schema, where oneOf is anyOf, and not, if and dependencies say nothing.
     */
    struct schema *loose;
    bool is_loose;
};

void schema_free(struct schema *schema);

/* Prefixes the error with the clause's path in the schema, and returns false. */
bool schema_blame(const struct schema *schema, const struct clause *clause);

/* The clauses of one alternative. Free `items` when done. */
struct clause_list {
    struct clause **items;
    size_t count;
    size_t capacity;
    unsigned types; /* the types that all the clauses allow */
};

struct clause_list schema_clauses(const struct schema *schema, uint32_t alternative);

/* The part of the schema that a $ref names, or NULL with the error set. */
const cJSON *schema_resolve(struct schema *schema, const char *reference);

/* Sets `alternatives` to those of an unconstrained value. */
void schema_allow_all(struct schema *schema, struct id_list *alternatives);
/* Narrows `alternatives` to values that also fit `json`, a part of the schema or NULL. */
bool schema_narrow(struct schema *schema, struct id_list *alternatives, const cJSON *json);
/* Sets `alternatives` to those for the value of a property. */
bool schema_of_property(struct schema *schema, const struct clause_list *clauses, const char *name,
                        struct id_list *alternatives);

/* The tightest of the clauses' bounds on a count. In `enum keyword`, the upper bound's keyword follows
 * `lower`. */
void clauses_count_bounds(const struct clause_list *clauses, enum keyword lower, uint32_t *least,
                          uint32_t *most);

/* In clause_read.c. */

/* Fills a clause of which only `json` is set. A keyword that would not be enforced is an error that names
 * it. */
bool clause_read(struct clause *clause, struct budget *budget);
void clause_free(struct clause *clause);

/* In clause_values.c. */

struct value_list {
    const cJSON **items;
    size_t count;
    size_t capacity;
};

/* Returns false if no clause has an enum or a const. Otherwise appends the values that every clause's type,
 * enum and const allow; the caller must check whether the budget ran out. */
bool clauses_list_values(const struct clause_list *clauses, struct value_list *values, struct budget *budget);
/* Tries to prove that no value which fits the keywords of `parent` fits two branches of its oneOf. */
bool schema_prove_exclusive(struct schema *schema, const cJSON *parent, const cJSON *first,
                            const cJSON *second, bool *exclusive);

/* In negation.c. Each returns a schema that `schema` owns, or NULL with the error set. */

const cJSON *schema_negation(struct schema *schema, const cJSON *json);
/* For the clause's if, then and else. */
const cJSON *schema_condition(struct schema *schema, const struct clause *clause);
/* For one member of dependentRequired, dependentSchemas or dependencies. */
const cJSON *schema_dependency(struct schema *schema, const cJSON *member);
