/* The runtime of every CPU kernel, in place of TVM's: a thread pool and scratch memory.

   Each exported library has a copy of this code, followed by export.c. Kernels that are compiled in
   a Python process use a copy that is followed by jit.c. All the copies in a process share their
   state. After a change to this file or to jit.c, run generate_assembly.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_THREADS = 1024, CACHE_LINE = 64 };
enum { NANOSECONDS_TO_SPIN = 300000, NANOSECONDS_UNTIL_SLEEP = 1000000 };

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

typedef struct { pthread_once_t once; int is_ready; pthread_key_t scratch; } Process;

/* These point at the symbols tilewright_pool_1 and tilewright_process_1, of which a process has one
   each. With a pool for each kernel, one kernel's idle threads would spin on the cores that the next
   needs. Libraries from different releases meet here, so a symbol's number must change whenever its
   types or the way they are used do. Team belongs to the first symbol, and Scratch to the second. */
static Pool *pool;
static Process *process;

/* The settings of this copy of the runtime. */
static atomic_int thread_limit;
static int may_exceed_cores;
static atomic_int shares_cores;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* One turn of a wait that began at `since`. A yield may give the core to another process for
   milliseconds, so a short wait only spins, unless the pool's threads have to share cores. */
static void relax(int64_t since) {
    if (shares_cores || nanoseconds() - since > NANOSECONDS_TO_SPIN) sched_yield();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#endif
}

static void run_task(Team *team, int number) {
    if (team->task(number, &team->group, team->closure)) team->has_failed = 1;
}

