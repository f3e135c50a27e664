/* A toy framework. It builds a model with an op of its own, runs autopar's passes beside a pass of
 * its own, and trains its own buffers on four ranks. Usage: framework [FILE to save the plan in] */
#include <autopar/dlpack.h>
#include <autopar/embed.h>
#include <mlir-c/Transforms.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "swiglu.h"

enum { BATCH = 16, WIDTH = 8, HIDDEN = 10, STEPS = 60 };

static ap_error err;

static void check(ap_status status) {
  if (status == AP_OK)
    return;
  fprintf(stderr, "framework: %s\n", err.message);
  exit(EXIT_FAILURE);
}

/* Learns to give back its input. */
static MlirModule build_model(MlirContext context) {
  ap_builder *b;
  check(ap_builder_create_in(context, &err, &b));
  MlirValue x = ap_build_argument(b, "x", AP_ARGUMENT_BATCH, AP_F32, AP_DIMS(BATCH, WIDTH));
  MlirValue gate = ap_build_argument(b, "gate", AP_ARGUMENT_PARAM, AP_F32, AP_DIMS(WIDTH, HIDDEN));
  MlirValue up = ap_build_argument(b, "up", AP_ARGUMENT_PARAM, AP_F32, AP_DIMS(WIDTH, HIDDEN));
  MlirValue down = ap_build_argument(b, "down", AP_ARGUMENT_PARAM, AP_F32, AP_DIMS(HIDDEN, WIDTH));
  MlirValue halves[] = {ap_build_matmul(b, x, gate, false, false),
                        ap_build_matmul(b, x, up, false, false)};
  MlirValue hidden = ap_build_op(b, "toy.swiglu", 2, halves, 0, NULL, NULL);
  MlirValue miss = ap_build_binary(b, "ap.sub", ap_build_matmul(b, hidden, down, false, false), x);
  MlirValue squares = ap_build_binary(b, "ap.mul", miss, miss);
  ap_build_result(b, "loss", ap_build_reduce(b, squares, AP_REDUCE_MEAN, AP_DIMS(0, 1), false));
  MlirModule module;
  check(ap_builder_finish_module(b, &err, &module));
  ap_builder_destroy(b);
  return module;
}

static ap_options *choose_strategy(void) {
  static const ap_setting settings[] = {{"mesh", "dp=2,tp=2"},  {"shard", "x=dp,_"},
                                        {"shard", "gate=_,tp"}, {"shard", "up=_,tp"},
                                        {"shard", "down=tp,_"}, {"optimizer", "adamw"}};
  ap_options *options;
  check(ap_options_create(&err, &options));
  for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
    check(ap_options_set(options, settings[i].name, settings[i].value, &err));
  return options;
}

/* The framework's own pass. */
static void print_gradients(MlirOperation module, MlirExternalPass pass, void *state) {
  (void)pass, (void)state;
  ap_param_grad *list;
  int64_t count;
  check(ap_read_param_grads(mlirModuleFromOperation(module), &err, &list, &count));
  for (int64_t i = 0; i < count; i++) {
    MlirStringRef op = mlirIdentifierStr(mlirOperationGetName(mlirOpResultGetOwner(list[i].grad)));
    printf("the gradient of %.*s comes from %.*s\n", (int)list[i].name.length, list[i].name.data,
           (int)op.length, op.data);
  }
  free(list);
}

static void do_nothing(void *state) { (void)state; }
static void *share_state(void *state) { return state; }

static MlirPass own_pass(void) {
  static const int64_t identity;
  MlirStringRef name = mlirStringRefCreateFromCString("print-gradients");
  return mlirCreateExternalPass(
      mlirTypeIDCreate(&identity), name, name, name,
      mlirStringRefCreateFromCString("builtin.module"), 0, NULL,
      (MlirExternalPassCallbacks){do_nothing, do_nothing, NULL, share_state, print_gradients},
      NULL);
}

static ap_plan *compile(void) {
  MlirContext context = mlirContextCreate();
  check(ap_load_dialects(context, &err));
  check(declare_swiglu(context, &err));
  MlirModule module = build_model(context);
  ap_options *options = choose_strategy();

  MlirPassManager manager = mlirPassManagerCreate(context);
  mlirPassManagerAddOwnedPass(manager, mlirCreateTransformsCSE());
  const char *name;
  for (int i = 0; (name = ap_pipeline_pass(options, i)); i++) {
    check(ap_add_pass(mlirPassManagerGetAsOpPassManager(manager), name, options, &err));
    if (strcmp(name, "ap-reshard-op") == 0)
      mlirPassManagerAddOwnedPass(manager, own_pass());
  }
  check(ap_run_passes(manager, module, &err));

  ap_plan *plan;
  check(ap_plan_from_module(module, options, &err, &plan));
  mlirPassManagerDestroy(manager);
  ap_options_destroy(options);
  mlirModuleDestroy(module);
  mlirContextDestroy(context);
  return plan;
}

static void train(const ap_plan *plan) {
  static float storage[BATCH * WIDTH + 3 * WIDTH * HIDDEN];
  for (size_t i = 0; i < sizeof storage / sizeof *storage; i++)
    storage[i] = (float)(i * i % 101) / 101 - 0.5F;

  ap_session *session;
  check(ap_session_open(plan, &(ap_session_config){0}, &err, &session));
  ap_tensor_info info;
  float *next = storage;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++) {
    if (info.role != AP_BINDING_INPUT && info.role != AP_BINDING_PARAM)
      continue;
    DLTensor buffer = {next, {kDLCPU, 0}, info.rank, {kDLFloat, 32, 1}, info.shape, NULL, 0};
    check(ap_session_bind(session, i, &buffer, &err));
    next += info.shape[0] * info.shape[1];
  }
  for (int step = 1; step <= STEPS; step++) {
    double loss;
    check(ap_session_step(session, 0.03, &err, &loss));
    if (step == 1 || step % 20 == 0)
      printf("step %d: loss %.6f, last weight %.6f\n", step, loss, next[-1]);
  }
  ap_session_close(session);
}

int main(int argc, char **argv) {
  ap_plan *plan = compile();
  train(plan);
  if (argc > 1)
    check(ap_plan_save(plan, argv[1], &err));
  ap_plan_destroy(plan);
  return EXIT_SUCCESS;
}
