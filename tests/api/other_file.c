#include <cuflow.h>

void end_in_another_file(void)
{
    cuflow_phase_end();
}
