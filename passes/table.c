/* The one list of passes, what each needs to have run, and the one pipeline. */
#include <mlir-c/Diagnostics.h>

#include "autopar/embed.h"
#include "codegen/lower.h"
#include "dialects/bridge.h"
#include "ir/marks.h"
#include "ir/verify.h"
#include "passes/train/update.h"

AP_NODISCARD ap_function_pass ap_annotate, ap_strip_layouts, ap_propagate, ap_autodiff, ap_optimize,
    ap_partition, ap_lint, ap_decompose_reshard, ap_fold_reshard, ap_lower_reshard, ap_cut_stages,
    ap_amp, ap_sequence_parallel, ap_recompute, ap_zero, ap_micro_batch, ap_schedule_jobs,
    ap_overlap, ap_select_rank, ap_isolate_micro_batches, ap_keep_layouts, ap_simplify,
    ap_route_experts, ap_expert_rounds, ap_context_parallel, ap_chunk_loss, ap_lower_rotations,
    ap_unmerge_tokens, ap_count_flops, ap_recompute_cheap;

typedef enum reach {
  EACH_FUNCTION, /* of straight-line code */
  ENTRY,         /* the program's one public function, of straight-line code */
  MODULE,        /* given the module itself, whatever it holds */
} reach;

typedef struct pass_row {
  ap_pass_def def; /* first, so that the two convert */
  ap_function_pass *run;
  reach reach;
  const char *options; /* names, each between spaces */
} pass_row;

static bool lists(const char *list, const char *name) {
  size_t length = strlen(name);
  for (const char *at = strstr(list, name); at; at = strstr(at + 1, name))
    if (at[-1] == ' ' && at[length] == ' ')
      return true;
  return false;
}

static const ap_option_info *option_of_row(const ap_pass_def *def, int index) {
  for (int i = 0; ap_any_option_at(i); i++)
    if (lists(((const pass_row *)def)->options, ap_any_option_at(i)->name) && index-- == 0)
      return ap_any_option_at(i);
  return NULL;
}

static const ap_option_info *option_of_pipeline(const ap_pass_def *def, int index) {
  (void)def;
  return ap_option_info_at(index);
}

/* Says whether a prerequisite is due. */
typedef bool condition(ap_program *program, MlirOperation function, const ap_options *options);

static bool lacks_layouts(ap_program *program, MlirOperation function, const ap_options *options) {
  (void)program, (void)options;
  return ap_function_progress(function) == AP_WRITTEN;
}

/* Without a mesh, gradients and updates are built as they would be for one device. */
static bool lacks_layouts_on_mesh(ap_program *program, MlirOperation function,
                                  const ap_options *options) {
  return program->meshes.count > 0 && lacks_layouts(program, function, options);
}

static bool lacks_gradients(ap_program *program, MlirOperation function,
                            const ap_options *options) {
  (void)options;
  return !ap_has_param_grads(program, function);
}

static bool lacks_layouts_for_gradients(ap_program *program, MlirOperation function,
                                        const ap_options *options) {
  return lacks_layouts_on_mesh(program, function, options) &&
         lacks_gradients(program, function, options);
}

static bool is_unpartitioned(ap_program *program, MlirOperation function,
                             const ap_options *options) {
  (void)program, (void)options;
  return ap_function_progress(function) != AP_PARTITIONED;
}

static bool is_cut_unpartitioned(ap_program *program, MlirOperation function,
                                 const ap_options *options) {
  return options->values.micro_batches > 1 && is_unpartitioned(program, function, options);
}

static bool lacks_jobs(ap_program *program, MlirOperation function, const ap_options *options) {
  (void)program, (void)options;
  return !ap_get(function, "ap.schedule").ptr;
}

static bool splits_context(ap_program *program, MlirOperation function, const ap_options *options) {
  (void)program, (void)options;
  return ap_get(function, AP_SPLIT_CONTEXT).ptr;
}

static bool always(ap_program *program, MlirOperation function, const ap_options *options) {
  (void)program, (void)function, (void)options;
  return true;
}

