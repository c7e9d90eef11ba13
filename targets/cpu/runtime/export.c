/* What an exported library adds to runtime.c: checks of the CPU and of the arguments, and statuses.
   linking.py defines THREADS, ISA, NEEDS, ERRORS and the four names of the runtime's functions
   before this text, and appends the kernel's entry points after it. */
#include <math.h>
#include <stdbool.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

/* The statuses from FAILED_CHECK on stand for the kernel's own checks, which ERRORS describes. */
enum { OK, LACKS_INSTRUCTIONS, BAD_ARGUMENTS, OUT_OF_MEMORY, FAILED_CHECK };

/* The dynamic linker binds a unique symbol to one definition, even among libraries that were opened
   with RTLD_LOCAL. */
__attribute__((visibility("default"))) Pool tilewright_pool_1 = {0};
__attribute__((visibility("default"))) Process tilewright_process_1 = {.once = PTHREAD_ONCE_INIT};
__asm__(".type tilewright_pool_1, %gnu_unique_object");
__asm__(".type tilewright_process_1, %gnu_unique_object");

/* The kernel's code calls the runtime by these names. */
__typeof__(launch) ParallelLaunch __attribute__((alias("launch")));
__typeof__(barrier) ParallelBarrier __attribute__((alias("barrier")));
__typeof__(allocate_scratch) AllocWorkspace __attribute__((alias("allocate_scratch")));
__typeof__(release_scratch) FreeWorkspace __attribute__((alias("release_scratch")));
int __tvm_ffi_main(void *module, const Value *arguments, int32_t count, Value *result);

/* OK, or the reason why the kernel cannot run in this process. */
static int load_status;

__attribute__((constructor)) static void set_up(void) {
    if (!attach(&tilewright_pool_1, &tilewright_process_1, THREADS)) load_status = OUT_OF_MEMORY;
#ifdef __x86_64__
    static const struct { unsigned leaf, subleaf, reg, bit, states; } needs[] = {NEEDS {0}};
    unsigned found[4] = {0}, states = 0, unused;
    /* XCR0 tells whether the operating system saves the wide vector registers. */
    if (__get_cpuid(1, found, found + 1, found + 2, found + 3) && found[2] & bit_OSXSAVE)
        __asm__("xgetbv" : "=a"(states), "=d"(unused) : "c"(0));
    for (int n = 0; needs[n].leaf; n++)
        if (!__get_cpuid_count(needs[n].leaf, needs[n].subleaf, found, found + 1, found + 2, found + 3)
            || !(found[needs[n].reg] >> needs[n].bit & 1) || ~states & needs[n].states)
            load_status = LACKS_INSTRUCTIONS;
#endif
}

/* An array argument. Its element count is a double, so that a product of sizes cannot overflow. */
typedef struct { const void *start; double elements; size_t itemsize; int is_written; } Span;

/* Maps an invalid size to NaN, which no other factor of an element count can hide. */
static inline double extent(double size) { return size >= 0 && size <= INT32_MAX ? size : NAN; }

static bool are_valid(const Span *spans, int count) {
    for (const Span *a = spans; a < spans + count; a++)
        if (!(a->elements <= INT32_MAX) || (a->elements && !a->start)) return false;
    for (const Span *a = spans; a < spans + count; a++)
        for (const Span *b = spans; b < spans + count; b++)
            if (a != b && (a->is_written || b->is_written) && b->elements
                && (uintptr_t)b->start - (uintptr_t)a->start < (size_t)a->elements * a->itemsize)
                return false;
    return true;
}

/* Runs the kernel, and returns a status. If it has checks, its last argument is `failed_check`. */
static int call(const Value *arguments, int count, const int32_t *failed_check) {
    Value result = {0};
    if (__tvm_ffi_main(NULL, arguments, count, &result)) return OUT_OF_MEMORY;
    return *failed_check ? FAILED_CHECK + *failed_check - 1 : OK;
}

static void limit_threads(int count) {
    thread_limit = count < 1 ? THREADS : count < MAX_THREADS ? count : MAX_THREADS;
}

static const char *status_message(int status) {
    static const char *const messages[] = {
        [OK] = "no error",
        [LACKS_INSTRUCTIONS] = "the kernel needs " ISA " instructions, which this CPU lacks",
        [BAD_ARGUMENTS] = "a size is negative or too large, or an array is null or overlaps a written one",
        [OUT_OF_MEMORY] = "there is no memory for the kernel's temporaries",
        ERRORS
    };
    return (size_t)status < sizeof messages / sizeof *messages ? messages[status] : "unknown status";
}
