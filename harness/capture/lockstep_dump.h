/* Writes a Lockstep dump folder from an inference engine. C99 or C++, with no dependency.
 *
 *   lockstep_dump dump;
 *   lockstep_dump_open(&dump, getenv("LOCKSTEP_DUMP"));
 *   for each forward call:
 *     lockstep_dump_step(&dump, tokens, rows);
 *     lockstep_dump_f32(&dump, layer, "q_rope", q, rows, heads * head_dim);
 *     lockstep_dump_f32(&dump, -1, "logits", logits, 1, vocab);
 *   lockstep_dump_close(&dump);
 *   lockstep check FOLDER --model MODEL
 *
 * Every function returns 0, or -1 after printing the cause. With a null folder they do nothing, so
 * the calls can stay in the engine. For use through FFI, compile this file with
 * -DLOCKSTEP_DUMP_API= and give lockstep_dump a zeroed buffer of 4,104 bytes. */
#ifndef LOCKSTEP_DUMP_H
#define LOCKSTEP_DUMP_H

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef LOCKSTEP_DUMP_API
#define LOCKSTEP_DUMP_API static inline
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  char folder[4096];
  int64_t step;
} lockstep_dump;

/* While a dump is written, its folder holds a locked file. A crash leaves that file unlocked, and
 * Lockstep then refuses the dump. Only the dump that was opened last is guarded so. */
typedef struct {
  char path[8400]; /* empty if no dump is open */
  int descriptor;
  pid_t owner;
  int has_exit_handler;
} lockstep_dump_guard_;

static inline lockstep_dump_guard_* lockstep_dump_the_guard_(void) {
  static lockstep_dump_guard_ guard;
  return &guard;
}

/* From the root, because the engine may change its working folder before it exits. */
static inline void lockstep_dump_lock_path_(const char* folder, char path[8400]) {
  char here[4096];
  if (folder[0] == '/' || !getcwd(here, sizeof here)) here[0] = '\0';
  snprintf(path, 8400, "%s%s%s/lockstep.lock", here, here[0] ? "/" : "", folder);
}

static inline void lockstep_dump_unguard_(void) {
  lockstep_dump_guard_* guard = lockstep_dump_the_guard_();
  if (guard->path[0] == '\0' || guard->owner != getpid()) return;
  unlink(guard->path);
  close(guard->descriptor);
  guard->path[0] = '\0';
}

static inline void lockstep_dump_set_guard_(const char* folder) {
  lockstep_dump_guard_* guard = lockstep_dump_the_guard_();
  lockstep_dump_unguard_();
  lockstep_dump_lock_path_(folder, guard->path);
  guard->descriptor = open(guard->path, O_WRONLY | O_CREAT, 0666);
  guard->owner = getpid();
  fcntl(guard->descriptor, F_SETFD, FD_CLOEXEC);
  flock(guard->descriptor, LOCK_EX | LOCK_NB);
  if (!guard->has_exit_handler) guard->has_exit_handler = atexit(lockstep_dump_unguard_) == 0;
}

/* Marks the folder, so that neither a part of this run nor an older one is judged in its place. */
static inline void lockstep_dump_spoil_(const lockstep_dump* dump) {
  char path[4200];
  FILE* mark;
  snprintf(path, sizeof path, "%s/UNFINISHED", dump->folder);
  mark = dump->folder[0] == '\0' ? NULL : fopen(path, "w");
  if (mark) fclose(mark);
}

static inline int lockstep_dump_fail_(const lockstep_dump* dump, const char* path) {
  fprintf(stderr, "lockstep_dump: %s: %s\n", path, strerror(errno));
  lockstep_dump_spoil_(dump);
  return -1;
}

/* `type` is numpy's, or null for raw bf16, which numpy lacks. */
static inline int lockstep_dump_write_(const lockstep_dump* dump, int layer, const char* name,
                                       const char* type, const void* values, size_t value_bytes,
                                       size_t rows, size_t cols) {
  char path[4400];
  char prefix[32] = "";
  FILE* file;
  int whole;
  if (dump->folder[0] == '\0') return 0;
  if (layer >= 0) snprintf(prefix, sizeof prefix, "layers.%d.", layer);
  snprintf(path, sizeof path, "%s/step%ld/%s%.100s.%s", dump->folder, (long)dump->step, prefix,
           name, type ? "npy" : "bf16");
  file = fopen(path, "wb");
  if (!file) return lockstep_dump_fail_(dump, path);
  if (type) {
    char header[118];
    snprintf(header, sizeof header, "{'descr': '%s', 'fortran_order': False, 'shape': (%zu, %zu)}",
             type, rows, cols);
    fwrite("\x93NUMPY\x01\x00\x76\x00", 1, 10, file); /* version 1, with a header of 118 bytes */
    fprintf(file, "%-117s\n", header);
  }
  whole = fwrite(values, value_bytes, rows * cols, file) == rows * cols;
  return fclose(file) == 0 && whole ? 0 : lockstep_dump_fail_(dump, path);
}

