/* Prints the training step of a Llama as a program, through the builder.
 *
 * The program has no mesh and no layout: flags of `autopar` add them, as in scripts/demo. Its
 * parameters have Hugging Face's names and shapes. The label at a position is the token to predict
 * there, so the caller shifts the labels. */
#include <autopar/builder.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { LAYERS, HIDDEN, FFN, HEADS, KV_HEADS, VOCAB, SEQ, BATCH, NUM_SIZES };
enum { MAX_SIZE = 1 << 24 };

static const struct {
  const char *flag;
  int64_t initial;
} known_sizes[NUM_SIZES] = {
    [LAYERS] = {"layers", 2}, [HIDDEN] = {"hidden", 64},    [FFN] = {"ffn", 176},
    [HEADS] = {"heads", 4},   [KV_HEADS] = {"kv-heads", 2}, [VOCAB] = {"vocab", 256},
    [SEQ] = {"seq", 32},      [BATCH] = {"batch", 8},
};

typedef struct llama {
  ap_builder *builder;
  int64_t size[NUM_SIZES];
  MlirValue cos, sin;
  char scope[64];
} llama;

static int64_t depth_of(const llama *model) { return model->size[HIDDEN] / model->size[HEADS]; }

static void enter(llama *model, const char *scope) {
  snprintf(model->scope, sizeof model->scope, "%s", scope);
  ap_builder_set_scope(model->builder, scope);
}

/* `name` is relative to the scope. */
static MlirValue parameter(llama *model, const char *name, ap_dims shape) {
  char full_name[128];
  snprintf(full_name, sizeof full_name, "%s.%s", model->scope, name);
  return ap_build_argument(model->builder, full_name, AP_ARGUMENT_PARAM, AP_F32, shape);
}

static MlirValue linear(llama *model, const char *name, MlirValue x, int64_t in, int64_t out) {
  return ap_build_matmul(model->builder, x, parameter(model, name, AP_DIMS(out, in)), false, true);
}

static MlirValue norm(llama *model, const char *name, MlirValue x) {
  MlirValue weight = parameter(model, name, AP_DIMS(model->size[HIDDEN]));
  return ap_build_rms_norm(model->builder, x, weight, 1e-5);
}

/* Projects [batch, seq, hidden] to [batch, heads, seq, depth]. */
static MlirValue project(llama *model, const char *name, MlirValue x, int64_t heads) {
  const int64_t *size = model->size;
  x = linear(model, name, x, size[HIDDEN], heads * depth_of(model));
  x = ap_build_reshape(model->builder, x, AP_DIMS(size[BATCH], size[SEQ], heads, depth_of(model)));
  return ap_build_transpose(model->builder, x, AP_DIMS(0, 2, 1, 3));
}

/* RoPE: x * cos + concat(-second half, first half) * sin. */
static MlirValue rotate(llama *model, MlirValue x, int64_t heads) {
  ap_builder *b = model->builder;
  int64_t batch = model->size[BATCH], seq = model->size[SEQ], half = depth_of(model) / 2;
  MlirValue first = ap_build_slice(b, x, AP_DIMS(0, 0, 0, 0), AP_DIMS(batch, heads, seq, half));
  MlirValue second =
      ap_build_slice(b, x, AP_DIMS(0, 0, 0, half), AP_DIMS(batch, heads, seq, 2 * half));
  MlirValue halves[] = {ap_build_unary(b, "ap.neg", second), first};
  MlirValue turned = ap_build_binary(b, "ap.mul", ap_build_concat(b, 2, halves, 3), model->sin);
  return ap_build_binary(b, "ap.add", ap_build_binary(b, "ap.mul", x, model->cos), turned);
}

/* Each key/value head serves heads / kv-heads of the query heads. */
static MlirValue attention(llama *model, MlirValue x) {
  ap_builder *b = model->builder;
  const int64_t *size = model->size;
  MlirValue q = project(model, "self_attn.q_proj.weight", x, size[HEADS]);
  MlirValue k = project(model, "self_attn.k_proj.weight", x, size[KV_HEADS]);
  MlirValue v = project(model, "self_attn.v_proj.weight", x, size[KV_HEADS]);
  q = rotate(model, q, size[HEADS]);
  k = rotate(model, k, size[KV_HEADS]);
  x = ap_build_transpose(b, ap_build_attention(b, q, k, v, NULL, true), AP_DIMS(0, 2, 1, 3));
  x = ap_build_reshape(b, x, AP_DIMS(size[BATCH], size[SEQ], size[HIDDEN]));
  return linear(model, "self_attn.o_proj.weight", x, size[HIDDEN], size[HIDDEN]);
}