/* What lets each pass run alone. Its rows run in this order, each after its own prerequisites. */
static const struct {
  const char *pass, *needs;
  condition *when;
} prerequisites[] = {
    {"ap-context-parallel", "ap-propagate", lacks_layouts},
    {"ap-sequence-parallel", "ap-propagate", lacks_layouts},
    {"ap-autodiff", "ap-propagate", lacks_layouts_for_gradients},
    {"ap-recompute", "ap-autodiff", lacks_gradients},
    {"ap-recompute-cheap", "ap-autodiff", lacks_gradients},
    {"ap-zero", "ap-propagate", lacks_layouts},
    {"ap-optimizer", "ap-autodiff", lacks_gradients},
    {"ap-optimizer", "ap-propagate", lacks_layouts_on_mesh},
    {"ap-keep-layouts", "ap-propagate", lacks_layouts},
    {"ap-partition", "ap-propagate", lacks_layouts},
    {"ap-lint", "ap-partition", is_unpartitioned},
    {"ap-micro-batch", "ap-partition", is_cut_unpartitioned},
    {"ap-chunk-loss", "ap-partition", is_unpartitioned},
    {"ap-route-experts", "ap-partition", is_unpartitioned},
    /* Also in a partitioned function, where a later pass may have built an op that expands. */
    {"ap-schedule", "ap-partition", lacks_jobs},
    {"ap-schedule", "ap-route-experts", lacks_jobs},
    {"ap-schedule", "ap-reshard-op", lacks_jobs},
    {"ap-lower-rotations", "ap-schedule", lacks_jobs},
    {"ap-expert-rounds", "ap-schedule", lacks_jobs},
    {"ap-expert-rounds", "ap-lower-rotations", splits_context},
    {"ap-overlap", "ap-expert-rounds", always},
    {"ap-select-rank", "ap-propagate", lacks_layouts},
    {"ap-lower-to-plan", "ap-expert-rounds", always},
};

const char *ap_pass_prerequisite(const ap_pass_def *pass, int index) {
  for (int i = 0; i < AP_COUNT(prerequisites); i++)
    if (strcmp(prerequisites[i].pass, pass->name) == 0 && index-- == 0)
      return prerequisites[i].needs;
  return NULL;
}

static const pass_row *find_pass(const char *name);

static ap_status run_with_prerequisites(const pass_row *row, ap_program *program,
                                        MlirOperation function, const ap_options *options) {
  for (int i = 0; i < AP_COUNT(prerequisites); i++)
    if (strcmp(prerequisites[i].pass, row->def.name) == 0 &&
        prerequisites[i].when(program, function, options))
      AP_TRY(run_with_prerequisites(find_pass(prerequisites[i].needs), program, function, options));
  return row->run(program, function, options);
}

static ap_status run_on_function(const pass_row *row, ap_program *program, MlirOperation function,
                                 const ap_options *options) {
  program->error_location = mlirOperationGetLocation(function);
  if (!ap_is_straight_line(function))
    return ap_fail(&program->error, AP_INVALID,
                   "the function has control flow, which autopar cannot run: a training step must "
                   "be one block that ends in a return");
  if (ap_function_progress(function) == AP_WRITTEN)
    AP_TRY(ap_check_marks(program, function));
  return run_with_prerequisites(row, program, function, options);
}

static ap_status run_on_program(const pass_row *row, ap_program *program,
                                const ap_options *options) {
  if (row->reach == MODULE)
    return row->run(program, program->module, options);
  if (row->reach == ENTRY) {
    MlirOperation entry;
    AP_TRY(ap_find_entry(program, &entry));
    return run_on_function(row, program, entry, options);
  }
  AP_FOR_EACH_OP (op, ap_body_of(program->module))
    if (ap_is_function(op) && !ap_get(op, AP_UPDATE_FUNCTION).ptr &&
        !ap_get(op, AP_GRADIENT_FUNCTION).ptr)
      AP_TRY(run_on_function(row, program, op, options));
  return AP_OK;
}

