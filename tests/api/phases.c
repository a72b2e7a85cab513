/* Built as C and as C++, together with other_file.c. */
#include <cuflow.h>
#include <pthread.h>

void end_in_another_file(void);

static void *work(void *unused)
{
    int step;
    for (step = 0; step < 100; step++) {
        cuflow_phase_begin("worker");
        end_in_another_file();
    }
    return unused;
}

int main(void)
{
    char name[] = "outer";
    pthread_t threads[4];
    int at;
    /* They race to find the recorder. */
    for (at = 0; at < 4; at++)
        pthread_create(&threads[at], NULL, work, NULL);
    cuflow_phase_end();
    cuflow_phase_begin(name);
    name[0] = '?';
    {
#ifdef __cplusplus
        cuflow::Phase inner("inner");
#else
        cuflow_phase_begin("inner");
        cuflow_phase_end();
#endif
    }
    cuflow_phase_end();
    for (at = 0; at < 4; at++)
        pthread_join(threads[at], NULL);
    return 0;
}
