// The Python face of the kernels. Every size and index is checked here, so that the kernels need not.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <cmath>
#include <stdexcept>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "kernels.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <class Value, int Dimensions>
using Array = nb::ndarray<Value, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Norm = std::optional<Array<const float, 1>>;

constexpr size_t kMaxSide = size_t(1) << 24;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Mapped rather than allocated, so that freeing it gives it back to the system at once.
uint8_t* map_zeros(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return static_cast<uint8_t*>(memory);
}

std::vector<const Kernels*> usable_kernels() {
#ifdef LAYERLINE_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return {&kAvx2Kernels, &kPortableKernels};
#endif
  return {&kPortableKernels};
}

// Every instruction set reads the same panels.
class OwnedMatrix {
 public:
  OwnedMatrix(int type, size_t rows, size_t columns) {
    require(rows && columns && rows <= kMaxSide && columns <= kMaxSide, "a matrix's side is out of range");
    layout_ = kernels_.layout(Type(type), int(columns));
    require(layout_.file_row_bytes, "unknown tensor type, or rows that are not whole blocks");
    bytes_ = (rows + kPanelRows - 1) / kPanelRows * layout_.panel_bytes;
    matrix = {Type(type), int(rows), int(columns), map_zeros(bytes_)};
#ifdef MADV_HUGEPAGE
    madvise(matrix.panels, bytes_, MADV_HUGEPAGE);
#endif
  }
  OwnedMatrix(const OwnedMatrix&) = delete;
  ~OwnedMatrix() { munmap(matrix.panels, bytes_); }

  void fill(size_t first_row, const Array<const uint8_t, 2>& rows) {
    require(rows.shape(1) == layout_.file_row_bytes, "the rows have the wrong number of bytes");
    require(first_row <= kMaxSide && first_row + rows.shape(0) <= size_t(matrix.rows), "too many rows");
    kernels_.repack(matrix, int(first_row), int(rows.shape(0)), rows.data());
  }

  void read_rows(const Array<const int64_t, 1>& indices, const Array<float, 2>& out) const {
    require(out.shape(0) == indices.size() && out.shape(1) == size_t(matrix.columns),
            "the output has the wrong shape");
    for (size_t i = 0; i < indices.size(); ++i) {
      require(indices(i) >= 0 && indices(i) < matrix.rows, "a token is outside the vocabulary");
      kernels_.read_row(matrix, int(indices(i)), &out(i, 0));
    }
  }

  Matrix matrix;

 private:
  const Kernels& kernels_ = *usable_kernels().front();
  Layout layout_;
  size_t bytes_;
};

Input input_of(const Array<const float, 2>& x, const Norm& norm, float epsilon) {
  require(x.shape(0) && x.shape(0) <= kMaxSide && x.shape(1) <= kMaxSide, "the input's size is out of range");
  require(!norm || norm->size() == x.shape(1), "the norm does not match the input");
  return {x.data(), int(x.shape(0)), int(x.shape(1)), norm ? norm->data() : nullptr, epsilon};
}

Attention attention_of(const Array<float, 2>& qkv, const Array<uint16_t, 4>& cache,
                       const Array<const int32_t, 2>& spans, const Array<const int32_t, 1>& pages) {
  const size_t kv_heads = cache.shape(1), head_size = cache.shape(3) / kPageTokens;
  require(kv_heads && cache.shape(2) == 2 && head_size && cache.shape(3) % (16 * kPageTokens) == 0,
          "the cache has the wrong shape");
  require(qkv.shape(1) % (kv_heads * head_size) == 0 && qkv.shape(1) > 2 * kv_heads * head_size,
          "the rows do not match the cache");
  require(spans.shape(0) && spans.shape(1) * sizeof(int32_t) == sizeof(Span),
          "the spans have the wrong shape");
  const auto* first = reinterpret_cast<const Span*>(spans.data());
  size_t rows = 0;
  for (const Span* span = first; span < first + spans.shape(0); ++span) {
    require(size_t(span->row) == rows && span->length > 0 && span->position >= 0 && span->first_page >= 0,
            "a span is out of order");
    const size_t end = size_t(span->position) + span->length;
    require(end <= kMaxSide && span->first_page + (end - 1) / kPageTokens < pages.size(),
            "a span has too few pages");
    rows += span->length;
  }
  require(rows == qkv.shape(0), "the spans do not cover the rows");
  for (size_t i = 0; i < pages.size(); ++i)
    require(size_t(pages(i)) < cache.shape(0), "a page is outside the pool");
  return {qkv.data(),          int(qkv.shape(1) / head_size - 2 * kv_heads),
          int(kv_heads),       int(head_size),
          cache.data(),        first,
          int(spans.shape(0)), pages.data()};
}

// Used by one caller at a time.
class Engine {
 public:
  Engine(const std::string& instruction_set, int threads) : workers_(checked_threads(threads)) {
    for (const Kernels* kernels : usable_kernels()) {
      if (instruction_set == kernels->name) kernels_ = kernels;
    }
    require(kernels_, "this processor lacks that instruction set");
  }