/* Waits for a team, by spinning at first and then by sleeping, and runs its share of the task. */
static void *worker_main(void *argument) {
    Worker *worker = argument;
    for (;;) {
        int64_t since = nanoseconds();
        while (!worker->team && nanoseconds() - since < NANOSECONDS_UNTIL_SLEEP) relax(since);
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

typedef struct { const char *paths[8]; int count; } Libraries;

static int note_openmp(struct dl_phdr_info *library, size_t size, void *list) {
    (void)size;
    Libraries *found = list;
    const char *path = library->dlpi_name;
    if (strstr(path, "libgomp") || strstr(path, "libomp") || strstr(path, "libiomp"))
        found->paths[found->count++] = path;
    return found->count == sizeof found->paths / sizeof *found->paths;
}

/* Adds an OpenMP runtime's places to `cpus`, if the first of them is exactly `pinned`. */
static void add_places(void *library, const cpu_set_t *pinned, cpu_set_t *cpus) {
    int (*count_places)(void) = dlsym(library, "omp_get_num_places");
    int (*count_cpus)(int) = dlsym(library, "omp_get_place_num_procs");
    void (*list_cpus)(int, int *) = dlsym(library, "omp_get_place_proc_ids");
    if (!count_places || !count_cpus || !list_cpus) return;
    for (int place = 0; place < count_places() && count_cpus(place) <= CPU_SETSIZE; place++) {
        int numbers[CPU_SETSIZE];
        cpu_set_t members;
        CPU_ZERO(&members);
        list_cpus(place, numbers);
        for (int n = count_cpus(place); n--;) CPU_SET(numbers[n], &members);
        if (!place && !CPU_EQUAL(&members, pinned)) return;
        CPU_OR(cpus, cpus, &members);
    }
}

/* Finds the CPUs of the calling thread and of the main thread, or none if Linux does not say.
   Under OMP_PROC_BIND, OpenMP pins the main thread to its first place, and its places together are
   what the process was given. allowed_cpus in cores.py makes the same correction. */
static void find_allowed_cpus(cpu_set_t *cpus) {
    cpu_set_t of_main;
    if (sched_getaffinity(0, sizeof *cpus, cpus)
        || sched_getaffinity(getpid(), sizeof of_main, &of_main)) {
        CPU_ZERO(cpus);
        return;
    }
    CPU_OR(cpus, cpus, &of_main);
    if (!getenv("OMP_PROC_BIND") && !getenv("OMP_PLACES") && !getenv("GOMP_CPU_AFFINITY")
        && !getenv("KMP_AFFINITY"))
        return;
    /* A dlopen inside the callback could deadlock with one in another thread. */
    Libraries found = {0};
    dl_iterate_phdr(note_openmp, &found);
    for (int n = 0; n < found.count; n++) {
        void *library = dlopen(found.paths[n], RTLD_LAZY | RTLD_NOLOAD);
        if (!library) continue;
        add_places(library, &of_main, cpus);
        dlclose(library);
    }
}

/* Keeps the workers off the caller's core, as far as there are other cores for them. Linux can
   leave one there for a second or more, which halves the speed. */
static void place_workers(int here) {
    cpu_set_t others = pool->allowed;
    CPU_CLR(here, &others);
    for (int n = 0, spare = CPU_COUNT(&others); n < pool->started; n++) {
        const cpu_set_t *cpus = n < spare ? &others : &pool->allowed;
        pthread_setaffinity_np(pool->workers[n].thread, sizeof *cpus, cpus);
    }
}

/* Starts any workers that are missing. Returns the size of the team, including the caller. */
static int start_workers(void) {
    /* The pool's own record is not enough, since an older copy may have missed OpenMP's places. */
    static int last_cpu = -1, cores;
    int wanted = thread_limit, here = sched_getcpu(), started = pool->started;
    int has_moved = !pool->is_set_up || here != pool->avoided_cpu || here != last_cpu;
    if (has_moved) {
        find_allowed_cpus(&pool->allowed);
        cores = CPU_COUNT(&pool->allowed);
        pool->avoided_cpu = last_cpu = here;
        pool->is_set_up = 1;
    }
    if (cores && wanted > cores && !may_exceed_cores) wanted = cores;
    if (shares_cores != (wanted > cores)) shares_cores = wanted > cores;
    if (started < wanted - 1) {
        sigset_t all, before; /* Workers must not receive the application's signals. */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        for (Worker *next = pool->workers + started; pool->started < wanted - 1; next++) {
            if (pthread_create(&next->thread, NULL, worker_main, next)) break;
            pool->started++;
        }
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    if (cores && (has_moved || pool->started > started)) place_workers(here);
    return wanted <= pool->started ? wanted : pool->started + 1;
}

/* Each thread keeps its scratch memory between calls, since new pages are slow to touch. Its blocks
   form a list, whose head is the thread's value of the key `process->scratch`. */
typedef struct Scratch {
    _Alignas(CACHE_LINE) struct Scratch *next;
    uint64_t size;
    int is_used;
} Scratch;

static void free_scratch(void *list) {
    for (Scratch *block = list, *next; block; block = next) {
        next = block->next;
        free(block);
    }
}

/* After a failure, TVM's code returns without releasing its blocks. Other threads may still use
   them, but not by the time that this thread allocates again, which is in its next call. */
static void *abandon_scratch(void) {
    for (Scratch *block = pthread_getspecific(process->scratch); block; block = block->next)
        block->is_used = 0;
    return NULL;
}

static void *allocate_scratch(int device, int number, uint64_t size, int type, int bits) {
    (void)device, (void)number, (void)type, (void)bits;
    Scratch *previous = NULL, *old = pthread_getspecific(process->scratch);
    for (; old && old->is_used; old = old->next) previous = old;
    Scratch *block = old;
    if (!old || old->size < size) {
        if (size > PTRDIFF_MAX) return abandon_scratch();
        size = (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
        if (!(block = aligned_alloc(CACHE_LINE, sizeof *block + size))) return abandon_scratch();
        *block = (Scratch){old ? old->next : NULL, size, 0};
        if (previous) {
            previous->next = block;
        } else if (pthread_setspecific(process->scratch, block)) {
            free(block);
            return abandon_scratch();
        }
        free(old);
    }
    block->is_used = 1;
    return block + 1;
}

static int release_scratch(int device, int number, void *memory) {
    (void)device, (void)number;
    ((Scratch *)memory - 1)->is_used = 0;
    return 0;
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
    for (int64_t since = team.running ? nanoseconds() : 0; team.running;) relax(since);
    if (has_pool) pool->is_taken = 0;
    if (team.has_failed) abandon_scratch();
    return -team.has_failed;
}

/* A thread that has failed never arrives, so a failure opens every barrier. */
static int barrier(int number, Group *group) {
    (void)number;
    Team *team = group->team;
    int passed = team->barriers;
    if (++team->waiting == group->count) {
        team->waiting = 0;
        team->barriers++;
    }
    int64_t since = team->barriers == passed ? nanoseconds() : 0;
    while (team->barriers == passed && !team->has_failed) relax(since);
    return 0;
}

/* A forked child has the pool but none of its threads. */
static void after_fork(void) {
    for (int n = 0; n < pool->started; n++) pool->workers[n].team = NULL;
    pool->started = pool->sleepers = pool->is_taken = 0;
    pool->avoided_cpu = -1;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
}

static void set_up_process(void) {
    process->is_ready = !pthread_key_create(&process->scratch, free_scratch)
        && !pthread_atfork(NULL, NULL, after_fork);
}

/* Connects this copy of the runtime to the shared state. Returns 0 if there is no memory for that.
   The copy's code must then stay loaded, because threads and handlers outlive any kernel. */
static int attach(Pool *shared_pool, Process *shared_process, int threads) {
    pool = shared_pool, process = shared_process, thread_limit = threads;
    pthread_once(&process->once, set_up_process);
    return process->is_ready;
}
