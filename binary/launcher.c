/* The main of the single file: start the Python that is frozen into it, and call tfinit. */
#include <Python.h>
#include <fcntl.h>
#include <nss.h>
#include <openssl/crypto.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

extern const struct _frozen tfinit_modules[];
PyObject *PyInit__contextvars(void), *PyInit__ctypes(void), *PyInit__json(void), *PyInit__ssl(void),
    *PyInit__typing(void), *PyInit_resource(void), *PyInit_termios(void);

/* Nothing is ever loaded from the image. ctypes gets the calls that tfinit makes, and no others. */
void *__wrap_dlopen(const char *path, int flags) { return path ? NULL : (void *)tfinit_modules; }

#define OFFER(call) if (!strcmp(name, #call)) return call
void *__wrap_dlsym(void *library, const char *name) {
    OFFER(prctl); OFFER(syscall); OFFER(signalfd);
    OFFER(inotify_init1); OFFER(inotify_add_watch); OFFER(inotify_rm_watch);
    return NULL;
}

char *__wrap_dlerror(void) { return "not in this static program"; }

static PyObject *init_ssl(void) {
    OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, NULL); /* the image's is for its own OpenSSL */
    return PyInit__ssl();
}

static struct _inittab built_in[] = {
    {"_contextvars", PyInit__contextvars}, {"_ctypes", PyInit__ctypes}, {"_json", PyInit__json},
    {"_ssl", init_ssl}, {"_typing", PyInit__typing}, {"resource", PyInit_resource},
    {"termios", PyInit_termios}, {NULL, NULL}};

static void check(PyStatus status) {
    if (PyStatus_Exception(status)) Py_ExitStatusException(status);
}

int main(int argc, char **argv) {
    /* The kernel drops a signal to PID 1 that is neither handled nor blocked. */
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    prctl(PR_SET_NAME, "tfinit"); /* under an engine's name, we must not pass for one */
    __nss_configure_lookup("passwd", "files"); /* the image's nsswitch.conf names libraries */
    __nss_configure_lookup("group", "files");
    __nss_configure_lookup("services", "files");
    __nss_configure_lookup("hosts", "files dns");

    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    check(Py_PreInitialize(&early));
    PyImport_FrozenModules = tfinit_modules;
    PyImport_ExtendInittab(built_in);

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config); /* which reads no variable and handles no signal */
    config.site_import = config.write_bytecode = config.buffered_stdio = 0;
    config.module_search_paths_set = config.use_frozen_modules = 1;
    check(PyConfig_SetString(&config, &config.home, L"/dev/null"));
    /* The path that we were started by, which argv[0] need not be. */
    check(PyConfig_SetBytesString(&config, &config.executable, (char *)getauxval(AT_EXECFN)));
    check(PyConfig_SetBytesArgv(&config, argc, argv));
    /* Even so it would obey PYTHONEXECUTABLE, and remove __PYVENV_LAUNCHER__. */
    char **given = environ, *none[] = {NULL};
    environ = none;
    /* Python will not start with a directory as a standard stream, so it finds that one closed. */
    int aside[3];
    for (int fd = 0; fd < 3; fd++) {
        struct stat file;
        aside[fd] = !fstat(fd, &file) && S_ISDIR(file.st_mode) ? fcntl(fd, F_DUPFD, 3) : -1;
        if (aside[fd] >= 0) close(fd);
    }
    check(Py_InitializeFromConfig(&config));
    for (int fd = 0; fd < 3; fd++)
        if (aside[fd] >= 0) dup2(aside[fd], fd), close(aside[fd]);
    environ = given;
    PyObject *posix = PyImport_ImportModule("posix"); /* it has made its copy by now */
    PyObject *copy = posix ? PyObject_GetAttrString(posix, "environ") : NULL;
    for (char **entry = given, *equals; copy && *entry; entry++)
        if ((equals = strchr(*entry, '=')))
            PyDict_SetDefault(copy, PyBytes_FromStringAndSize(*entry, equals - *entry),
                              PyBytes_FromString(equals + 1));
    PySys_SetObject("frozen", Py_True);

    PyObject *blocked = PyFrozenSet_New(NULL);
    for (int number = 1; number < NSIG; number++)
        if (sigismember(&before, number) == 1) PySet_Add(blocked, PyLong_FromLong(number));
    PyObject *entry = PyImport_ImportModule("tfinit.__main__");
    if (entry) PyObject_CallMethod(entry, "_start", "(O)", blocked); /* it does not return */
    PyErr_Print();
    return 125;
}

/* By this, a link to another tfinit knows that we are no engine. Notes are in the first page. */
__asm__(".pushsection .note.tfinit, \"a\", %note; .balign 4; .long 16, 0, 1;"
        ".asciz \"tfinit.__main__\"; .popsection");
