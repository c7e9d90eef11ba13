/* tw_main, for sse2 and up to 1 threads. Link with -ltw_main. */
#ifndef tw_main_H
#define tw_main_H
#include <stdbool.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

/* Arrays are dense and row-major. One that is written must not overlap another. One that is
   empty may be null.
     in_Table: float32[4]
     in_Rows: int32[(value_n + 1) // 2]
     out_Y: float32[value_n]
   Returns 0, or a status for tw_main_error. Any number of threads may call it at once. */
int tw_main(const float *in_Table, const int32_t *in_Rows, float *out_Y, int64_t value_n);

/* Returns 0 if this CPU can run the kernel, or the status that a call would return. */
int tw_main_check(void);

const char *tw_main_error(int status);

/* The most threads that one call uses; 0 restores the default. */
void tw_main_set_threads(int count);

#ifdef __cplusplus
}
#endif
#endif
