/* The runtime of an exported kernel, in place of TVM's: a thread pool, scratch memory, and checks
   of the CPU and the arguments. linking.py defines THREADS, ISA and NEEDS before this text, and
   appends the kernel's entry points after it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { OK, LACKS_INSTRUCTIONS, BAD_ARGUMENTS, OUT_OF_MEMORY };
enum { MAX_THREADS = 1024, CACHE_LINE = 64, NANOSECONDS_TO_SPIN = 1000000 };

/* These two layouts are TVM's: TVMFFIAny and TVMParallelGroupEnv. */
typedef struct {
    int32_t type, padding;
    union { int64_t integer; double real; const void *pointer; };
} Value;
enum { INTEGER = 1, BOOLEAN = 2, REAL = 3, POINTER = 4 };
typedef struct { void *team; int32_t count; } Group;
typedef int (*Task)(int number, Group *group, void *closure);

/* The threads that run one parallel region. `waiting` counts those at the current barrier, and
   `barriers` the barriers passed. `running` counts the workers that have not finished. */
typedef struct {
    Group group;
    Task task;
    void *closure;
    atomic_int waiting, barriers, running, has_failed;
} Team;

/* A worker is idle while `team` is null. */
typedef struct { _Alignas(CACHE_LINE) Team *_Atomic team; pthread_t thread; } Worker;

typedef struct {
    atomic_int is_taken, sleepers;
    int is_set_up, started, avoided_cpu;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    cpu_set_t allowed;
    Worker workers[MAX_THREADS];
} Pool;

/* All the exported kernels of a process share one pool. Otherwise one kernel's idle threads would
   spin on the cores that the next kernel needs. Libraries from different releases meet here, so the
   symbol's number must change whenever Pool, Team or the way they are used does. */
__attribute__((visibility("default"))) Pool tilewright_pool_1 = {0};
__asm__(".type tilewright_pool_1, %gnu_unique_object");
static Pool *const pool = &tilewright_pool_1;
static atomic_int thread_limit = THREADS;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void run_task(Team *team, int number) {
    if (team->task(number, &team->group, team->closure)) team->has_failed = 1;
}

/* Waits for a team, by spinning at first and then by sleeping, and runs its share of the task. */
static void *worker_main(void *argument) {
    Worker *worker = argument;
    for (;;) {
        int64_t deadline = nanoseconds() + NANOSECONDS_TO_SPIN;
        while (!worker->team && nanoseconds() < deadline) sched_yield();
        if (!worker->team) {
            pthread_mutex_lock(&pool->lock);
            pool->sleepers++;
            while (!worker->team) pthread_cond_wait(&pool->wake, &pool->lock);
            pool->sleepers--;
            pthread_mutex_unlock(&pool->lock);
        }
        Team *team = atomic_exchange(&worker->team, NULL);
        run_task(team, (int)(worker - pool->workers) + 1);
        team->running--;
    }
    return NULL;
}

/* Runs on first use, and in a forked child, which has the pool but none of its threads. */
static void reset_pool(void) {
    for (int n = 0; n < pool->started; n++) pool->workers[n].team = NULL;
    pool->started = pool->sleepers = 0;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    if (sched_getaffinity(0, sizeof pool->allowed, &pool->allowed)) CPU_ZERO(&pool->allowed);
}

static void after_fork(void) {
    reset_pool();
    pool->is_taken = 0;
}

/* Starts any workers that are missing. Returns the size of the team, including the caller. */
static int start_workers(void) {
    if (!pool->is_set_up) {
        reset_pool();
        pool->is_set_up = !pthread_atfork(NULL, NULL, after_fork);
    }
    int wanted = thread_limit, cores = CPU_COUNT(&pool->allowed), here = sched_getcpu();
    if (cores && wanted > cores) wanted = cores;
    if (pool->started < wanted - 1) {
        sigset_t all, before; /* Workers must not receive the application's signals. */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        for (Worker *next = pool->workers + pool->started; pool->started < wanted - 1; next++) {
            if (pthread_create(&next->thread, NULL, worker_main, next)) break;
            pool->started++;
        }
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pool->avoided_cpu = -1;
    }
    /* Keep the workers off the caller's core. Linux can leave one there for a second or more,
       which halves the speed. */
    if (here != pool->avoided_cpu && here >= 0 && cores > 1) {
        cpu_set_t others = pool->allowed;
        CPU_CLR(here, &others);
        for (int n = 0; n < pool->started; n++)
            pthread_setaffinity_np(pool->workers[n].thread, sizeof others, &others);
        pool->avoided_cpu = here;
    }
    return wanted <= pool->started ? wanted : pool->started + 1;
}

