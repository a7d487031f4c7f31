/* In a file of its own, so that the host harness can link another answer: there the check is slow, and most
 * tests have no use for it. */
#include "kernels/cuda/backend.h"

bool cuda_start_check_is_wanted(void)
{
    return true;
}
