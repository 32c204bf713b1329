// Registers the pass `korch` with IREE's compiler. The pass sends the module to Python and takes back the result.
// IREE's wheel has no headers, so the little of MLIR that this needs is declared here.
// `build.py` defines KORCH_PYTHON, KORCH_ABI_HASH and KORCH_VERSION.

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

struct Handle { void *pointer; };  // Any of the C API's objects: context, operation, block, attribute...
struct OpPassManager;
struct StringRef { const char *data; size_t length; };
struct NamedAttribute { Handle name, attribute; };
struct Result { bool succeeded; };
struct FunctionRef { void *callback; intptr_t callable; };
struct PassCallbacks {
  void (*construct)(void *);
  void (*destruct)(void *);
  Result (*initialize)(Handle context, void *);
  void *(*clone)(void *);
  void (*run)(Handle module, Handle pass, void *);
};
struct PluginInfo { uint64_t abiHash; const char *id, *version; bool (*registerPlugin)(void *); };

extern "C" {
Handle mlirCreateExternalPass(Handle id, StringRef name, StringRef argument, StringRef description,
                              StringRef opName, intptr_t dialectCount, void *dialects, PassCallbacks, void *data);
void mlirExternalPassSignalFailure(Handle pass);
void mlirOpPassManagerAddOwnedPass(Handle manager, Handle pass);
void mlirContextLoadAllAvailableDialects(Handle context);
void mlirEmitError(Handle location, const char *);
void mlirEmitRemark(Handle location, const char *);
Handle mlirLocationFromAttribute(Handle);
Handle mlirModuleCreateParseFromFile(Handle context, StringRef path);
Handle mlirModuleGetOperation(Handle);
void mlirModuleDestroy(Handle);
Handle mlirOperationGetContext(Handle);
Handle mlirOperationGetLocation(Handle);
Handle mlirOperationGetRegion(Handle, intptr_t);
void mlirOperationWriteBytecode(Handle, void (*)(StringRef, void *), void *);
Handle mlirOperationGetDiscardableAttributeByName(Handle, StringRef);
bool mlirOperationRemoveDiscardableAttributeByName(Handle, StringRef);
intptr_t mlirOperationGetNumDiscardableAttributes(Handle);
NamedAttribute mlirOperationGetDiscardableAttribute(Handle, intptr_t);
void mlirOperationSetDiscardableAttributeByName(Handle, StringRef, Handle);
void mlirRegionTakeBody(Handle target, Handle source);
StringRef mlirIdentifierStr(Handle);
StringRef mlirStringAttrGetValue(Handle);
intptr_t mlirArrayAttrGetNumElements(Handle);
Handle mlirArrayAttrGetElement(Handle, intptr_t);
}

namespace {

bool hasRun = false;

StringRef view(std::string_view text) { return {text.data(), text.size()}; }
std::string text(StringRef string) { return {string.data, string.length}; }
bool startsWith(std::string_view whole, std::string_view start) { return whole.substr(0, start.size()) == start; }

// A file that lives in memory and has no name to clean up. A child process inherits it under the same path.
struct MemoryFile {
  int descriptor = memfd_create("korch", 0);
  std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  ~MemoryFile() { close(descriptor); }
};

// Gives the reason if the process does not end well.
std::string runPython(const std::string &input, const std::string &output, const std::string &options) {
  const char *arguments[] = {KORCH_PYTHON, "-P", "-m", "korch.pipeline.plugin.entry",
                             input.c_str(), output.c_str(), options.c_str(), nullptr};
  std::vector<char *> environment;
  for (char **variable = environ; *variable; ++variable)
    if (!startsWith(*variable, "IREE_LOAD_PLUGINS=")) environment.push_back(*variable);
  environment.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);  // The compiler's own may hold the module.
  pid_t child;
  int error = posix_spawn(&child, KORCH_PYTHON, &actions, nullptr, const_cast<char **>(arguments), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error) return std::string("cannot start " KORCH_PYTHON ": ") + strerror(error);
  int status = 0;
  while (waitpid(child, &status, 0) < 0)
    if (errno != EINTR) return std::string("cannot wait for Python: ") + strerror(errno);
  if (WIFSIGNALED(status)) return std::string("Python was ended by a signal: ") + strsignal(WTERMSIG(status));
  return status ? "Python ended with status " + std::to_string(WEXITSTATUS(status)) : "";
}

// Emits and removes the reply's list of locations and messages, which alternate. Gives whether it had any.
bool emitAll(Handle reply, std::string_view name, void (*emit)(Handle, const char *)) {
  Handle list = mlirOperationGetDiscardableAttributeByName(reply, view(name));
  intptr_t count = list.pointer ? mlirArrayAttrGetNumElements(list) : 0;
  for (intptr_t i = 0; i + 1 < count; i += 2)
    emit(mlirLocationFromAttribute(mlirArrayAttrGetElement(list, i)),
         text(mlirStringAttrGetValue(mlirArrayAttrGetElement(list, i + 1))).c_str());
  mlirOperationRemoveDiscardableAttributeByName(reply, view(name));
  return count > 0;
}

bool fail(Handle module, const std::string &reason) {
  mlirEmitError(mlirOperationGetLocation(module), ("korch: " + reason).c_str());
  return false;
}

