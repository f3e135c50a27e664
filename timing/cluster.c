/* A cluster as JSON. One table of its fields drives the reader and the writer. */
#include "timing/cluster.h"

#include <jansson.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>

#include "autopar/runtime.h"
#include "runtime/io/encoding.h"
#include "runtime/io/file.h"

enum { MOST_FILE_BYTES = 1 << 20 };
/* These keep every predicted time finite. */
static const double LEAST_RATE = 1, MOST = 1e24;

typedef enum field_kind { COUNT, RATE, AMOUNT, SHARE, CURVE } field_kind;

typedef struct field {
  const char *name;
  field_kind kind;
  size_t offset;
} field;

#define FIELD(name, kind) {#name, (kind), offsetof(ap_cluster, name)}
#define IN(name, kind, suffix, precision)                                                          \
  {#name suffix, (kind),                                                                           \
   offsetof(ap_cluster, name) +                                                                    \
       (precision) * ((kind) == CURVE ? sizeof(ap_curve) : sizeof(double))}
#define BY_PRECISION(name, kind)                                                                   \
  IN(name, kind, "_f32", AP_IN_F32), IN(name, kind, "_tf32", AP_IN_TF32),                          \
      IN(name, kind, "_bf16", AP_IN_BF16)

static const field fields[] = {
    FIELD(ranks_per_node, COUNT),
    FIELD(memory_bytes, RATE),
    FIELD(reserved_bytes, AMOUNT),
    BY_PRECISION(peak_flops, RATE),
    BY_PRECISION(products, CURVE),
    BY_PRECISION(attention, CURVE),
    FIELD(kernels, CURVE),
    FIELD(link, CURVE),
    FIELD(network_bytes_per_second, RATE),
    FIELD(network_seconds, AMOUNT),
    FIELD(launch_seconds, AMOUNT),
    FIELD(contention, SHARE),
};

static ap_status read_number(const json_t *value, field_kind kind, ap_error *err, double *out) {
  static const char *const wanted[] = {[COUNT] = "a whole number, 1 or more",
                                       [RATE] = "a number from 1 to 1e24",
                                       [AMOUNT] = "a number from 0 to 1e24",
                                       [SHARE] = "a number from 0 to 1"};
  *out = json_number_value(value);
  bool fits = json_is_number(value) && *out >= (kind <= RATE ? LEAST_RATE : 0) &&
              *out <= (kind == SHARE   ? 1
                       : kind == COUNT ? AP_MAX_RANKS
                                       : MOST) &&
              (kind != COUNT || *out == floor(*out));
  return fits ? AP_OK : ap_fail(err, AP_INVALID, "expected %s", wanted[kind]);
}

static ap_status read_point(const json_t *pair, ap_curve *curve, ap_error *err) {
  int at = curve->count++;
  if (json_array_size(pair) != 2)
    return ap_fail(err, AP_INVALID, "expected [size, rate]");
  AP_TRY(read_number(json_array_get(pair, 0), RATE, err, &curve->points[at].size));
  AP_TRY(read_number(json_array_get(pair, 1), RATE, err, &curve->points[at].rate));
  if (at > 0 && curve->points[at].size <= curve->points[at - 1].size)
    return ap_fail(err, AP_INVALID, "its size is not above that of the point before");
  return AP_OK;
}

static ap_status read_curve(const json_t *value, ap_error *err, ap_curve *out_curve) {
  *out_curve = (ap_curve){.count = json_is_number(value), .points = {{.size = 1}}};
  if (json_is_number(value))
    return read_number(value, RATE, err, &out_curve->points[0].rate);
  size_t count = json_array_size(value);
  if (count == 0 || count > AP_MAX_CURVE_POINTS)
    return ap_fail(err, AP_INVALID, "expected a rate, or 1 to %d points of [size, rate]",
                   AP_MAX_CURVE_POINTS);
  for (size_t i = 0; i < count; i++)
    if (read_point(json_array_get(value, i), out_curve, err) != AP_OK) {
      ap_error_prefix(err, "point %zu", i);
      return AP_INVALID;
    }
  return AP_OK;
}

static const ap_cluster *find_preset(const char *name, ap_nearest *nearest) {
  const ap_cluster *preset = NULL;
  for (int i = 0; (preset = ap_preset_cluster(i)) && strcmp(preset->name, name) != 0; i++)
    ap_nearest_offer(nearest, preset->name);
  return preset;
}

static ap_status read_base(const json_t *base, ap_error *err, ap_cluster *cluster) {
  ap_nearest nearest = {.wanted = json_is_string(base) ? json_string_value(base) : ""};
  const ap_cluster *preset = find_preset(nearest.wanted, &nearest);
  if (preset) {
    *cluster = *preset;
    return AP_OK;
  }
  ap_error_set(err, "'base': expected cpu, a100, h100, h200 or b200");
  ap_nearest_suggest(&nearest, err);
  return AP_INVALID;
}