  void project(const Array<const float, 2>& x, const Norm& norm, float epsilon,
               const std::vector<const OwnedMatrix*>& owned, const Array<float, 2>& out, bool add) {
    std::vector<Matrix> matrices;
    size_t width = 0;
    for (const OwnedMatrix* one : owned) {
      require(one && size_t(one->matrix.columns) == x.shape(1), "a matrix does not match the input");
      matrices.push_back(one->matrix);
      width += one->matrix.rows;
    }
    require(width && out.shape(0) == x.shape(0) && out.shape(1) == width, "the output has the wrong shape");
    kernels_->project(workers_, input_of(x, norm, epsilon), matrices.data(), int(matrices.size()), out.data(),
                      add);
  }

  void gate(const Array<const float, 2>& x, const Norm& norm, float epsilon, const OwnedMatrix& gates,
            const OwnedMatrix& ups, const Array<float, 2>& out) {
    for (const Matrix& matrix : {gates.matrix, ups.matrix}) {
      require(size_t(matrix.columns) == x.shape(1) && size_t(matrix.rows) == out.shape(1),
              "a matrix has the wrong shape");
    }
    require(out.shape(0) == x.shape(0), "the output has the wrong shape");
    kernels_->gate(workers_, input_of(x, norm, epsilon), gates.matrix, ups.matrix, out.data());
  }

  void rotate_and_store(const Array<float, 2>& qkv, const Array<uint16_t, 4>& cache,
                        const Array<const int32_t, 2>& spans, const Array<const int32_t, 1>& pages,
                        const Array<const float, 2>& turns) {
    const Attention attention = attention_of(qkv, cache, spans, pages);
    require(turns.shape(0) == qkv.shape(0) && turns.shape(1) == size_t(attention.head_size),
            "the turns have the wrong shape");
    kernels_->rotate_and_store(workers_, attention, turns.data());
  }

  void attend(const Array<float, 2>& qkv, const Array<uint16_t, 4>& cache,
              const Array<const int32_t, 2>& spans, const Array<const int32_t, 1>& pages, float scale,
              const Array<float, 2>& out) {
    const Attention attention = attention_of(qkv, cache, spans, pages);
    require(out.shape(0) == qkv.shape(0) && out.shape(1) == size_t(attention.heads) * attention.head_size,
            "the output has the wrong shape");
    kernels_->attend(workers_, attention, scale, out.data());
  }

 private:
  static int checked_threads(int threads) {
    require(threads >= 1 && threads <= 1024, "the thread count is out of range");
    return threads;
  }

  Workers workers_;
  const Kernels* kernels_ = nullptr;
};

// Here, not in torch, whose vector and scalar paths round differently depending on where a row falls.
void fill_turns(const Array<const int64_t, 1>& positions, const Array<const double, 1>& frequencies,
                const Array<float, 2>& out) {
  require(out.shape(0) == positions.size() && out.shape(1) == 2 * frequencies.size(),
          "the output has the wrong shape");
  for (size_t row = 0; row < positions.size(); ++row) {
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const double angle = double(positions(row)) * frequencies(i);
      out(row, 2 * i) = float(std::cos(angle));
      out(row, 2 * i + 1) = float(std::sin(angle));
    }
  }
}

// glibc otherwise raises this threshold by itself, and each thread's heap then keeps its largest steps.
void return_large_allocations() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 512 << 10);
  mallopt(M_TRIM_THRESHOLD, 2 << 20);
#endif
}

}  // namespace

Scratch::~Scratch() {
  if (data_) munmap(data_, size_);
}

uint8_t* Scratch::reserve(size_t bytes) {
  if (bytes > size_) {
    uint8_t* larger = map_zeros(2 * bytes);  // the half that is never touched takes no memory
    if (data_) munmap(data_, size_);
    data_ = larger;
    size_ = 2 * bytes;
  }
  return data_;
}

NB_MODULE(_native, module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::set_leak_warnings(false);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("fill_turns", fill_turns, "positions"_a, "frequencies"_a, "out"_a.noconvert());
  module.def("return_large_allocations", return_large_allocations);

  // noconvert: a converted copy of an output would be written and thrown away.
  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::init<int, size_t, size_t>())
      .def_prop_ro("rows", [](const OwnedMatrix& self) { return self.matrix.rows; })
      .def_prop_ro("columns", [](const OwnedMatrix& self) { return self.matrix.columns; })
      .def("fill", &OwnedMatrix::fill, unlocked)
      .def("read_rows", &OwnedMatrix::read_rows, "indices"_a, "out"_a.noconvert(), unlocked);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const std::string&, int>())
      .def("project", &Engine::project, "x"_a, "norm"_a.none(), "epsilon"_a, "matrices"_a,
           "out"_a.noconvert(), "add"_a, unlocked)
      .def("gate", &Engine::gate, "x"_a, "norm"_a, "epsilon"_a, "gate"_a, "up"_a, "out"_a.noconvert(),
           unlocked)
      .def("rotate_and_store", &Engine::rotate_and_store, "qkv"_a.noconvert(), "cache"_a.noconvert(),
           "spans"_a, "pages"_a, "turns"_a, unlocked)
      .def("attend", &Engine::attend, "qkv"_a, "cache"_a, "spans"_a, "pages"_a, "scale"_a,
           "out"_a.noconvert(), unlocked);
}
