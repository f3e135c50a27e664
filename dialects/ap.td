// The `ap` dialect: names and syntax only. What an op means, takes and gives is its row in
// ir/ops/, which the verifier is forwarded to.
include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Ap_Dialect : Dialect {
  let name = "ap";
  let summary = "Tensor programs, and their layouts on meshes of ranks";
  let cppNamespace = "::ap";
  let useDefaultAttributePrinterParser = 1;
  let hasNonDefaultDestructor = 1;
  let extraClassDeclaration = [{
    const ap_dialect_hooks *hooks = nullptr;
    void *state = nullptr;
  }];
}

def Ap_DistAttr : AttrDef<Ap_Dialect, "Dist"> {
  let mnemonic = "dist";
  let summary = "The mesh axes that split each dim, and those with a reduction pending";
  let parameters = (ins "::mlir::FlatSymbolRefAttr":$mesh, "::mlir::ArrayAttr":$dims,
                        "::mlir::StringAttr":$reduction, "::mlir::ArrayAttr":$pending);
  let hasCustomAssemblyFormat = 1;
}

def Ap_MeshOp : Op<Ap_Dialect, "mesh", [
    Symbol, HasParent<"::mlir::ModuleOp">,
    DeclareOpInterfaceMethods<SymbolUserOpInterface, ["verifySymbolUses"]>]> {
  let summary = "A grid of ranks with named axes";
  let arguments = (ins SymbolNameAttr:$sym_name, StrArrayAttr:$axes, DenseI64ArrayAttr:$shape,
                       OptionalAttr<DenseI64ArrayAttr>:$ranks);
  let assemblyFormat = [{
    $sym_name `axes` `=` $axes `shape` `=` $shape (`ranks` `=` $ranks^)? attr-dict
  }];
}

def HasRow : NativeOpTrait<"HasRow"> { let cppNamespace = "::ap"; }

class Ap_Op<string mnemonic, list<Trait> traits> : Op<Ap_Dialect, mnemonic, traits # [HasRow]>;

class Ap_ComputeOp<string mnemonic, list<Trait> traits = [Pure]> : Ap_Op<mnemonic, traits> {
  let arguments = (ins Variadic<AnyType>:$inputs);
  let results = (outs Variadic<AnyType>:$outputs);
  let assemblyFormat = "$inputs attr-dict `:` functional-type($inputs, $outputs)";
}

foreach name = [
    "constant", "add", "sub", "mul", "div", "max", "min", "neg", "exp", "log", "sqrt", "tanh",
    "relu", "silu", "gelu", "compare", "select", "cast", "matmul", "reduce", "argmax", "reshape",
    "broadcast", "transpose", "slice", "concat", "softmax", "layer_norm", "rms_norm", "embedding",
    "cross_entropy", "sin", "cos", "erf", "abs", "floor", "rsqrt", "sigmoid",
    "gelu_tanh", "stop_gradient", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh",
    "atanh", "log1p", "expm1", "erfc", "erfinv", "lgamma", "polygamma", "ceil", "trunc", "round",
    "pow", "atan2", "copysign", "floor_div", "trunc_div", "floor_mod", "trunc_mod", "and", "or", "xor",
    "shift_left", "shift_right", "gather", "scatter", "scan", "sort", "argsort", "search_sorted",
    "windows", "fold", "pool", "convolution", "transposed_convolution", "ctc_loss", "custom_gradient",
    "cond", "assert", "grouped_matmul",
    // What gradients, expansions and optimizers are made of.
    "iota", "pad", "scale", "contract", "silu_grad", "gelu_grad", "check_index", "embedding_grad",
    "attention_forward", "attention_backward", "learning_rate", "bias_correction",
    "gelu_tanh_grad", "micro_slice", "micro_pad", "micro_pick", "micro_place", "accumulate",
    "elsewhere", "faulted", "convolution_weight_grad", "ctc_paths", "grouped_outer",
    // What long sequences are ordered, cut and passed round with.
    "zigzag", "block_slice", "block_concat", "running_sum", "rotate", "rebase",
    // What grouped products run as.
    "route", "sort_rows", "unsort_rows", "dispatch", "combine", "ragged_matmul", "ragged_outer"] in
  def Ap_#name#Op : Ap_ComputeOp<name>;

// Two dropouts of one value draw different masks, so one is pure only once it has its id.
foreach name = ["dropout", "attention", "uniform", "normal"] in
  def Ap_#name#Op : Ap_ComputeOp<name, [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]>;

foreach name = ["reshard", "all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                "broadcast_from", "exchange", "local_slice", "local_pad", "relabel"] in
  def Ap_#name#Op : Ap_Op<name, [Pure]> {
    let arguments = (ins AnyType:$input);
    let results = (outs AnyType:$output);
    let assemblyFormat = "$input attr-dict `:` type($input) `->` type($output)";
  }

foreach name = ["param_grad", "update", "sent"] in
  def Ap_#name#Op : Ap_Op<name, []> {
    let arguments = (ins Variadic<AnyType>:$inputs);
    let assemblyFormat = "$inputs attr-dict `:` type($inputs)";
  }