static ap_status check_keys(json_t *object, ap_error *err) {
  const char *key;
  json_t *value;
  json_object_foreach(object, key, value) {
    ap_nearest nearest = {.wanted = key};
    bool is_known = strcmp(key, "base") == 0 || strcmp(key, "note") == 0;
    for (int i = 0; i < AP_COUNT(fields); i++) {
      is_known |= strcmp(key, fields[i].name) == 0;
      ap_nearest_offer(&nearest, fields[i].name);
    }
    if (is_known)
      continue;
    ap_error_set(err, "there is no field '%s'", ap_name_phrase(key).text);
    ap_nearest_suggest(&nearest, err);
    return AP_INVALID;
  }
  return AP_OK;
}

static ap_status read_fields(json_t *object, ap_error *err, ap_cluster *cluster) {
  if (!json_is_object(object))
    return ap_fail(err, AP_INVALID, "expected an object of fields");
  AP_TRY(check_keys(object, err));
  const json_t *base = json_object_get(object, "base");
  AP_TRY(base ? read_base(base, err, cluster) : AP_OK);
  for (const field *f = fields; f < fields + AP_COUNT(fields); f++) {
    const json_t *value = json_object_get(object, f->name);
    void *place = (char *)cluster + f->offset;
    if (!value && !base)
      return ap_fail(err, AP_INVALID, "'%s' is missing; give it, or a preset as \"base\"", f->name);
    ap_status status = !value             ? AP_OK
                       : f->kind == CURVE ? read_curve(value, err, place)
                                          : read_number(value, f->kind, err, place);
    if (status != AP_OK) {
      ap_error_prefix(err, "'%s'", f->name);
      return status;
    }
  }
  if (cluster->reserved_bytes >= cluster->memory_bytes)
    return ap_fail(err, AP_INVALID, "'reserved_bytes' leaves nothing of 'memory_bytes'");
  return AP_OK;
}

static ap_status read_text(const char *path, const ap_text *text, ap_error *err,
                           ap_cluster *cluster) {
  json_error_t error;
  json_t *object = json_loadb(text->data, text->length,
                              JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL, &error);
  if (!object)
    return ap_fail(err, AP_INVALID, "%s:%d:%d: %s", path, error.line, error.column, error.text);
  ap_status status = read_fields(object, err, cluster);
  json_decref(object);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", path);
  const char *slash = strrchr(path, '/');
  snprintf(cluster->name, sizeof cluster->name, "%s", slash ? slash + 1 : path);
  return status;
}

ap_status ap_cluster_read(const char *name, ap_error *err, ap_cluster *out_cluster) {
  ap_nearest nearest = {.wanted = name};
  const ap_cluster *preset = find_preset(name, &nearest);
  *out_cluster = preset ? *preset : (ap_cluster){0};
  if (preset)
    return AP_OK;
  ap_text bytes = {0}, text = {0};
  ap_status status = ap_file_read(name, MOST_FILE_BYTES, err, &bytes);
  if (status != AP_OK && !strpbrk(name, "./")) {
    ap_error_set(err, "expected cpu, a100, h100, h200, b200 or a file");
    ap_nearest_suggest(&nearest, err);
    status = AP_BAD_OPTION;
  }
  if (status == AP_OK)
    status = ap_decode_text(bytes.data, bytes.length, name, err, &text);
  if (status == AP_OK)
    status = read_text(name, &text, err, out_cluster);
  ap_text_release(&bytes);
  ap_text_release(&text);
  return status;
}

ap_status ap_plan_set_cluster(ap_plan *plan, const char *name, ap_error *err) {
  ap_cluster *cluster;
  AP_TRY_NEW(&plan->arena, cluster, 1, err);
  AP_TRY(ap_cluster_read(name, err, cluster));
  plan->cluster = cluster;
  return AP_OK;
}

static json_t *describe_curve(const ap_curve *curve) {
  json_t *points = json_array();
  for (int i = 0; points && i < curve->count; i++)
    if (json_array_append_new(points,
                              json_pack("[ff]", curve->points[i].size, curve->points[i].rate))) {
      json_decref(points);
      return NULL;
    }
  return points;
}

/* A field a line, which jansson's indentation would not give. */
char *ap_cluster_to_json(const ap_cluster *cluster) {
  ap_text text = {0};
  for (int i = 0; i < AP_COUNT(fields); i++) {
    const void *place = (const char *)cluster + fields[i].offset;
    json_t *value = fields[i].kind == CURVE   ? describe_curve(place)
                    : fields[i].kind == COUNT ? json_integer((json_int_t) * (const double *)place)
                                              : json_real(*(const double *)place);
    char *written = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(4));
    text.failed |= !written;
    ap_text_printf(&text, "%s\n  \"%s\": %s", i ? "," : "{", fields[i].name,
                   written ? written : "");
    free(written);
    json_decref(value);
  }
  ap_text_puts(&text, "\n}\n");
  if (text.failed)
    ap_text_release(&text);
  return text.data;
}
