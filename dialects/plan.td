// The `plan` dialect: runtime/plan/plan.h as IR. Lowering emits it and the plan writer reads it.
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"

def Plan_Dialect : Dialect {
  let name = "plan";
  let summary = "Buffers, kernels, library calls, streams and events";
  let cppNamespace = "::ap::plan";
  let useDefaultTypePrinterParser = 1;
}

def Plan_Buffer : TypeDef<Plan_Dialect, "Buffer"> { let mnemonic = "buffer"; }

class Plan_Op<string mnemonic, list<Trait> traits = []> : Op<Plan_Dialect, mnemonic, traits>;

def Plan_HeaderOp : Plan_Op<"header"> {
  let summary = "The target; a plan that trains has a learning rate";
  let arguments = (ins StrAttr:$target, OptionalAttr<F64Attr>:$learning_rate,
                       OptionalAttr<F64Attr>:$model_flops,
                       UnitAttr:$tf32, UnitAttr:$deterministic);
  let assemblyFormat = "$target attr-dict";
}

def Plan_BindingOp : Plan_Op<"binding"> {
  let summary = "A tensor that is fed or fetched; buffers refer to it by its place in the list";
  let arguments = (ins StrAttr:$role, StrAttr:$name, TypeAttr:$type, UnitAttr:$batch,
                       OptionalAttr<F64Attr>:$center, OptionalAttr<F64Attr>:$spread,
                       OptionalAttr<I64Attr>:$index_bound);
  let assemblyFormat = "$role $name attr-dict `:` $type";
}

def Plan_KernelOp : Plan_Op<"kernel", [Symbol]> {
  let arguments = (ins SymbolNameAttr:$sym_name, StrAttr:$source, I64Attr:$work,
                       OptionalAttr<I64Attr>:$worker_bytes, OptionalAttr<I64Attr>:$blocks,
                       OptionalAttr<I64Attr>:$threads, OptionalAttr<I64Attr>:$shared_bytes);
  let assemblyFormat = "$sym_name attr-dict";
}

def Plan_ProgramOp : Plan_Op<"program", [NoTerminator, SingleBlock, IsolatedFromAbove]> {
  let summary = "What the ranks run that are in these meshes and in no other";
  let arguments = (ins FlatSymbolRefArrayAttr:$meshes, I64Attr:$arena_bytes);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$meshes `arena` $arena_bytes attr-dict-with-keyword $body";
}

def Plan_RingOp : Plan_Op<"ring", [HasParent<"ProgramOp">]> {
  let summary = "A slot for each micro-batch in flight: at an offset, or leased from the pool";
  let arguments = (ins OptionalAttr<I64Attr>:$offset, I64Attr:$slots, I64Attr:$slot_bytes);
  let assemblyFormat = "(`at` $offset^)? `slots` $slots `bytes` $slot_bytes attr-dict";
}

def Plan_PoolOp : Plan_Op<"pool", [HasParent<"ProgramOp">]> {
  let summary = "The arena bytes that rings lease their slots from; the other rings follow it";
  let arguments = (ins I64Attr:$offset, I64Attr:$bytes);
  let assemblyFormat = "`at` $offset `bytes` $bytes attr-dict";
}

def Plan_BufferOp : Plan_Op<"buffer", [HasParent<"ProgramOp">]> {
  let summary = "Bytes of the arena, of a ring's slot, or of a tensor that the session holds";
  let arguments = (ins I64Attr:$offset, I64Attr:$bytes, OptionalAttr<I64Attr>:$ring,
                       OptionalAttr<I64Attr>:$tensor, OptionalAttr<TypeAttr>:$holds,
                       OptionalAttr<I64Attr>:$binding);
  let results = (outs Plan_Buffer:$buffer);
  let assemblyFormat = [{
    `at` $offset `bytes` $bytes (`binds` $binding^)? (`of_ring` $ring^)? (`of_tensor` $tensor^)?
    attr-dict (`:` $holds^)?
  }];
}

