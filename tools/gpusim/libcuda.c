// libcuda.so.1: hands every driver call to the gpusim package in the calling Python process.
//
// Every argument of the driver API is an integer or a pointer, and none has more than eleven, so
// one signature serves all calls. Python keeps as many of the words as the call really has.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// The stable ABI, declared here and bound to whichever interpreter loads us.
typedef struct PyObject PyObject;
#define PYTHON extern __attribute__((weak))
PYTHON PyObject *PyExc_KeyboardInterrupt;
PYTHON int Py_IsInitialized(void);
PYTHON int PyGILState_Ensure(void);
PYTHON void PyGILState_Release(int);
PYTHON void Py_DecRef(PyObject *);
PYTHON PyObject *PyImport_ImportModule(const char *);
PYTHON PyObject *PySys_GetObject(const char *);
PYTHON PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
PYTHON PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PYTHON PyObject *PyBytes_FromStringAndSize(const char *, ssize_t);
PYTHON long PyLong_AsLong(PyObject *);
PYTHON int PyErr_ExceptionMatches(PyObject *);
PYTHON void PyErr_Fetch(PyObject **, PyObject **, PyObject **);
PYTHON void PyErr_Restore(PyObject *, PyObject *, PyObject *);
PYTHON void PyErr_Clear(void);
PYTHON void PyErr_WriteUnraisable(PyObject *);

enum { SUCCESS = 0, DEINITIALIZED = 4, NO_DEVICE = 100, NOT_SUPPORTED = 801, UNKNOWN = 999 };
enum { PER_THREAD_DEFAULT_STREAM = 2, ENTRIES = 1024 };

typedef uint64_t word;
typedef struct {
    const char *name;
    int version;  // 0 for an exported symbol, whose name says which revision it is
    PyObject *handler;
} Entry;

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal) { interrupted = signal; }

static int on_main_thread(void) {
    static __thread long id;
    if (!id) id = syscall(SYS_gettid) == getpid() ? 1 : -1;
    return id > 0;
}

static PyObject *bind(const Entry *entry) {
    static int on_path;
    if (!on_path) {  // PYTHONPATH is not enough: a child may replace it or run isolated.
        Py_DecRef(PyObject_CallMethod(PySys_GetObject("path"), "append", "s", GPUSIM_HOME));
        on_path = 1;
    }
    PyObject *module = PyImport_ImportModule("gpusim.dispatch");
    if (!module) return NULL;
    PyObject *handler = PyObject_CallMethod(module, "bind", "si", entry->name, entry->version);
    Py_DecRef(module);
    return handler;
}

static PyObject *invoke(Entry *entry, const word *words) {
    if (!entry->handler && !(entry->handler = bind(entry))) return NULL;
    PyObject *packed = PyBytes_FromStringAndSize((const char *)words, 11 * sizeof(word));
    PyObject *result = PyObject_CallFunctionObjArgs(entry->handler, packed, NULL);
    Py_DecRef(packed);
    return result;
}

// The simulator goes down with the interpreter, but the last finalisers still tidy up.
static int after_shutdown(const char *name) {
    const char *tidying[] = {"Destroy", "Free", "Release", "Unload", "Unregister", "Current"};
    for (size_t i = 0; i < sizeof tidying / sizeof *tidying; i++)
        if (strstr(name, tidying[i])) return SUCCESS;
    return DEINITIALIZED;
}

static __attribute__((noinline)) int dispatch(Entry *entry, const word *words) {
    if (!Py_IsInitialized) return NO_DEVICE;
    if (!Py_IsInitialized()) return after_shutdown(entry->name);

    // Ctrl-C cannot cut a real driver call short, so it is held back until this one returns.
    struct sigaction hold = {.sa_handler = note_interrupt}, previous;
    int holding = on_main_thread();
    if (holding) sigaction(SIGINT, &hold, &previous);

    int gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = invoke(entry, words);
    if (!result && holding && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();  // It was already pending, and struck before the call had begun.
        interrupted = SIGINT;
        result = invoke(entry, words);
    }
    if (!result) PyErr_WriteUnraisable(entry->handler);
    int status = result ? (int)PyLong_AsLong(result) : UNKNOWN;
    Py_DecRef(result);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);

    if (holding) sigaction(SIGINT, &previous, NULL);
    if (holding && interrupted) {
        interrupted = 0;
        raise(SIGINT);
    }
    return status;
}

#define WORDS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k
#define FORWARD(entry) return dispatch(entry, (word[]){a, b, c, d, e, f, g, h, i, j, k})

// Symbols for clients that link or dlsym. The launcher lists them from the Python sources.
#define EXPORT(symbol)                           \
    int symbol(WORDS) {                          \
        static Entry entry = {#symbol, 0, NULL}; \
        FORWARD(&entry);                         \
    }
EXPORTS

// Anonymous entry points for cuGetProcAddress, numbered in octal.
static Entry entries[ENTRIES];
#define X8(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define X64(F, n) \
    X8(F, n##0) X8(F, n##1) X8(F, n##2) X8(F, n##3) X8(F, n##4) X8(F, n##5) X8(F, n##6) X8(F, n##7)
#define X512(F, n)                                                          \
    X64(F, n##0) X64(F, n##1) X64(F, n##2) X64(F, n##3) X64(F, n##4) X64(F, n##5) \
    X64(F, n##6) X64(F, n##7)
#define THUNK(n) \
    static int thunk##n(WORDS) { FORWARD(&entries[n]); }
#define ADDRESS(n) thunk##n,
X512(THUNK, 00) X512(THUNK, 01)
static int (*const thunks[ENTRIES])(WORDS) = {X512(ADDRESS, 00) X512(ADDRESS, 01)};

// Clients ask for each name with the version that brought it, so an older driver lacks the later
// ones. Every other name resolves, so that a call we lack can fail by name when it is made.
int cuGetProcAddress_v2(const char *name, void **address, int version, word flags, int *status) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    *address = NULL;
    if (!strcmp(name, "cuGetProcAddress")) {
        if (version >= 12000) *address = cuGetProcAddress_v2;
    } else if (version <= DRIVER_VERSION && flags != PER_THREAD_DEFAULT_STREAM) {
        pthread_mutex_lock(&lock);
        for (int n = 0; n < ENTRIES && !*address; n++) {
            if (!entries[n].name) entries[n] = (Entry){strdup(name), version, NULL};
            if (entries[n].version == version && !strcmp(entries[n].name, name))
                *address = thunks[n];
        }
        pthread_mutex_unlock(&lock);
    }
    if (status) *status = !*address;
    return SUCCESS;
}

// Answered here, so that a Python which lacks the simulator's packages can ask which to install.
int cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return SUCCESS;
}

// NVRTC asks for the driver's private tables to reach its disk cache, and manages without them.
int cuGetExportTable(const void **table, const void *id) {
    *table = NULL;
    return NOT_SUPPORTED;
}

// A complaint to make once Python is gone, and with it any exit handler that might still tidy up.
static char *complaint;
static pid_t complainant;

void gpusim_complain_at_exit(const char *text) {
    free(complaint);
    complaint = *text ? strdup(text) : NULL;
    complainant = getpid();
}

static __attribute__((destructor)) void complain(void) {
    if (!complaint || complainant != getpid()) return;
    fputs(complaint, stderr);
    fflush(NULL);
    _exit(70);
}
