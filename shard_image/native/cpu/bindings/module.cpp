// Defines the Python module `_native`.
#include <cerrno>
#include <system_error>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "bindings/loaded_matrix.h"
#include "bindings/ops.h"
#include "bindings/program.h"
#include "bindings/written_slots.h"
#include "matmul/low_bit/codebooks.h"
#include "scalar/sampler.h"

using namespace nb::literals;

namespace {

// Owns the threads that run ops. Only one caller may use it at a time.
class Engine {
 public:
  explicit Engine(int threads) : workers_(checked_threads(threads)) {}

  void use_threads(int threads) { workers_.pool.use(checked_threads(threads)); }
  void run(const Op& op, const std::optional<BatchArgument>& batch) { run_alone(op, workers_, batch); }

  Program::Report replay(const Program& program, const nb::bytes& inputs, const BatchArgument& batch) {
    const std::string_view bytes(inputs.c_str(), inputs.size());
    const nb::gil_scoped_release unlocked;
    return program.run(workers_, bytes, batch);
  }

  uint32_t read_memory(const std::string& instruction_set, const Array<const uint8_t, 1>& memory,
                       bool in_streams) {
    return kernels_for(instruction_set).read_memory(workers_, memory.data(), memory.size(), in_streams);
  }

  uint64_t multiply_in_registers(const std::string& instruction_set, int rounds) {
    require(rounds > 0, "the rounds must be positive");
    return kernels_for(instruction_set).multiply_in_registers(workers_, rounds);
  }

 private:
  static int checked_threads(int threads) {
    require(threads >= 1 && threads <= 1024, "the thread count is out of range");
    return threads;
  }

  Workers workers_;
};

int sample_row(Array<const float, 1> logits, double temperature, uint32_t top_k, double top_p, double min_p,
               uint64_t seed, uint64_t position) {
  require(logits.size() && logits.size() <= kMaxSide, "the vocabulary's size is out of range");
  return sample(logits.data(), int(logits.size()), {temperature, top_k, top_p, min_p, seed}, position);
}

// Returns the 16-bit word of each code, so that a GPU can read a loaded matrix of a type that has a grid.
nb::bytes codebook_words(int type) {
  const Codebook* book = codebook_of(Type(type));
  require(book, "the tensor type has no grid");
  return nb::bytes(book->words, sizeof book->words);
}

// Makes glibc return large blocks to the system when they are freed. It would otherwise raise these
// thresholds by itself, and each thread's heap would keep the memory of its largest step.
void return_large_allocations() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 512 << 10);
  mallopt(M_TRIM_THRESHOLD, 2 << 20);
#endif
}

void raise_os_errors(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace

NB_MODULE(_native, module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  // An argument that is written to must not be converted, or the writes would go to a temporary copy.
  const auto written = [](const char* name) { return nb::arg(name).noconvert(); };
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_os_errors);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("MAX_PENDING_TOKENS") = kMaxPendingTokens;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& [name, kernels] : usable_kernels()) names.push_back(name);
    return names;
  });
  module.def("matrix_bytes", matrix_bytes);
  module.def("codebook_words", codebook_words);
  module.def("fill_pages", fill_pages, written("filled"), "batch"_a, "window"_a = 0);
  module.def("sample", sample_row);  // this keeps the GIL, because the sampler allows one caller at a time
  module.def("return_large_allocations", return_large_allocations);

  nb::class_<Mapping>(module, "Mapping")
      .def(nb::init<size_t, int>(), "size"_a, "descriptor"_a = -1)
      .def("split_off", [](Mapping& self, size_t size) { return new Mapping(self, size); })
      .def(
          "array",
          [](Mapping& self) {
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(self.data(), {self.size()});
          },
          nb::rv_policy::reference_internal)
      .def("lock", &Mapping::lock, unlocked)
      .def("prefer_huge_pages", &Mapping::prefer_huge_pages)
      .def("interleave", &Mapping::interleave)
      .def("discard", &Mapping::discard);
  nb::class_<LoadedMatrix>(module, "Matrix")
      .def(nb::init<const std::string&, int, size_t, size_t, const Array<uint8_t, 1>&>(), "instruction_set"_a,
           "type"_a, "rows"_a, "columns"_a, written("memory"))
      .def_prop_ro("rows", [](const LoadedMatrix& self) { return self.matrix.rows; })
      .def_prop_ro("columns", [](const LoadedMatrix& self) { return self.matrix.columns; })
      .def("fill", &LoadedMatrix::fill, unlocked);
  nb::class_<Op>(module, "Op");
  nb::class_<Ops> ops(module, "Ops");
  ops.def(nb::init<const std::string&>());
  bind_product_ops(ops);
  bind_batch_ops(ops);
  bind_sparse_ops(ops);
  bind_row_ops(module, ops);
  bind_stream_ops(ops);
  nb::class_<Program>(module, "Program")
      .def(nb::init<Array<uint8_t, 2>, std::vector<Op>, Array<const float, 2>, std::vector<Op>>(),
           written("inputs"), "body"_a, written("x"), "ending"_a);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<int>())
      .def("read_memory", &Engine::read_memory, unlocked)
      .def("multiply_in_registers", &Engine::multiply_in_registers, unlocked)
      .def("use_threads", &Engine::use_threads)
      .def("run", &Engine::run, "op"_a, "batch"_a.none(), unlocked)
      .def("replay", &Engine::replay);
}