def Plan_LoopOp : Plan_Op<"loop", [NoTerminator, SingleBlock, HasParent<"ProgramOp">]> {
  let summary = "Runs its jobs `turns` times; each turn adds `step` to their micro-batches";
  let arguments = (ins I64Attr:$turns, I64Attr:$step);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$turns `step` $step attr-dict-with-keyword $body";
}

def Plan_JobOp
    : Plan_Op<"job", [NoTerminator, SingleBlock, ParentOneOf<["ProgramOp", "LoopOp"]>]> {
  let summary = "Runs its body or, with `repeats`, that of the job op with this number";
  let arguments = (ins StrAttr:$kind, I64Attr:$micro_batch, I64Attr:$chunk,
                       OptionalAttr<I64Attr>:$repeats);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $kind `micro_batch` $micro_batch `chunk` $chunk (`repeats` $repeats^)?
    attr-dict-with-keyword $body
  }];
}

// The ops below are the rows of runtime/plan/instructions.c, which names their attributes.
class Plan_WorkOp<string mnemonic, dag own, string format, string ending = "">
    : Plan_Op<mnemonic, [AttrSizedOperandSegments, HasParent<"JobOp">]> {
  let arguments = !con(own, (ins Variadic<Plan_Buffer>:$reads, Variadic<Plan_Buffer>:$writes,
                                 StrAttr:$stream));
  let assemblyFormat =
      format # " `reads` `(` $reads `)` `writes` `(` $writes `)` `on` $stream attr-dict" # ending;
}

// Each cut is a pair: a dim's size, and the names of the axes that split it.
class Plan_KernelsOp<string mnemonic, dag own, string format>
    : Plan_WorkOp<mnemonic,
                  !con(own, (ins FlatSymbolRefAttr:$mesh, OptionalAttr<ArrayAttr>:$cuts,
                                 OptionalAttr<I64Attr>:$kernel_bytes, UnitAttr:$is_conditional,
                                 UnitAttr:$is_ragged, OptionalAttr<DenseI64ArrayAttr>:$tiles)),
                  format, " (`moves` $kernel_bytes^)?">;

def Plan_LaunchOp
    : Plan_KernelsOp<"launch", (ins FlatSymbolRefAttr:$kernel, OptionalAttr<StrAttr>:$refusal,
                                    OptionalAttr<StrAttr>:$checks),
                     "$kernel">;

def Plan_CallOp
    : Plan_KernelsOp<"call", (ins StrAttr:$name, StrAttr:$spec,
                                  OptionalAttr<DenseI64ArrayAttr>:$numbers,
                                  OptionalAttr<FlatSymbolRefArrayAttr>:$kernels),
                     "$name $spec (`else` $kernels^)?">;

foreach library = ["blas", "cublas"] in
  def Plan_#library#_gemmOp
      : Plan_WorkOp<library # ".gemm", (ins StrAttr:$spec, OptionalAttr<DenseI64ArrayAttr>:$numbers,
                                            UnitAttr:$is_conditional),
                    "$spec">;

def Plan_TestOp : Plan_WorkOp<"test", (ins UnitAttr:$is_negated), "">;

def Plan_RoundOp
    : Plan_WorkOp<"round", (ins FlatSymbolRefAttr:$mesh, ArrayAttr:$cuts, DenseI64ArrayAttr:$numbers,
                                UnitAttr:$reads_counts, OptionalAttr<StrAttr>:$name), "$numbers">;

foreach library = ["host", "nccl"] in
  foreach call = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast",
                  "exchange", "dispatch", "combine"] in
    def Plan_#library#_#call#Op
        : Plan_WorkOp<library # "." # call, (ins StrArrayAttr:$axes, UnitAttr:$joins_next),
                      "`over` $axes">;

foreach name = ["record", "wait"] in
  def Plan_#name#Op : Plan_Op<name, [HasParent<"JobOp">]> {
    let arguments = (ins I64Attr:$event, OptionalAttr<I64Attr>:$slots, StrAttr:$stream);
    let assemblyFormat = "`event` $event (`slots` $slots^)? `on` $stream attr-dict";
  }
