/* Takes the place of kernels/cuda/start_check_wanted.c in each of the harness's plug-ins. */
#include "tests/cuda_host/harness.h"

extern "C" bool cuda_start_check_is_wanted()
{
    return harness::setting("TRIREME_HARNESS_START_CHECK", 0) != 0;
}