static bool run_row(const ap_pass_def *def, MlirOperation module, const ap_options *options) {
  if (!ap_verify_declared_ops(module))
    return false;
  ap_program program;
  bool done = ap_program_open(&program, module) == AP_OK &&
              run_on_program((const pass_row *)def, &program, options) == AP_OK;
  if (!done)
    mlirEmitError(program.error_location, program.error.message);
  ap_program_close(&program);
  return done;
}

#define SWITCH_NAME(name, help) " " #name

static ap_status lower_to_plan(ap_program *program, MlirOperation function,
                               const ap_options *options) {
  const ap_option_values *values = &options->values;
  return ap_lower_to_plan(program, function, (ap_lowering){values->target, values->switches});
}

static bool run_verifier(const ap_pass_def *def, MlirOperation module, const ap_options *options) {
  (void)def, (void)options;
  return ap_verify(module);
}

#define PASS(name, function, reach, options, summary)                                              \
  {{(name), (summary), option_of_row, run_row, NULL}, (function), (reach), " " options " "}

/* Those of the pipeline are in its order, which docs/internals/passes.md then shows. */
static const pass_row rows[] = {
    PASS("ap-annotate", ap_annotate, ENTRY,
         "mesh shard pipeline-axis sequence-parallel context-parallel",
         "Check the signature, and write a mesh and the arguments' layouts into the program"),
    PASS("ap-strip-layouts", ap_strip_layouts, ENTRY, "", "Remove every mesh, layout and reshard"),
    PASS("ap-simplify", ap_simplify, EACH_FUNCTION, "",
         "Recognize norms, GELUs, attention and its masks that are written by hand, and keep the "
         "channels last between convolutions"),
    PASS("ap-count-flops", ap_count_flops, ENTRY,
         "optimizer micro-batches independent-micro-batches",
         "Note the arithmetic that a step needs, for its predicted utilisation"),
    PASS("ap-unmerge-tokens", ap_unmerge_tokens, EACH_FUNCTION, "",
         "Give the batch and the sequence a dim each where a model has merged them into rows"),
    PASS("ap-isolate-micro-batches", ap_isolate_micro_batches, ENTRY, "micro-batches",
         "Make a program for one micro-batch pick its rows from a batch of several"),
    PASS("ap-cut-stages", ap_cut_stages, ENTRY,
         "pipeline-axis chunks schedule amp target tf32 cluster held",
         "Give every op its chunk of a pipeline, by its mesh or by cutting the program"),
    PASS("ap-amp", ap_amp, EACH_FUNCTION, "", "Make matrix products and activations bf16"),
    PASS("ap-propagate", ap_propagate, EACH_FUNCTION, "", "Give every value a layout"),
    PASS("ap-context-parallel", ap_context_parallel, EACH_FUNCTION,
         "context-parallel context-method mesh pipeline-axis sequence-parallel optimizer recompute",
         "Split the sequence everywhere, in an order that gives all ranks equal causal work"),
    PASS("ap-sequence-parallel", ap_sequence_parallel, EACH_FUNCTION,
         "sequence-parallel keep-gathered micro-batches",
         "Split the sequence wherever activations are copies over an axis"),
    PASS("ap-autodiff", ap_autodiff, EACH_FUNCTION, "",
         "Append the backward ops and the param-grad list"),
    PASS("ap-recompute", ap_recompute, EACH_FUNCTION, "recompute",
         "Compute the activations of some scopes again in the backward pass"),
    PASS("ap-recompute-cheap", ap_recompute_cheap, EACH_FUNCTION, "",
         "Compute again in the backward pass what cheap ops can make from the activations that it "
         "keeps"),
    PASS("ap-zero", ap_zero, EACH_FUNCTION,
         "zero zero-axis keep-gathered micro-batches amp sequence-parallel held",
         "Split the gradients on the list, and so the optimizer's state, over some axes; at stage "
         "3, "
         "or with amp, also the parameters"),
    PASS("ap-optimizer", ap_optimize, EACH_FUNCTION,
         "optimizer lr betas eps momentum weight-decay clip-norm grad-norm amp",
         "Append clipping and the updates, and with amp the skipping of a non-finite step; state "
         "becomes further arguments"),
    PASS("ap-keep-layouts", ap_keep_layouts, EACH_FUNCTION, "held",
         "Give weights, buffers and state the layouts in which a session holds them"),
    PASS("ap-partition", ap_partition, EACH_FUNCTION, "",
         "Insert a reshard wherever an op needs another layout, and expand softmax, norms, argmax, "
         "attention and the loss into local ops"),
    PASS("ap-lint", ap_lint, EACH_FUNCTION, "sequence-parallel",
         "Warn of repeated matrix work and of gathers that nobody asked for"),
    PASS("ap-micro-batch", ap_micro_batch, EACH_FUNCTION, "micro-batches",
         "Build the ops again for each size of micro-batch, and accumulate what is summed over the "
         "batch"),
    PASS("ap-chunk-loss", ap_chunk_loss, EACH_FUNCTION, "loss-chunks target",
         "Compute large logits, their loss and their gradients a chunk of the rows at a time"),
    PASS("ap-route-experts", ap_route_experts, EACH_FUNCTION, "expert-capacity",
         "Sort the rows of grouped products by expert, and bring them to their experts and back"),
    PASS("ap-decompose-reshard", ap_decompose_reshard, MODULE, "",
         "Split each reshard into the cheapest single steps"),
    PASS("ap-fold-reshard", ap_fold_reshard, MODULE, "",
         "Remove identities, twins and round trips, and merge steps"),
    PASS("ap-reshard-op", ap_lower_reshard, MODULE, "",
         "Turn each step into a collective or a local op"),
    PASS("ap-schedule", ap_schedule_jobs, EACH_FUNCTION, "schedule",
         "Sort the ops into the jobs of a schedule, by role and chunk"),
    PASS("ap-lower-rotations", ap_lower_rotations, EACH_FUNCTION, "",
         "Turn each hop of a ring into an exchange with the next rank"),
    PASS("ap-expert-rounds", ap_expert_rounds, EACH_FUNCTION, "target",
         "Add rounds for the rows that the experts' buffers cannot hold at once, and on CUDA move "
         "other work beside the exchanges"),
    PASS("ap-overlap", ap_overlap, EACH_FUNCTION, "target tf32 cluster overlap-pieces",
         "Bucket collectives, start them early enough to overlap compute, and on CUDA cut those of "
         "tensor parallelism into pieces"),
    PASS("ap-select-rank", ap_select_rank, EACH_FUNCTION, "rank",
         "Drop other ranks' ops, arguments, results and param-grad entries"),
    PASS("ap-lower-to-plan", lower_to_plan, ENTRY, "target" AP_SWITCHES(SWITCH_NAME),
         "Fuse kernels, place buffers, and emit the plan dialect with its calls, streams and "
         "events"),
    {.def = {"ap-verify", "Run the verifier, checking ops that repeat only once", option_of_row,
             run_verifier, NULL},
     .options = " "},
};

