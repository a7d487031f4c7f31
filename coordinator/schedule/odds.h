/* The chance that a kind of guess is right, from how such guesses have fared lately. */
#pragma once

#include <stdbool.h>

/* All zeros has seen none. */
struct odds {
    float right;
    float tries;
};

/* Each try makes the earlier ones count a little less, so about the last 30 matter. */
static inline void odds_note(struct odds *odds, bool was_right)
{
    const float kept = 0.97F;
    *odds = (struct odds){odds->right * kept + (float)was_right, odds->tries * kept + 1};
}

/* `usual` is the chance before any try, and counts as much as a few tries do. */
static inline float odds_chance(struct odds odds, float usual)
{
    const float weight = 4;
    return (odds.right + usual * weight) / (odds.tries + weight);
}
