// libcuda's functions, each forwarded to a Python process that plays the device. It cannot be this process:
// IREE holds the GIL while its own threads call the driver, and IREE's tools have no Python.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef uint64_t word;
enum { RETURN, READ, WRITE, MEASURE_TEXT, ALLOCATE, FREE };
enum { MOST_ARGUMENTS = 11, NOT_SUPPORTED = 801 };

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static int device = -1;

static void transfer(int sends, void *data, word size) {
  for (ssize_t done; size; size -= done, data = (char *)data + done)
    if ((done = sends ? write(device, data, size) : read(device, data, size)) <= 0) {
      perror("simulated GPU");
      abort();
    }
}

static void start_device(void) {
  char *command[] = {PYTHON, "-m", "simulated_gpu.server", FOLDER, NULL};
  char *environment[] = {"PYTHONPATH=" TESTS, "OPENBLAS_NUM_THREADS=1", NULL};
  int ends[2];
  posix_spawn_file_actions_t actions;
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn(NULL, PYTHON, &actions, NULL, command, environment);
  close(ends[1]);
  device = ends[0];
}

static int forward(const char *name, const word *arguments, size_t size) {
  struct { char name[48]; word thread, arguments[MOST_ARGUMENTS]; } call = {.thread = gettid()};
  struct { word kind, address, size; } order;
  strcpy(call.name, name);
  memcpy(call.arguments, arguments, size);
  pthread_mutex_lock(&turn);
  if (device < 0) start_device();
  transfer(1, &call, sizeof call);
  while (transfer(0, &order, sizeof order), order.kind != RETURN) {
    void *address = (void *)order.address;
    if (order.kind == READ || order.kind == WRITE) transfer(order.kind == READ, address, order.size);
    if (order.kind == MEASURE_TEXT) transfer(1, &(word){strlen(address)}, sizeof(word));
    if (order.kind == ALLOCATE) transfer(1, &(void *){aligned_alloc(4096, order.size)}, sizeof(word));
    if (order.kind == FREE) free(address);
  }
  pthread_mutex_unlock(&turn);
  return order.size;
}

static int unimplemented(void) { return NOT_SUPPORTED; }

int cuGetProcAddress(const char *name, void **function) {
  char versioned[64];
  void *library = dlopen(FOLDER "/libcuda.so.1", RTLD_LAZY);
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  *function = dlsym(library, versioned) ?: dlsym(library, name) ?: (void *)unimplemented;
  return 0;
}
