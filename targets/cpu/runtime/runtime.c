/* What an exported kernel needs around it: threads, scratch memory, and a look at the CPU. */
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
enum { MOST_THREADS = 1024, CACHE_LINE = 64, NANOSECONDS_TO_SPIN = 1000000 };

/* These two layouts are TVM's: TVMFFIAny and TVMParallelGroupEnv. */
typedef struct {
    int32_t type, padding;
    union { int64_t integer; double real; const void *pointer; };
} Any;
enum { INTEGER = 1, BOOLEAN = 2, REAL = 3, POINTER = 4 };
typedef struct { void *team; int32_t count; } Group;
typedef int (*Task)(int number, Group *group, void *closure);

typedef struct {
    Group group;
    Task task;
    void *closure;
    atomic_int waiting, barriers, running, has_failed;
} Team;

typedef struct { _Alignas(CACHE_LINE) Team *_Atomic team; pthread_t thread; } Worker;

typedef struct {
    atomic_int is_taken, sleepers;
    int is_set_up, started, avoided_cpu;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    cpu_set_t allowed;
    Worker workers[MOST_THREADS];
} Pool;

/* One pool serves all the kernels of a process, or the idle threads of one would spin against the
   busy ones of the next. The name must change whenever Pool, Team or their use does. */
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

static void *serve(void *own) {
    Worker *worker = own;
    for (;;) {
        int64_t bedtime = nanoseconds() + NANOSECONDS_TO_SPIN;
        while (!worker->team && nanoseconds() < bedtime) sched_yield();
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

/* Also run in a forked child, which has the pool but none of its threads. */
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

/* Gives how many threads there are for a team, with the caller. */
static int recruit(void) {
    if (!pool->is_set_up) {
        reset_pool();
        pool->is_set_up = !pthread_atfork(NULL, NULL, after_fork);
    }
    int wanted = thread_limit, cores = CPU_COUNT(&pool->allowed), here = sched_getcpu();
    if (cores && wanted > cores) wanted = cores;
    if (pool->started < wanted - 1) {
        sigset_t all, before; /* The application's signals are not for our threads. */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        for (Worker *next = pool->workers + pool->started; pool->started < wanted - 1; next++) {
            if (pthread_create(&next->thread, NULL, serve, next)) break;
            pool->started++;
        }
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pool->avoided_cpu = -1;
    }
    /* Linux can leave a worker on the caller's core for a second or more, at half the speed. */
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
    /* While another thread's call has the pool, this one does its work alone. */
    int has_pool = thread_limit > 1 && !atomic_exchange(&pool->is_taken, 1);
    Team team = {.group = {&team, has_pool ? recruit() : 1}, .task = task, .closure = closure};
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

static void *take_scratch(int device, int number, uint64_t size, int type, int bits) {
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

static int return_scratch(int device, int number, void *memory) {
    (void)device, (void)number;
    Scratch *block = (Scratch *)memory - 1;
    block->next = pthread_getspecific(spare_scratch);
    if (pthread_setspecific(spare_scratch, block)) free(block);
    return 0;
}

/* TVM's code calls through these. */
void *__TVMBackendParallelLaunch = launch, *__TVMBackendParallelBarrier = barrier;
void *__TVMBackendAllocWorkspace = take_scratch, *__TVMBackendFreeWorkspace = return_scratch;
int __tvm_ffi_main(void *module, const Any *arguments, int32_t count, Any *result);

static int readiness;

__attribute__((constructor)) static void set_up(void) {
    if (pthread_key_create(&spare_scratch, free_scratch)) readiness = OUT_OF_MEMORY;
#ifdef __x86_64__
    static const struct { unsigned leaf, subleaf, reg, bit, states; } needs[] = {NEEDS {0}};
    unsigned found[4] = {0}, states = 0, unused;
    /* The system must also save the wide registers. */
    if (__get_cpuid(1, found, found + 1, found + 2, found + 3) && found[2] & bit_OSXSAVE)
        __asm__("xgetbv" : "=a"(states), "=d"(unused) : "c"(0));
    for (int n = 0; needs[n].leaf; n++)
        if (!__get_cpuid_count(needs[n].leaf, needs[n].subleaf, found, found + 1, found + 2, found + 3)
            || !(found[needs[n].reg] >> needs[n].bit & 1) || ~states & needs[n].states)
            readiness = LACKS_INSTRUCTIONS;
#endif
}

typedef struct { const void *start; double cells; size_t itemsize; int is_written; } Span;

static int call(const Any *arguments, int count, const Span *spans, int arrays) {
    if (readiness) return readiness;
    for (const Span *a = spans; a < spans + arrays; a++)
        if (!a->start || a->cells < 1 || a->cells > INT32_MAX) return BAD_ARGUMENTS;
    for (const Span *a = spans; a < spans + arrays; a++)
        for (const Span *b = spans; b < spans + arrays; b++)
            if (a != b && (a->is_written || b->is_written)
                && (uintptr_t)b->start - (uintptr_t)a->start < (size_t)a->cells * a->itemsize)
                return BAD_ARGUMENTS;
    Any result = {0};
    return __tvm_ffi_main(NULL, arguments, count, &result) ? OUT_OF_MEMORY : OK;
}

static inline double extent(double size) { return size < 1 ? 0 : size; }

static void limit_threads(int count) {
    thread_limit = count < 1 ? THREADS : count < MOST_THREADS ? count : MOST_THREADS;
}

static const char *explain(int status) {
    switch (status) {
    case OK: return "no error";
    case LACKS_INSTRUCTIONS: return "the kernel needs " ISA " instructions, which this CPU lacks";
    case BAD_ARGUMENTS: return "an array is null, empty or too large, or overlaps a written one";
    case OUT_OF_MEMORY: return "there is no memory for the kernel's temporaries";
    default: return "unknown status";
    }
}
