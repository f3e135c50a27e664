/* The text of a kernel's launches, and the table in which the targets differ.
 *
 * Work is cut into *items*. A *team* does one: a worker on the CPU, some threads on a GPU. Each
 * member of a team takes adjacent columns, its *lanes*, at a time. */
#ifndef AP_CODEGEN_RENDERER_WRITER_H
#define AP_CODEGEN_RENDERER_WRITER_H

#include "codegen/renderer/renderer.h"

/* A kernel's parameters. The text calls them b0, b1, ..., scratch, offset0, extent0, ... */
typedef struct ap_signature {
  int num_buffers, num_read, num_cuts;
  const ap_kernel_buffer *buffers;
  bool wants_registers; /* rather than more threads at a time */
} ap_signature;

/* What a target needs to know of fused loops to share them out. */
typedef struct ap_workload {
  int64_t rows;      /* that are independent */
  int64_t columns;   /* of the longest pass */
  int64_t terms;     /* across rows: how many rows each result takes in */
  int64_t narrowest; /* the bytes of the narrowest elements that a loop reads or writes in order */
  bool accumulates;
  bool can_split; /* whether several teams may share a row */
} ap_workload;

typedef struct ap_sharing {
  int64_t team, lanes; /* powers of two */
  int64_t parts;       /* at most; of a row's columns or, across rows, of the terms */
} ap_sharing;

typedef struct ap_writer ap_writer;

typedef struct ap_idiom {
  /* Lanes are a thread's registers, which are few and are loaded in packs. Otherwise they are the
   * turns of a loop that the compiler vectorizes, and may be any number. */
  bool has_threads;
  ap_sharing (*share_along)(const ap_workload *load);
  ap_sharing (*share_across)(const ap_workload *load);
  /* Opens the function. */
  void (*begin)(ap_writer *w);
  /* Opens a loop over `item`, which stays below the expression `count`, itself at most `most`. */
  void (*for_items)(ap_writer *w, const char *count, int64_t most, int64_t team);
} ap_idiom;

/* Nothing fails until ap_writer_finish(), which reports what did. */
struct ap_writer {
  const ap_idiom *idiom;
  ap_signature signature;
  ap_arena *arena;
  ap_launches *out;
  ap_arena phrases;
  ap_text text;
  int depth;
  bool failed, overflowed;
};

ap_writer ap_writer_start(const ap_idiom *idiom, ap_signature signature, ap_arena *arena,
                          ap_launches *out);
/* Releases the writer. */
AP_NODISCARD ap_status ap_writer_finish(ap_writer *w, ap_error *err);

/* Scratch space must be set before the first launch begins. */
void ap_launch_begin(ap_writer *w, int64_t work);
static inline ap_kernel *ap_launch_current(ap_writer *w) { return &w->out->kernels[w->out->count]; }
/* Closes every open block. */
void ap_launch_end(ap_writer *w);

AP_PRINTF(2, 3) void ap_line(ap_writer *w, const char *format, ...);
/* A line that ends in an opening brace, which this adds. */
AP_PRINTF(2, 3) void ap_open(ap_writer *w, const char *format, ...);
void ap_close(ap_writer *w);

/* Pieces of a line, which live as long as the writer. */
AP_PRINTF(2, 3) const char *ap_say(ap_writer *w, const char *format, ...);
const char *ap_say_number(ap_writer *w, int64_t number);
const char *ap_say_extent(ap_writer *w, ap_extent extent);
const char *ap_say_offset(ap_writer *w, int cut);
/* Without the terms that change nothing. A factor must bind at least as tightly as `*`. */
const char *ap_say_sum(ap_writer *w, const char *a, const char *b);
const char *ap_say_scaled(ap_writer *w, const char *a, int64_t factor);
/* The product of the extents whose bits are in `chosen`, and the largest that it can be. */
const char *ap_say_product(ap_writer *w, const ap_extent *extents, uint32_t chosen);
int64_t ap_largest_product(ap_writer *w, const ap_extent *extents, uint32_t chosen);

/* Arithmetic on sizes. An overflow gives 1, and fails the writer. */
int64_t ap_times(ap_writer *w, int64_t a, int64_t b);
int64_t ap_plus(ap_writer *w, int64_t a, int64_t b);

/* The least power of two that is not below `wanted`, but at most `limit`, which is one. */
int64_t ap_power_of_two(int64_t wanted, int64_t limit);
static inline uint32_t ap_first_dims(int count) { return (UINT32_C(1) << count) - 1; }
const char *ap_element_type(ap_dtype dtype);

#endif