static int launch(Task task, void *closure, int unused) {
    (void)unused;
    /* If another thread's call is using the pool, this call runs on its own thread alone. */
    int has_pool = thread_limit > 1 && !atomic_exchange(&pool->is_taken, 1);
    Team team = {.group = {&team, has_pool ? start_workers() : 1}, .task = task, .closure = closure};
    team.running = team.group.count - 1;
    for (int n = 0; n < team.group.count - 1; n++) pool->workers[n].team = &team;
    if (team.group.count > 1 && pool->sleepers) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
    run_task(&team, 0);
    while (team.running) sched_yield();
    if (has_pool) pool->is_taken = 0;
    return -team.has_failed;
}

static int barrier(int number, Group *group) {
    (void)number;
    Team *team = group->team;
    int passed = team->barriers;
    if (++team->waiting == group->count) {
        team->waiting = 0;
        team->barriers++;
    }
    while (team->barriers == passed && !team->has_failed) sched_yield();
    return 0;
}

/* Each thread keeps its scratch memory between calls, since new pages are slow to touch. */
typedef struct Scratch { _Alignas(CACHE_LINE) struct Scratch *next; uint64_t size; } Scratch;
static pthread_key_t spare_scratch;

static void free_scratch(void *list) {
    for (Scratch *block = list, *next; block; block = next) {
        next = block->next;
        free(block);
    }
}

static void *allocate_scratch(int device, int number, uint64_t size, int type, int bits) {
    (void)device, (void)number, (void)type, (void)bits;
    Scratch *block = pthread_getspecific(spare_scratch);
    if (block) pthread_setspecific(spare_scratch, block->next);
    if (!block || block->size < size) {
        free(block);
        size = (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
        if (!(block = aligned_alloc(CACHE_LINE, sizeof *block + size))) return NULL;
        block->size = size;
    }
    return block + 1;
}

static int release_scratch(int device, int number, void *memory) {
    (void)device, (void)number;
    Scratch *block = (Scratch *)memory - 1;
    block->next = pthread_getspecific(spare_scratch);
    if (pthread_setspecific(spare_scratch, block)) free(block);
    return 0;
}

/* The code that TVM generates calls the runtime through these pointers. */
void *__TVMBackendParallelLaunch = launch, *__TVMBackendParallelBarrier = barrier;
void *__TVMBackendAllocWorkspace = allocate_scratch, *__TVMBackendFreeWorkspace = release_scratch;
int __tvm_ffi_main(void *module, const Value *arguments, int32_t count, Value *result);

/* OK, or the reason why the kernel cannot run in this process. */
static int load_status;

__attribute__((constructor)) static void set_up(void) {
    if (pthread_key_create(&spare_scratch, free_scratch)) load_status = OUT_OF_MEMORY;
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

/* Checks the arrays, and runs the kernel. Returns a status. */
static int call(const Value *arguments, int count, const Span *spans, int arrays) {
    if (load_status) return load_status;
    for (const Span *a = spans; a < spans + arrays; a++)
        if (!a->start || a->elements < 1 || a->elements > INT32_MAX) return BAD_ARGUMENTS;
    for (const Span *a = spans; a < spans + arrays; a++)
        for (const Span *b = spans; b < spans + arrays; b++)
            if (a != b && (a->is_written || b->is_written)
                && (uintptr_t)b->start - (uintptr_t)a->start < (size_t)a->elements * a->itemsize)
                return BAD_ARGUMENTS;
    Value result = {0};
    return __tvm_ffi_main(NULL, arguments, count, &result) ? OUT_OF_MEMORY : OK;
}

/* Maps an invalid size to 0, so that two negative sizes cannot multiply to a valid count. */
static inline double extent(double size) { return size < 1 ? 0 : size; }

static void limit_threads(int count) {
    thread_limit = count < 1 ? THREADS : count < MAX_THREADS ? count : MAX_THREADS;
}

static const char *status_message(int status) {
    switch (status) {
    case OK: return "no error";
    case LACKS_INSTRUCTIONS: return "the kernel needs " ISA " instructions, which this CPU lacks";
    case BAD_ARGUMENTS: return "an array is null, empty or too large, or overlaps a written one";
    case OUT_OF_MEMORY: return "there is no memory for the kernel's temporaries";
    default: return "unknown status";
    }
}