/* The folder must hold no earlier dump. It is created if its parent exists. */
LOCKSTEP_DUMP_API int lockstep_dump_open(lockstep_dump* dump, const char* folder) {
  char first_step[4200];
  dump->folder[0] = '\0';
  dump->step = -1;
  if (!folder || folder[0] == '\0') return 0;
  errno = ENAMETOOLONG;
  if (strlen(folder) >= sizeof dump->folder || (mkdir(folder, 0777) != 0 && errno != EEXIST)) {
    return lockstep_dump_fail_(dump, folder);
  }
  memcpy(dump->folder, folder, strlen(folder) + 1);
  snprintf(first_step, sizeof first_step, "%s/step0", dump->folder);
  if (access(first_step, F_OK) == 0) lockstep_dump_spoil_(dump);
  lockstep_dump_set_guard_(dump->folder);
  return 0;
}

/* Says that the run is whole. Returning from main or calling exit does so too; _exit, a signal and
 * runtimes that skip C's exit handlers, such as Go's, do not. */
LOCKSTEP_DUMP_API int lockstep_dump_close(lockstep_dump* dump) {
  char path[8400];
  if (dump->folder[0] == '\0') return 0;
  lockstep_dump_lock_path_(dump->folder, path);
  if (strcmp(path, lockstep_dump_the_guard_()->path) == 0) lockstep_dump_unguard_();
  unlink(path); /* each source file has a guard of its own, and another may have opened the dump */
  dump->folder[0] = '\0';
  return 0;
}

/* Writes meta.json, such as {"precision": "bf16", "kv": "f16", "qk_order": "halves"}. */
LOCKSTEP_DUMP_API int lockstep_dump_meta(const lockstep_dump* dump, const char* json) {
  char path[4200];
  FILE* file;
  int whole;
  if (dump->folder[0] == '\0') return 0;
  snprintf(path, sizeof path, "%s/meta.json", dump->folder);
  file = fopen(path, "w");
  if (!file) return lockstep_dump_fail_(dump, path);
  whole = fputs(json, file) >= 0;
  return fclose(file) == 0 && whole ? 0 : lockstep_dump_fail_(dump, path);
}

/* For "positions", "sequences", "rewind", "sampled" and lists such as "logits.rows". */
LOCKSTEP_DUMP_API int lockstep_dump_i32(const lockstep_dump* dump, int layer, const char* name,
                                        const int32_t* values, size_t count) {
  return lockstep_dump_write_(dump, layer, name, "<i4", values, 4, count, 1);
}

/* Starts a forward call. Finding an earlier dump turns this one off, so that the two cannot mix. */
LOCKSTEP_DUMP_API int lockstep_dump_step(lockstep_dump* dump, const int32_t* tokens, size_t rows) {
  char path[4200];
  if (dump->folder[0] == '\0') return 0;
  snprintf(path, sizeof path, "%s/step%ld", dump->folder, (long)++dump->step);
  if (mkdir(path, 0777) != 0) {
    lockstep_dump_fail_(dump, path);
    dump->folder[0] = '\0';
    return -1;
  }
  return lockstep_dump_i32(dump, -1, "tokens", tokens, rows);
}

/* `layer` is -1 outside the layers. `rows` is the step's, or 1 for its last row alone. */
LOCKSTEP_DUMP_API int lockstep_dump_f32(const lockstep_dump* dump, int layer, const char* site,
                                        const float* values, size_t rows, size_t cols) {
  return lockstep_dump_write_(dump, layer, site, "<f4", values, 4, rows, cols);
}

LOCKSTEP_DUMP_API int lockstep_dump_f16(const lockstep_dump* dump, int layer, const char* site,
                                        const void* values, size_t rows, size_t cols) {
  return lockstep_dump_write_(dump, layer, site, "<f2", values, 2, rows, cols);
}

LOCKSTEP_DUMP_API int lockstep_dump_bf16(const lockstep_dump* dump, int layer, const char* site,
                                         const void* values, size_t rows, size_t cols) {
  return lockstep_dump_write_(dump, layer, site, NULL, values, 2, rows, cols);
}

#ifdef __cplusplus
}
#endif

#endif