static MlirValue feed_forward(llama *model, MlirValue x) {
  ap_builder *b = model->builder;
  int64_t hidden = model->size[HIDDEN], ffn = model->size[FFN];
  MlirValue gate = linear(model, "mlp.gate_proj.weight", x, hidden, ffn);
  MlirValue up = linear(model, "mlp.up_proj.weight", x, hidden, ffn);
  x = ap_build_binary(b, "ap.mul", ap_build_unary(b, "ap.silu", gate), up);
  return linear(model, "mlp.down_proj.weight", x, ffn, hidden);
}

static MlirValue layer(llama *model, int64_t index, MlirValue x) {
  char scope[sizeof model->scope];
  snprintf(scope, sizeof scope, "model.layers.%" PRId64, index);
  enter(model, scope);
  MlirValue attended = attention(model, norm(model, "input_layernorm.weight", x));
  x = ap_build_binary(model->builder, "ap.add", x, attended);
  MlirValue mixed = feed_forward(model, norm(model, "post_attention_layernorm.weight", x));
  return ap_build_binary(model->builder, "ap.add", x, mixed);
}

static void write_llama(llama *model) {
  ap_builder *b = model->builder;
  const int64_t *size = model->size;
  ap_dims tokens = AP_DIMS(size[BATCH], size[SEQ]), angles = AP_DIMS(size[SEQ], depth_of(model));
  MlirValue ids = ap_build_argument(b, "input_ids", AP_ARGUMENT_BATCH, AP_I64, tokens);
  MlirValue labels = ap_build_argument(b, "labels", AP_ARGUMENT_BATCH, AP_I64, tokens);

  /* A real run feeds the cosine and sine of position * theta^(-2 (i mod depth/2) / depth) through
   * --input. Seeded values are independent random numbers instead: each position then gets a fixed
   * linear map that is no rotation. That costs the same and trains, but it is not RoPE. */
  model->cos = ap_build_argument(b, "rope.cos", AP_ARGUMENT_PLAIN, AP_F32, angles);
  model->sin = ap_build_argument(b, "rope.sin", AP_ARGUMENT_PLAIN, AP_F32, angles);

  enter(model, "model.embed_tokens");
  MlirValue table = parameter(model, "weight", AP_DIMS(size[VOCAB], size[HIDDEN]));
  MlirValue x = ap_build_embedding(b, table, ids);
  for (int64_t i = 0; i < size[LAYERS]; i++)
    x = layer(model, i, x);
  enter(model, "model.norm");
  x = norm(model, "weight", x);
  enter(model, "lm_head");
  MlirValue logits = linear(model, "weight", x, size[HIDDEN], size[VOCAB]);
  ap_builder_set_scope(b, NULL);
  ap_build_result(b, "loss", ap_build_cross_entropy(b, logits, labels));
}

static bool read_sizes(int argc, char **argv, int64_t *size) {
  struct option options[NUM_SIZES + 1] = {0};
  for (int i = 0; i < NUM_SIZES; i++) {
    options[i] = (struct option){known_sizes[i].flag, required_argument, NULL, i};
    size[i] = known_sizes[i].initial;
  }
  for (int i; (i = getopt_long(argc, argv, "", options, NULL)) >= 0;) {
    char *end;
    if (i >= NUM_SIZES)
      return false;
    size[i] = strtoll(optarg, &end, 10);
    if (*end || size[i] < 1 || size[i] > MAX_SIZE)
      return false;
  }
  return optind == argc && size[HIDDEN] % (2 * size[HEADS]) == 0;
}

static void print_usage(const char *program) {
  fprintf(stderr, "usage: %s [--SIZE N]... > llama.mlir\nThe sizes, with their defaults:", program);
  for (int i = 0; i < NUM_SIZES; i++)
    fprintf(stderr, " --%s %" PRId64, known_sizes[i].flag, known_sizes[i].initial);
  fprintf(stderr, "\nEach is from 1 to %d, and --hidden is a multiple of twice --heads.\n",
          MAX_SIZE);
}

int main(int argc, char **argv) {
  llama model = {0};
  if (!read_sizes(argc, argv, model.size)) {
    print_usage(argv[0]);
    return 2;
  }
  ap_error err;
  char *text = NULL;
  ap_status status = ap_builder_create(&err, &model.builder);
  if (status == AP_OK) {
    write_llama(&model);
    status = ap_builder_finish(model.builder, &err, &text);
  }
  ap_builder_destroy(model.builder);
  if (status != AP_OK) {
    fprintf(stderr, "%s: %s\n", argv[0], err.message);
    return EXIT_FAILURE;
  }
  bool written = fputs(text, stdout) != EOF && fflush(stdout) == 0;
  if (!written)
    perror(argv[0]);
  free(text);
  return written ? EXIT_SUCCESS : EXIT_FAILURE;
}
