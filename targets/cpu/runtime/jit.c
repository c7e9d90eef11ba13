/* What a kernel that is compiled in a Python process adds to runtime.c. generate_assembly.py turns
   the two files into assembly, which jit.py loads with TVM's LLVM, so users need no C compiler. */

/* The library in symbols.py reserves this much for each shared symbol. */
_Static_assert(sizeof(Pool) <= 1 << 17 && sizeof(Process) <= 1 << 17, "the state does not fit");

/* glibc has pthread_atfork only in a static library, where the JIT compiler cannot find it. */
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *library);
int pthread_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void)) {
    return __register_atfork(prepare, parent, child, NULL);
}

typedef struct { const char *data; size_t size; } Bytes;
int TVMFFIErrorCreate(const Bytes *kind, const Bytes *message, const Bytes *trace, void **error);
void TVMFFIErrorSetRaised(void *error);
int TVMFFIObjectDecRef(void *object);

/* TVM expects a function that fails to have left an error on the calling thread. */
static int raise_memory_error(void) {
    static const Bytes kind = {"MemoryError", sizeof "MemoryError" - 1}, nothing = {"", 0};
    void *error;
    if (!TVMFFIErrorCreate(&kind, &nothing, &nothing, &error)) {
        TVMFFIErrorSetRaised(error);
        TVMFFIObjectDecRef(error);
    }
    return -1;
}

static int launch_or_raise(Task task, void *closure, int unused) {
    return launch(task, closure, unused) ? raise_memory_error() : 0;
}

static void *allocate_or_raise(int device, int number, uint64_t size, int type, int bits) {
    void *memory = allocate_scratch(device, number, size, type, bits);
    if (!memory) raise_memory_error();
    return memory;
}

/* Takes the two shared symbols, a thread count, and an array for the four functions' addresses. */
int attach_from_python(void *module, const Value *arguments, int32_t count, Value *result) {
    (void)module, (void)count, (void)result;
    void **functions = (void **)arguments[3].pointer;
    functions[0] = launch_or_raise, functions[1] = barrier;
    functions[2] = allocate_or_raise, functions[3] = release_scratch;
    may_exceed_cores = 1;
    Pool *shared_pool = (Pool *)arguments[0].pointer;
    Process *shared_process = (Process *)arguments[1].pointer;
    return attach(shared_pool, shared_process, arguments[2].integer) ? 0 : raise_memory_error();
}
