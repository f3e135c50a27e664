// Wraps the rows of the C pass table as MLIR passes, and runs the opt driver.
#include "dialects/bridge.h"

#include <deque>

#include "mlir/CAPI/IR.h"
#include "mlir/CAPI/Pass.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/ToolOutputFile.h"

extern "C" {
#include "base/text.h"
}

using namespace mlir;

namespace {
using Settings = std::vector<std::pair<std::string, std::string>>;
using Options = std::unique_ptr<ap_options, decltype(&ap_options_destroy)>;

// Declares a row's options to MLIR and keeps each occurrence, since `shard` may repeat.
template <typename Option> struct DeclaredOptions {
  template <typename Owner> DeclaredOptions(Owner &owner, const ap_pass_def *def) {
    for (int i = 0; const ap_option_info *info = def->option_at(def, i); i++) {
      declared.emplace_back(owner, info->name, llvm::cl::desc(info->help));
      declared.back().setCallback(
          [this, info](const std::string &value) { given.emplace_back(info->name, value); });
    }
  }

  // MLIR ends a value at any space, and offers nothing for a name that it does not know.
  template <typename Parse, typename Fail>
  LogicalResult read(StringRef text, Parse parse, Fail fail) {
    std::string joined, problem;
    for (char c : text)
      if (c != ' ' || joined.empty() || joined.back() != ',')
        joined += c;
    llvm::raw_string_ostream problems(problem);
    if (succeeded(parse(joined, problems)))
      return success();
    std::string name = StringRef(problem).trim().rsplit("no such option ").second.str();
    ap_nearest nearest = {name.c_str(), false, nullptr, 0};
    for (Option &option : declared)
      ap_nearest_offer(&nearest, option.ArgStr.data());
    ap_error err;
    ap_error_set(&err, "%s", StringRef(problem).trim().str().c_str());
    if (!name.empty())
      ap_nearest_suggest(&nearest, &err);
    return fail(err.message);
  }

  // NULL if a value is wrong.
  Options parse(ap_error *err) const {
    ap_options *created = nullptr;
    ap_status status = ap_options_create(err, &created);
    Options options(created, ap_options_destroy);
    for (auto &[name, value] : given)
      if (status == AP_OK)
        status = ap_options_set(created, name.c_str(), value.c_str(), err);
    return status == AP_OK ? std::move(options) : Options(nullptr, ap_options_destroy);
  }

  std::deque<Option> declared;
  Settings given;
};

struct RowPass : OperationPass<ModuleOp> {
  // The row's address is the pass's identity.
  explicit RowPass(const ap_pass_def *def)
      : OperationPass(TypeID::getFromOpaquePointer(def)), def(def), options(*this, def) {}

  StringRef getName() const override { return def->name; }
  StringRef getArgument() const override { return def->name; }
  StringRef getDescription() const override { return def->summary; }

  void set(StringRef name, const std::string &value) {
    for (auto &option : options.declared)
      if (option.ArgStr == name)
        option.addOccurrence(0, name, value);
  }

  LogicalResult initializeOptions(StringRef text,
                                  function_ref<LogicalResult(const Twine &)> fail) override {
    return options.read(
        text,
        [&](StringRef all, raw_ostream &problems) {
          return Pass::initializeOptions(all, [&](const Twine &problem) {
            problems << problem;
            return failure();
          });
        },
        fail);
  }

  std::unique_ptr<Pass> clonePass() const override {
    auto copy = std::make_unique<RowPass>(def);
    copy->options.given = options.given;
    return copy;
  }

  LogicalResult initialize(MLIRContext *context) override {
    if (context->getOrLoadDialect("ap") && context->getOrLoadDialect("plan"))
      return success();
    return emitError(UnknownLoc::get(context), def->name)
           << " needs autopar's dialects: call ap_load_dialects() first";
  }

  void runOnOperation() override {
    ap_error err;
    Options parsed = options.parse(&err);
    if (!parsed)
      emitError(UnknownLoc::get(&getContext()), err.message);
    if (!parsed || !def->run(def, wrap(getOperation().getOperation()), parsed.get()))
      signalPassFailure();
  }

