#include "tools/autopar/probe_program.h"

void probe_write_layer(ap_text *text, int rung) {
  int width = 64 << rung, heads = width / 64;
  ap_text_printf(text,
                 "!x = tensor<2x%dx%dxf32>\n!w = tensor<%dx%dxf32>\n!g = tensor<%dxf32>\n"
                 "!split = tensor<2x%dx%dx64xf32>\n!heads = tensor<2x%dx%dx64xf32>\n",
                 width, width, width, width, width, width, heads, heads, width);
  ap_text_puts(text,
               "func.func @main(%x: !x {ap.param}, %gain: !g {ap.param}, %in: !w {ap.param},\n"
               "                %gate: !w {ap.param}) -> tensor<f32> {\n"
               "  %normed = ap.rms_norm %x, %gain {eps = 1.0e-5} : (!x, !g) -> !x\n"
               "  %mixed = ap.matmul %normed, %in {transpose_b} : (!x, !w) -> !x\n"
               "  %split = ap.reshape %mixed : (!x) -> !split\n"
               "  %q = ap.transpose %split {perm = [0, 2, 1, 3]} : (!split) -> !heads\n"
               "  %heads = ap.attention %q, %q, %q {causal} : (!heads, !heads, !heads) -> !heads\n"
               "  %joined = ap.transpose %heads {perm = [0, 2, 1, 3]} : (!heads) -> !split\n"
               "  %attended = ap.reshape %joined : (!split) -> !x\n"
               "  %opened = ap.matmul %attended, %gate {transpose_b} : (!x, !w) -> !x\n"
               "  %active = ap.silu %opened : (!x) -> !x\n"
               "  %y = ap.mul %active, %mixed : (!x, !x) -> !x\n"
               "  %loss = ap.reduce %y {kind = \"sum\", dims = [0, 1, 2]} : (!x) -> tensor<f32>\n"
               "  return %loss : tensor<f32>\n}\n");
}

void probe_write_stream(ap_text *text, int rung) {
  ap_text_printf(text, "!x = tensor<%dx4096xf32>\n", 1024 << 2 * rung);
  ap_text_puts(text, "func.func @main(%x: !x, %y: !x) -> !x {\n"
                     "  %active = ap.silu %x : (!x) -> !x\n"
                     "  %z = ap.mul %active, %y : (!x, !x) -> !x\n"
                     "  return %z : !x\n}\n");
}

static void write_sum(ap_text *text, const char *axis, int rung) {
  ap_text_printf(text,
                 "!addends = tensor<%dxf32, #ap.dist<@m, [[]], sum = [\"%s\"]>>\n"
                 "!sum = tensor<%dxf32, #ap.dist<@m, [[]]>>\n",
                 1024 << 3 * rung, axis, 1024 << 3 * rung);
  ap_text_puts(text, "func.func @main(%x: !addends) -> !sum {\n"
                     "  %y = ap.reshard %x : !addends -> !sum\n"
                     "  return %y : !sum\n}\n");
}

void probe_write_near_sum(ap_text *text, int rung) { write_sum(text, "near", rung); }
void probe_write_far_sum(ap_text *text, int rung) { write_sum(text, "far", rung); }