const ap_pass_def *ap_pass_at(int index) {
  return index < AP_COUNT(rows) ? &rows[index].def : NULL;
}

static const pass_row *find_pass(const char *name) {
  for (int i = 0; i < AP_COUNT(rows); i++)
    if (strcmp(rows[i].def.name, name) == 0)
      return &rows[i];
  return NULL;
}

static void append(MlirOpPassManager manager, const char *name, const ap_options *options) {
  ap_bridge_add_pass(manager, &find_pass(name)->def, options ? options->given.count : 0,
                     options ? options->given.items : NULL);
}

/* NULL after the last. */
static const char *pipeline_pass(const ap_options *options, bool lint, int index) {
  static const ap_option_values none = {0};
  const ap_option_values *values = options ? &options->values : &none;
  bool trains = values->optimizer != AP_FORWARD_ONLY;
  bool has_context = values->context_axis || values->context_method != AP_CONTEXT_CHEAPEST ||
                     ap_offers_context_axis(values);
  const struct {
    const char *name;
    bool runs;
  } order[] = {
      {"ap-annotate", true},
      {"ap-simplify", true},
      {"ap-count-flops", true},
      {"ap-unmerge-tokens", has_context},
      {"ap-isolate-micro-batches", values->independent && values->micro_batches > 1},
      {"ap-cut-stages", true},
      {"ap-amp", values->amp},
      {"ap-propagate", true},
      {"ap-context-parallel", has_context},
      {"ap-sequence-parallel", values->sequence_axis},
      {"ap-autodiff", trains},
      {"ap-recompute", trains && values->recompute.count > 0},
      {"ap-recompute-cheap", trains && values->recomputes_cheap},
      {"ap-zero", values->zero > 0},
      {"ap-optimizer", trains},
      {"ap-keep-layouts", values->held.count > 0},
      {"ap-partition", true},
      {"ap-lint", lint},
      {"ap-micro-batch", values->micro_batches > 1},
      {"ap-chunk-loss", values->loss_chunks != 1},
      {"ap-route-experts", true},
      {"ap-decompose-reshard", true},
      {"ap-fold-reshard", true},
      {"ap-reshard-op", true},
      {"ap-schedule", true},
      {"ap-lower-rotations", values->context_method == AP_CONTEXT_RING},
      {"ap-overlap", true},
      {"ap-lower-to-plan", true},
  };
  for (int i = 0; i < AP_COUNT(order); i++)
    if (order[i].runs && index-- == 0)
      return order[i].name;
  return NULL;
}

