// Makes the ops that touch only activations: elementwise ones, the wire types, and the collectives.
#include "bindings/ops.h"
#include "runtime/all_gather.h"
#include "scalar/wire_codecs.h"

using namespace nb::literals;

namespace {

Op copy(const Kernels* kernels, ViewArgument source, ViewArgument target) {
  const View from = view_of(source, target), to = view_of(target, target);
  return {
      [=](Workers& workers, const Batch&, int tokens) { kernels->copy(workers, leading(from, tokens), to); },
      to.tokens};
}

Op normalize(const Kernels* kernels, ViewArgument x, NormArgument argument, ViewArgument out) {
  const View from = view_of(x, x), to = view_of(out, x);
  const Norm norm = norm_of(argument, from.size, from.heads * from.size);
  require(norm.size == from.size || norm.size == from.heads * from.size, "the norm does not match the input");
  return {[=](Workers& workers, const Batch&, int tokens) {
            kernels->normalize(workers, leading(from, tokens), norm, to);
          },
          to.tokens};
}

Op multiply(const Kernels* kernels, ViewArgument x, ViewArgument factors, int gating) {
  require(gating >= 0 && gating <= int(Gating::kGelu), "unknown gating");
  const View to = view_of(x, x), from = view_of(factors, x, true);
  return {[=](Workers& workers, const Batch&, int tokens) {
            kernels->multiply(workers, leading(to, tokens), from, Gating(gating));
          },
          to.tokens};
}

Op add(const Kernels* kernels, ViewArgument x, ViewArgument addend) {
  const View to = view_of(x, x), from = view_of(addend, x, true);
  return {
      [=](Workers& workers, const Batch&, int tokens) { kernels->add(workers, leading(to, tokens), from); },
      to.tokens};
}

Op add_normalised(const Kernels* kernels, Rows x, NormArgument norm, Rows out) {
  require(norm.has_value(), "there is no norm");
  require_shape(out, x.shape(0), x.shape(1));
  const Input input = input_of(x, norm);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->add_normalised(workers, leading(input, tokens), to);
          },
          input.tokens};
}

Op soft_cap(const Kernels* kernels, Rows x, float cap) {
  require(cap > 0, "the cap must be positive");
  const Input input = input_of(x, {});
  return {[=, values = x.data()](Workers& workers, const Batch&, int tokens) {
            kernels->soft_cap(workers, values, size_t(tokens) * input.columns, cap);
          },
          input.tokens};
}

Op encode(const Kernels*, Rows x, int type, Array<uint8_t, 2> out) {
  const Input input = input_of(x, {});
  const Wire wire = wire_of(Type(type), input.columns);
  require_shape(out, input.tokens, wire.row_bytes);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            workers.pool.for_each(tokens, [&](int token, int) {
              wire.encode(input.values + size_t(token) * input.columns, input.columns,
                          to + token * wire.row_bytes);
            });
          },
          input.tokens};
}

Op decode(const Kernels*, Array<uint8_t, 2> data, int type, Rows out) {
  const Input output = input_of(out, {});
  const Wire wire = wire_of(Type(type), output.columns);
  require_shape(data, output.tokens, wire.row_bytes, "the bytes do not match the rows");
  return {[=, from = data.data(), to = out.data()](Workers& workers, const Batch&, int tokens) {
            workers.pool.for_each(tokens, [&](int token, int) {
              wire.decode(from + token * wire.row_bytes, output.columns, to + size_t(token) * output.columns);
            });
          },
          output.tokens};
}

Op clear(const Kernels*, Rows x) {
  const Input input = input_of(x, {});
  return {[=, values = x.data()](Workers&, const Batch&, int tokens) {
            std::fill_n(values, size_t(tokens) * input.columns, 0.0f);
          },
          input.tokens};
}

// Adds the sum of all ranks' shares to `out`. `room` receives every rank's share, and `share` their sum.
Op add_up(const Kernels* kernels, std::shared_ptr<Exchange> exchange, Rows share, Rows room,
          NormArgument norm, Rows out) {
  const Input input = input_of(share, norm);
  require_shape(room, input.tokens, size_t(exchange->ranks) * input.columns);
  require_shape(out, input.tokens, input.columns);
  return {[=, sum = share.data(), shares = room.data(), to = out.data(), normalise = norm.has_value()](
              Workers& workers, const Batch&, int tokens) {
            const size_t count = size_t(tokens) * input.columns, bytes = count * sizeof(float);
            exchange->gather({reinterpret_cast<char*>(sum), bytes, 0, 1},
                             {reinterpret_cast<char*>(shares), bytes, 0, 1}, bytes);
            std::memcpy(sum, shares, bytes);
            for (int rank = 1; rank < exchange->ranks; ++rank) {
              for (size_t i = 0; i < count; ++i) sum[i] += shares[rank * count + i];
            }
            if (normalise) return kernels->add_normalised(workers, leading(input, tokens), to);
            for (size_t i = 0; i < count; ++i) to[i] += sum[i];
          },
          input.tokens};
}

// Puts the leading columns of every rank's `own` side by side in `out`.
Op gather(const Kernels*, std::shared_ptr<Exchange> exchange, Rows own, Rows out) {
  const Input input = input_of(own, {});
  const size_t width = out.shape(1) / exchange->ranks, bytes = width * sizeof(float);
  require(width && width <= own.shape(1), "the output has the wrong shape");
  require_shape(out, input.tokens, width * exchange->ranks);
  return {[=, from = own.data(), to = out.data()](Workers&, const Batch&, int tokens) {
            exchange->gather(
                {reinterpret_cast<char*>(from), bytes, input.columns * sizeof(float), size_t(tokens)},
                {reinterpret_cast<char*>(to), bytes, bytes * exchange->ranks, size_t(tokens)}, bytes);
          },
          input.tokens};
}

// Routes the exchange's bytes through Python's `move`. A pass runs without the GIL, and takes it only while
// `move` runs.
void connect_through(Exchange& exchange, std::vector<int> sockets, nb::callable move) {
  exchange.connect(std::move(sockets), [move](size_t index, bool sending, char* at, size_t bytes) {
    const nb::gil_scoped_acquire locked;
    const nb::object view = nb::steal(PyMemoryView_FromMemory(at, Py_ssize_t(bytes), PyBUF_WRITE));
    if (!view) throw nb::python_error();
    return nb::cast<size_t>(move(index, sending, view));
  });
}

}  // namespace

void bind_row_ops(nb::module_& module, nb::class_<Ops>& ops) {
  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<int, int>())
      .def("connect", [](Exchange& self, std::vector<int> sockets) { self.connect(std::move(sockets)); })
      .def("connect_through", connect_through);
  ops.def("copy", method(copy), shared("source"), shared("target"))
      .def("normalize", method(normalize), shared("x"), "norm"_a, shared("out"))
      .def("multiply", method(multiply), shared("x"), shared("factors"), "gating"_a)
      .def("add", method(add), shared("x"), shared("addend"))
      .def("add_normalised", method(add_normalised), shared("x"), "norm"_a, shared("out"))
      .def("soft_cap", method(soft_cap), shared("x"), "cap"_a)
      .def("encode", method(encode), shared("x"), "type"_a, shared("out"))
      .def("decode", method(decode), shared("data"), "type"_a, shared("out"))
      .def("clear", method(clear), shared("x"))
      .def("add_up", method(add_up), "exchange"_a, shared("share"), shared("room"), "norm"_a.none(),
           shared("out"))
      .def("gather", method(gather), "exchange"_a, shared("own"), shared("out"));
}
