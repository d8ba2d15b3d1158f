/* Writes a Lockstep dump folder from an inference engine. C99 or C++, with no dependency.
 *
 *   lockstep_dump dump;
 *   lockstep_dump_open(&dump, getenv("LOCKSTEP_DUMP"));
 *   for each forward call:
 *     lockstep_dump_step(&dump, tokens, rows);
 *     lockstep_dump_f32(&dump, layer, "q_rope", q, rows, heads * head_dim);
 *     lockstep_dump_f32(&dump, -1, "logits", logits, 1, vocab);
 *   lockstep check FOLDER --model MODEL
 *
 * Every function returns 0, or -1 after printing the cause. With a null folder they do nothing, so
 * the calls can stay in the engine. For use through FFI, compile this file with
 * -DLOCKSTEP_DUMP_API= and give lockstep_dump a zeroed buffer of 4,104 bytes. */
#ifndef LOCKSTEP_DUMP_H
#define LOCKSTEP_DUMP_H

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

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

static inline int lockstep_dump_fail_(const char* path) {
  fprintf(stderr, "lockstep_dump: %s: %s\n", path, strerror(errno));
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
  if (!file) return lockstep_dump_fail_(path);
  if (type) {
    char header[118];
    snprintf(header, sizeof header, "{'descr': '%s', 'fortran_order': False, 'shape': (%zu, %zu)}",
             type, rows, cols);
    fwrite("\x93NUMPY\x01\x00\x76\x00", 1, 10, file); /* version 1, with a header of 118 bytes */
    fprintf(file, "%-117s\n", header);
  }
  whole = fwrite(values, value_bytes, rows * cols, file) == rows * cols;
  return fclose(file) == 0 && whole ? 0 : lockstep_dump_fail_(path);
}

/* The folder must hold no earlier dump. It is created if its parent exists. */
LOCKSTEP_DUMP_API int lockstep_dump_open(lockstep_dump* dump, const char* folder) {
  dump->folder[0] = '\0';
  dump->step = -1;
  if (!folder || folder[0] == '\0') return 0;
  errno = ENAMETOOLONG;
  if (strlen(folder) >= sizeof dump->folder || (mkdir(folder, 0777) != 0 && errno != EEXIST)) {
    return lockstep_dump_fail_(folder);
  }
  memcpy(dump->folder, folder, strlen(folder) + 1);
  return 0;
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
    dump->folder[0] = '\0';
    return lockstep_dump_fail_(path);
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