bool optimize(Handle module, const std::string &options) {
  MemoryFile request, answer;
  std::ofstream stream(request.path, std::ios::binary);
  auto write = [](StringRef chunk, void *to) { static_cast<std::ofstream *>(to)->write(chunk.data, chunk.length); };
  mlirOperationWriteBytecode(module, write, &stream);
  stream.close();
  if (!stream) return fail(module, "cannot hand the module to Python");
  if (std::string reason = runPython(request.path, answer.path, options); !reason.empty()) return fail(module, reason);

  Handle parsed = mlirModuleCreateParseFromFile(mlirOperationGetContext(module), view(answer.path));
  if (!parsed.pointer) return fail(module, "cannot read the optimized module");
  Handle reply = mlirModuleGetOperation(parsed);
  emitAll(reply, "korch.remarks", mlirEmitRemark);
  bool failed = emitAll(reply, "korch.errors", mlirEmitError);
  if (!failed) {
    mlirRegionTakeBody(mlirOperationGetRegion(module, 0), mlirOperationGetRegion(reply, 0));
    for (intptr_t i = 0; i < mlirOperationGetNumDiscardableAttributes(reply); ++i) {
      NamedAttribute named = mlirOperationGetDiscardableAttribute(reply, i);
      mlirOperationSetDiscardableAttributeByName(module, mlirIdentifierStr(named.name), named.attribute);
    }
  }
  mlirModuleDestroy(parsed);
  return !failed;
}

// Options are checked only when the pass runs, because `iree-compile` ignores a pipeline that fails to parse.
Result addPass(OpPassManager &manager, StringRef options, FunctionRef) {
  PassCallbacks callbacks = {
      [](void *) {},
      [](void *data) { delete static_cast<std::string *>(data); },
      [](Handle context, void *) {
        mlirContextLoadAllAvailableDialects(context);
        return Result{true};
      },
      [](void *data) -> void * { return new std::string(*static_cast<std::string *>(data)); },
      [](Handle module, Handle pass, void *data) {
        hasRun = true;
        if (!optimize(module, *static_cast<std::string *>(data))) mlirExternalPassSignalFailure(pass);
      },
  };
  static uint64_t typeId;
  Handle pass = mlirCreateExternalPass({&typeId}, view("Korch"), view("korch"), view(""), view("builtin.module"), 0,
                                       nullptr, callbacks, new std::string(text(options)));
  mlirOpPassManagerAddOwnedPass({&manager}, pass);
  return {true};
}

// A function that IREE's library does not export, from its full symbol table.
void *hiddenFunction(std::string_view mangledPrefix) {
  Dl_info library;
  if (!dladdr(reinterpret_cast<void *>(mlirCreateExternalPass), &library)) return nullptr;
  int file = open(library.dli_fname, O_RDONLY);
  size_t size = lseek(file, 0, SEEK_END);
  char *image = static_cast<char *>(mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0));
  close(file);
  if (image == MAP_FAILED) return nullptr;
  auto *header = reinterpret_cast<Elf64_Ehdr *>(image);
  auto *sections = reinterpret_cast<Elf64_Shdr *>(image + header->e_shoff);
  void *found = nullptr;
  for (Elf64_Shdr *table = sections; table < sections + header->e_shnum; ++table) {
    if (table->sh_type != SHT_SYMTAB) continue;
    auto *symbols = reinterpret_cast<Elf64_Sym *>(image + table->sh_offset);
    const char *names = image + sections[table->sh_link].sh_offset;
    for (size_t i = 0; i < table->sh_size / sizeof(Elf64_Sym) && !found; ++i)
      if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC && startsWith(names + symbols[i].st_name, mangledPrefix))
        found = static_cast<char *>(library.dli_fbase) + symbols[i].st_value;
  }
  munmap(image, size);
  return found;
}

// `iree-compile` ends with status 0 when a later flag replaces our pipeline, or when the pipeline has a typing error.
void refuseUnoptimizedOutput(int status, void *) {
  if (status != 0 || hasRun || strcmp(program_invocation_short_name, "iree-compile") != 0) return;
  bool isAskedFor = false;
  std::string output, previous;
  std::ifstream commandLine("/proc/self/cmdline");
  for (std::string argument; std::getline(commandLine, argument, '\0'); previous = argument) {
    std::string flag = previous == "-o" || previous == "--compile-to" ? previous + "=" + argument : argument;
    for (const char *early : {"--compile-to=start", "--compile-to=input", "--compile-to=abi"})
      if (flag == early) return;
    if (startsWith(flag, "--help") || flag == "--version") return;
    if (startsWith(flag, "-o=")) output = flag.substr(3);
    isAskedFor |= startsWith(flag, "--iree-preprocessing-pass-pipeline=") && flag.find("korch") != flag.npos;
  }
  if (!isAskedFor) return;
  fputs("error: korch did not run. Give one valid --iree-preprocessing-pass-pipeline, with your own passes beside "
        "`korch` in it, and no --compile-from past `abi`\n", stderr);
  struct stat written;
  if (output != "-" && lstat(output.c_str(), &written) == 0 && S_ISREG(written.st_mode)) unlink(output.c_str());
  _exit(1);
}

bool registerPlugin(void *) {
  using AddPasses = std::function<Result(OpPassManager &, StringRef, FunctionRef)>;
  using ListOptions = std::function<void(FunctionRef)>;
  using Register = void (*)(StringRef name, StringRef description, const AddPasses &, ListOptions);
  auto registerPassPipeline = reinterpret_cast<Register>(hiddenFunction("_ZN4mlir20registerPassPipelineE"));
  if (!registerPassPipeline) {
    fputs("error: korch cannot load into this build of IREE, whose library has been stripped\n", stderr);
    _exit(1);
  }
  registerPassPipeline(view("korch"), view("Choose kernels by measuring them"), addPass, [](FunctionRef) {});
  on_exit(refuseUnoptimizedOutput, nullptr);
  return true;
}

}  // namespace

extern "C" const PluginInfo *iree_get_compiler_plugin_info() {
  static const PluginInfo info = {KORCH_ABI_HASH, "korch", KORCH_VERSION, registerPlugin};
  return &info;
}
