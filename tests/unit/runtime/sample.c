#include "tests/unit/runtime/sample.h"

static const char add_row_and_step[] =
    "void AP_KERNEL(void *const *buffers, const i64 *cuts, ap_control *control, void *workspace,\n"
    "               i64 worker, i64 workers) {\n"
    "  for (i64 i = worker; i < cuts[1] * 2; i += workers)\n"
    "    ((float *)buffers[1])[i] = ((float *)buffers[0])[i] + cuts[0] + i / 2 + control->step;\n"
    "}\n";

ap_plan *sample_plan(void) {
  static ap_setting settings[] = {{"optimizer", "none"}};
  static const char *warnings[] = {"a warning"};
  static ap_image images[] = {{"sm_90", "\0cubin\0", 7}};
  static const ap_cut rows = {.size = 4, .axes = 1};
  sketch s = {0};
  const ap_mesh *first = sketch_mesh(&s, "x2", NULL);
  const ap_mesh *second = sketch_mesh(&s, "y3", (int64_t[]){4, 2, 3});
  sketch_bind(&s, "x", AP_BINDING_INPUT, sketch_type(first, AP_F32, "4 3x"));
  sketch_bind(&s, "w", AP_BINDING_PARAM, sketch_type(first, AP_F32, "3x 2"));
  sketch_bind(&s, "y", AP_BINDING_RESULT, sketch_type(second, AP_F32, "4y 2"));
  sketch_tensor(&s, sketch_type(first, AP_F32, "4 2 +x"));
  sketch_tensor(&s, sketch_type(first, AP_F32, "4 2"));
  sketch_tensor(&s, sketch_type(second, AP_F32, "4y 2"));

  sketch_matmul(&s, "mk,kn->mn", SAMPLE_X, SAMPLE_W, SAMPLE_PARTIAL);
  sketch_event(&s, AP_OP_RECORD, AP_STREAM_COMPUTE, 0);
  sketch_event(&s, AP_OP_WAIT, AP_STREAM_COMMUNICATION, 0);
  ap_instruction *sum = sketch_collective(&s, AP_STEP_ALL_REDUCE, SAMPLE_PARTIAL, SAMPLE_SUM);
  ap_instruction *send = sketch_collective(&s, AP_STEP_EXCHANGE, SAMPLE_SUM, SAMPLE_ARRIVED);
  sum->stream = send->stream = AP_STREAM_COMMUNICATION;
  sum->cause = "a cause";
  sketch_event(&s, AP_OP_RECORD, AP_STREAM_COMMUNICATION, 1);
  sketch_event(&s, AP_OP_WAIT, AP_STREAM_COMPUTE, 1);
  ap_instruction *launch = sketch_launch(&s, sketch_kernel(&s, add_row_and_step, 8), 1, 2,
                                         (int64_t[]){SAMPLE_ARRIVED, SAMPLE_Y});
  launch->num_cuts = 1;
  launch->cuts = &rows;

  ap_plan *plan = sketch_finish(&s);
  plan->target = AP_TARGET_CPU;
  plan->learning_rate = 0.25;
  plan->bindings[SAMPLE_X].is_batch = true;
  plan->settings = settings;
  plan->warnings = warnings;
  plan->images = images;
  plan->num_settings = plan->num_warnings = plan->num_images = 1;
  return plan;
}