const char *ap_pipeline_pass(const ap_options *options, int index) {
  return pipeline_pass(options, false, index);
}

static void populate(MlirOpPassManager manager, const ap_options *options) {
  for (int i = 0; ap_pipeline_pass(options, i); i++)
    append(manager, ap_pipeline_pass(options, i), options);
}

static void append_verified(MlirPassManager manager, const char *name, const ap_options *options) {
  append(mlirPassManagerGetAsOpPassManager(manager), name, options);
  append(mlirPassManagerGetAsOpPassManager(manager), "ap-verify", NULL);
}

void ap_add_compilation(MlirPassManager manager, const ap_options *options, bool strip) {
  mlirPassManagerEnableVerifier(manager, false);
  if (strip)
    append_verified(manager, "ap-strip-layouts", options);
  for (int i = 0; pipeline_pass(options, true, i); i++)
    append_verified(manager, pipeline_pass(options, true, i), options);
}

/* MLIR would abort. */
static ap_status check_manager(MlirOpPassManager manager, ap_error *err) {
  if (manager.ptr && ap_bridge_takes_modules(manager))
    return AP_OK;
  return ap_fail(err, AP_INVALID, "autopar's passes need a pass manager for builtin.module");
}

ap_status ap_add_pass(MlirOpPassManager manager, const char *name, const ap_options *options,
                      ap_error *err) {
  AP_TRY(check_manager(manager, err));
  if (find_pass(name)) {
    append(manager, name, options);
    return AP_OK;
  }
  ap_nearest nearest = {.wanted = name};
  for (int i = 0; i < AP_COUNT(rows); i++)
    ap_nearest_offer(&nearest, rows[i].def.name);
  ap_error_set(err, "there is no pass '%.200s'", name);
  ap_nearest_suggest(&nearest, err);
  return AP_BAD_OPTION;
}

ap_status ap_add_pipeline(MlirOpPassManager manager, const ap_options *options, ap_error *err) {
  AP_TRY(check_manager(manager, err));
  populate(manager, options);
  return AP_OK;
}

void ap_register_passes(void) {
  static const ap_pass_def pipeline = {"ap-pipeline",
                                       "Run all the passes, from a program to a plan",
                                       option_of_pipeline, NULL, populate};
  for (int i = 0; i < AP_COUNT(rows); i++)
    ap_bridge_register_pass(&rows[i].def);
  ap_bridge_register_pass(&pipeline);
}