  const ap_pass_def *def;
  DeclaredOptions<Option<std::string>> options;
};

struct PipelineOptions : detail::PassOptions {
  explicit PipelineOptions(const ap_pass_def *def) : options(*this, def) {}
  DeclaredOptions<Option<std::string>> options;
};

// The driver makes its own contexts. A handler that is added as the dialect loads runs before the
// driver's, and passes the diagnostic on.
struct Suggestions : DialectExtensionBase {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(Suggestions)
  explicit Suggestions(ap_opt_hooks given) : DialectExtensionBase({"ap"}), hooks(given) {}

  void apply(MLIRContext *context, MutableArrayRef<Dialect *>) const override {
    context->getDiagEngine().registerHandler([context, suggest = hooks.suggest](Diagnostic &said) {
      if (const char *name = suggest(wrap(context), said.str().c_str()))
        said << "; did you mean '" << name << "'?";
      return failure();
    });
  }

  std::unique_ptr<DialectExtensionBase> clone() const override {
    return std::make_unique<Suggestions>(hooks);
  }

  ap_opt_hooks hooks;
};
} // namespace

void ap_bridge_register_pass(const ap_pass_def *def) {
  if (def->run)
    return registerPass([def] { return std::make_unique<RowPass>(def); });
  registerPassPipeline(
      def->name, def->summary,
      [def](OpPassManager &manager, StringRef text, auto fail) {
        PipelineOptions given(def);
        if (failed(given.options.read(
                text,
                [&](StringRef all, raw_ostream &problems) {
                  return given.parseFromString(all, problems);
                },
                fail)))
          return failure();
        ap_error err;
        Options parsed = given.options.parse(&err);
        if (!parsed)
          return fail(err.message);
        def->populate(wrap(&manager), parsed.get());
        return success();
      },
      [def](auto describe) { describe(PipelineOptions(def)); });
}

void ap_bridge_add_pass(MlirOpPassManager manager, const ap_pass_def *def, int64_t count,
                        const ap_setting *settings) {
  auto pass = std::make_unique<RowPass>(def);
  for (int64_t i = 0; i < count; i++)
    pass->set(settings[i].name, settings[i].value);
  unwrap(manager)->addPass(std::move(pass));
}

bool ap_bridge_takes_modules(MlirOpPassManager manager) {
  StringRef module = ModuleOp::getOperationName();
  return unwrap(manager)->getOpName().value_or(module) == module;
}

bool ap_bridge_manages(MlirPassManager manager, MlirContext context) {
  return unwrap(manager)->getContext() == unwrap(context);
}

void ap_bridge_warn(MlirLocation location, const char *message) {
  emitWarning(unwrap(location), message);
}

int ap_bridge_opt_main(int argc, char **argv, MlirDialectRegistry handle, ap_opt_hooks hooks) {
  DialectRegistry &registry = *unwrap(handle);
  registry.addExtension(TypeID::get<Suggestions>(), std::make_unique<Suggestions>(hooks));
  registerTransformsPasses();
  auto [inputName, outputName] = registerAndParseCLIOptions(argc, argv, "autopar-opt", registry);
  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, inputName, outputName, registry));

  llvm::InitLLVM init(argc, argv);
  auto fail = [](StringRef message) {
    llvm::errs() << message << "\n";
    return EXIT_FAILURE;
  };
  std::string problem, name = inputName == "-" ? "<stdin>" : inputName;
  ap_error err;
  size_t size = 0;
  std::unique_ptr<char, decltype(&free)> source(
      hooks.load(inputName.c_str(), name.c_str(), &err, &size), free);
  if (!source)
    return fail(err.message);
  auto output = openOutputFile(outputName, &problem);
  if (!output)
    return fail(problem);
  if (failed(MlirOptMain(output->os(), llvm::MemoryBuffer::getMemBuffer({source.get(), size}, name),
                         registry, config)))
    return EXIT_FAILURE;
  output->keep();
  return EXIT_SUCCESS;
}
