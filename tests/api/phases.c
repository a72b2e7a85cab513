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

static void window(void)
{
    cuflow_phase_begin("before");
    cuflow_phase_end();
    cuflow_start();
    cuflow_start();
    cuflow_phase_begin("between");
    cuflow_phase_end();
    cuflow_stop();
    cuflow_phase_begin("after");
    cuflow_phase_end();
}

int main(int count, char **words)
{
    char name[] = "outer";
    pthread_t threads[4];
    int at;
    if (count > 1 && words[1]) {
        window();
        window();
        return 0;
    }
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
