/* Kernels with equal keys are rendered once, so a key that misses a field gives wrong numbers. */
#include <stddef.h>

#include "ir/kernel.h"
#include "tests/unit/unit.h"

typedef struct sample {
  ap_loops loops;
  ap_kernel_buffer buffers[3];
  ap_node nodes[3];
  ap_sink sinks[4];
  ap_accumulator accumulators[3];
  ap_kernel_pass passes[3];
  char formula[8];
} sample;

/* Two of each part, with room for the count to grow. */
static void fill(sample *s) {
  *s = (sample){.loops = {.num_row_dims = 2,
                          .num_buffers = 2,
                          .buffers = s->buffers,
                          .num_nodes = 2,
                          .nodes = s->nodes,
                          .sinks = s->sinks,
                          .num_accumulators = 2,
                          .accumulators = s->accumulators,
                          .num_passes = 2,
                          .passes = s->passes},
                .nodes[1].formula = s->formula,
                .passes[1].num_sinks = 2,
                .formula = "$0 + $1"};
}

static bool have_one_key(const sample *a, const sample *b) {
  ap_text x = {0}, y = {0};
  ap_loops_key(&a->loops, &x);
  ap_loops_key(&b->loops, &y);
  ck_assert(!x.failed && !y.failed);
  bool same = x.length == y.length && memcmp(x.data, y.data, x.length) == 0;
  ap_text_release(&x);
  ap_text_release(&y);
  return same;
}

#define AT(field) {#field, offsetof(sample, field)}

static const struct {
  const char *name;
  size_t offset;
} fields[] = {
    AT(loops.num_row_dims),
    AT(loops.rows[1].largest),
    AT(loops.rows[1].cut),
    AT(loops.reduced_rows),
    AT(loops.num_cuts),
    AT(loops.num_buffers),
    AT(loops.num_read),
    AT(loops.num_nodes),
    AT(loops.num_accumulators),
    AT(loops.num_passes),
    AT(buffers[1].dtype),
    AT(buffers[1].elements),
    AT(nodes[1].kind),
    AT(nodes[1].dtype),
    AT(nodes[1].varying),
    AT(nodes[1].num_args),
    AT(nodes[1].args[AP_MAX_NODE_ARGS - 1]),
    AT(nodes[1].number),
    AT(nodes[1].access.buffer),
    AT(nodes[1].access.base),
    AT(nodes[1].access.stride),
    AT(nodes[1].access.base_multiple),
    AT(formula[6]),
    AT(sinks[1].node),
    AT(sinks[1].accumulator),
    AT(sinks[1].access.buffer),
    AT(sinks[1].access.base),
    AT(sinks[1].access.stride),
    AT(sinks[1].access.base_multiple),
    AT(accumulators[1].dtype),
    AT(accumulators[1].reduction),
    AT(passes[1].is_loop),
    AT(passes[1].reads_earlier_stores),
    AT(passes[1].begin),
    AT(passes[1].end.largest),
    AT(passes[1].end.cut),
    AT(passes[1].first_node),
    AT(passes[1].num_nodes),
    AT(passes[1].first_sink),
    AT(passes[1].num_sinks),
};

START_TEST(each_field_changes_the_key) {
  sample original, changed;
  fill(&original);
  for (int i = 0; i < AP_COUNT(fields); i++) {
    fill(&changed);
    ck_assert(have_one_key(&original, &changed));
    ((unsigned char *)&changed)[fields[i].offset] ^= 1;
    ck_assert_msg(!have_one_key(&original, &changed), "the key lacks %s", fields[i].name);
  }
}

Suite *test_suite(void) {
  Suite *suite = suite_create("kernel keys");
  TCase *tests = tcase_create("all");
  tcase_add_test(tests, each_field_changes_the_key);
  suite_add_tcase(suite, tests);
  return suite;
}
