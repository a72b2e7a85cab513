/* Stands in for another tool, or for an earlier recorder whose table ends after its first function. */
#include <stdio.h>

__attribute__((constructor)) static void announce(void)
{
    puts("loaded");
}

static int begin(const char *name)
{
    return puts(name);
}

static int beyond_the_table(void)
{
    return puts("beyond the table");
}

const void *cuflow_get_table(void)
{
    static const void *table[] = {(void *)(2 * sizeof(void *)), begin, beyond_the_table};
    return table;
}
