// The ops that Python can make. Each function checks its arguments once, and returns an `Op` to run later.
#include "bindings/ops.h"

#include <algorithm>
#include <cstring>

#include "bindings/loaded_matrix.h"
#include "bindings/program.h"
#include "runtime/all_gather.h"
#include "scalar/routing_and_rope.h"
#include "scalar/wire_codecs.h"

using namespace nb::literals;

namespace {

using Rows = Array<float, 2>;
using StridedRows = nb::ndarray<float, nb::ndim<3>, nb::device::cpu>;
using MatrixArgument = std::shared_ptr<LoadedMatrix>;
// A linear layer comes as its matrix and its bias.
using LinearArgument = std::pair<MatrixArgument, OptionalVector>;

Linear linear_of(const LinearArgument& linear, int columns) {
  require(linear.first && linear.first->matrix.columns == columns, "a matrix does not match the input");
  const Matrix& matrix = linear.first->matrix;
  return {matrix, vector_of(linear.second, matrix.rows, "a bias does not match its matrix")};
}

Gating gating_of(const LinearArgument& gate, const LinearArgument& up, int activation, int columns) {
  require(activation >= 0 && activation <= int(Activation::kClamped), "unknown activation");
  const Gating gating = {linear_of(gate, columns), linear_of(up, columns), Activation(activation)};
  require(gating.gate.matrix.rows == gating.up.matrix.rows, "a matrix has the wrong shape");
  return gating;
}

// Returns how many rows each of the stack's `count` matrices has.
int rows_in_stack(const Matrix& stack, size_t count) {
  require(count && count <= kMaxSide && stack.rows % count == 0, "a stack's matrices must be of one size");
  return stack.rows / int(count);
}

// Returns the same rows, limited to the first `tokens`.
template <class WithTokens>
WithTokens leading(WithTokens rows, int tokens) {
  rows.tokens = tokens;
  return rows;
}

Op embed(const Kernels* kernels, MatrixArgument held, Array<const int64_t, 1> ids, float scale, Rows out) {
  const Input output = input_of(out, {});
  const Matrix table = linear_of({held, {}}, output.columns).matrix;
  require_shape(out, ids.size(), table.columns);
  return {[=, from = ids.data(), to = out.data()](Workers& workers, const Batch&, int tokens) {
            for (int token = 0; token < tokens; ++token)
              require(from[token] >= 0 && from[token] < table.rows, "a token is outside the vocabulary");
            workers.pool.for_each(tokens, [&](int token, int) {
              float* row = to + size_t(token) * table.columns;
              kernels->read_row(table, int(from[token]), row);
              for (int column = 0; column < table.columns; ++column) row[column] *= scale;
            });
          },
          output.tokens};
}

Op project(const Kernels* kernels, Rows x, NormArgument norm, std::vector<LinearArgument> arguments, Rows out,
           bool add) {
  const Input input = input_of(x, norm);
  std::vector<Linear> linears;
  size_t width = 0;
  for (const LinearArgument& one : arguments)
    width += linears.emplace_back(linear_of(one, input.columns)).matrix.rows;
  require(width, "there is no matrix");
  require_shape(out, input.tokens, width);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->project(workers, leading(input, tokens), linears.data(), int(linears.size()), to, add);
          },
          input.tokens};
}

// `x` has a row for each head of each token.
Op project_heads(const Kernels* kernels, Rows x, MatrixArgument held, size_t heads, Rows out) {
  const Input input = input_of(x, {});
  const Matrix stack = linear_of({held, {}}, input.columns).matrix;
  const size_t rows = rows_in_stack(stack, heads);
  require(input.tokens % heads == 0, "a matrix does not match the input");
  require_shape(out, input.tokens / heads, heads * rows);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->project_heads(workers, leading(input, tokens * int(heads)), stack, int(heads), to);
          },
          input.tokens / int(heads)};
}

Op gate(const Kernels* kernels, Rows x, NormArgument norm, LinearArgument gates, LinearArgument ups,
        int activation, Rows out) {
  const Input input = input_of(x, norm);
  const Gating gating = gating_of(gates, ups, activation, input.columns);
  require_shape(out, input.tokens, gating.gate.matrix.rows);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->gate(workers, leading(input, tokens), gating, to);
          },
          input.tokens};
}

Op choose_experts(const Kernels*, Rows logits, OptionalVector bias, bool sigmoid, bool normalize, float scale,
                  int groups, int groups_used, int group_best, Array<int32_t, 2> chosen, Rows weights) {
  const Input input = input_of(logits, {});
  const size_t experts = input.columns, used = chosen.shape(1);
  require(groups > 0 && experts % groups == 0 && groups_used > 0 && groups_used <= groups,
          "the groups do not divide the experts");
  const size_t size = experts / groups;
  require(group_best > 0 && size_t(group_best) <= size && used && used <= groups_used * size,
          "there are too few experts to choose from");
  require_shape(chosen, input.tokens, used);
  require_shape(weights, input.tokens, used);
  const Routing routing = {int(experts), int(used), sigmoid,     normalize,
                           scale,        groups,    groups_used, group_best};
  const float* choice_bias = vector_of(bias, experts, "the bias does not match the experts");
  return {[=, choices = chosen.data(), shares = weights.data()](Workers&, const Batch&, int tokens) {
            route(routing, input.values, tokens, choice_bias, choices, shares);
          },
          input.tokens};
}

Op add_experts(const Kernels* kernels, Rows x, NormArgument norm, LinearArgument gates, LinearArgument ups,
               LinearArgument downs, int activation, Array<int32_t, 2> chosen, Rows weights, Rows out) {
  const Input input = input_of(x, norm);
  require_shape(out, input.tokens, input.columns);
  const Gating gating = gating_of(gates, ups, activation, input.columns);
  const int count = downs.first ? downs.first->matrix.rows / input.columns : 0;
  const Linear down = linear_of(downs, rows_in_stack(gating.gate.matrix, count));
  require(rows_in_stack(down.matrix, count) == input.columns, "a matrix has the wrong shape");
  require(chosen.size() && chosen.size() <= kMaxSide && chosen.shape(0) == x.shape(0),
          "the choices have the wrong shape");
  require_shape(weights, chosen.shape(0), chosen.shape(1), "the weights do not match the choices");
  const Choices choices = {int(chosen.shape(1)), chosen.data(), weights.data()};
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            for (int i = 0; i < tokens * choices.used; ++i)
              require(choices.experts[i] >= 0 && choices.experts[i] < count, "there is no such expert");
            kernels->add_experts(workers, leading(input, tokens), {count, gating, down}, choices, to);
          },
          input.tokens};
}

Op add_normalised(const Kernels* kernels, Rows x, NormArgument norm, Rows out) {
  require(norm.has_value(), "there is no norm");
  require_shape(out, x.shape(0), x.shape(1));
  const Input input = input_of(x, norm);
  return {[=, to = out.data()](Workers&, const Batch&, int tokens) {
            kernels->add_normalised(leading(input, tokens), to);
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

Op rope_cos_sin(const Kernels*, Array<const double, 1> frequencies, double magnitude, Rows out) {
  const size_t count = frequencies.size();
  require_shape(out, std::min(out.shape(0), kMaxSide), 2 * count);
  return {[=, from = frequencies.data(), to = out.data()](Workers&, const Batch& batch, int) {
            for (const SequenceChunk* chunk = batch.chunks; chunk < batch.chunks + batch.chunk_count;
                 ++chunk) {
              for (int i = 0; i < chunk->length; ++i)
                fill_cos_sin(chunk->position + i, from, count, magnitude, to + 2 * count * (chunk->row + i));
            }
          },
          int(out.shape(0)), true};
}

Op rotate_and_store(const Kernels* kernels, Rows qkv, CacheArgument pool, Rows cos_sin, size_t first,
                    bool halves, NormArgument query_norm, NormArgument key_norm) {
  const Cache cache = cache_of(*kernels, pool);
  const Heads heads = heads_of(qkv, cache);
  const size_t size = cache.keys.size, rotary_size = cos_sin.shape(1);
  require(cos_sin.shape(0) == qkv.shape(0) && rotary_size % 2 == 0 && first <= size &&
              rotary_size <= size - first,
          "the cosines and sines have the wrong shape");
  const Rotation rotation = {cos_sin.data(),
                             int(first),
                             int(rotary_size),
                             halves,
                             norm_of(query_norm, 1, size),
                             norm_of(key_norm, 1, size)};
  return {[=](Workers& workers, const Batch& batch, int tokens) {
            kernels->rotate_and_store(workers, leading(heads, tokens), cache, batch, rotation);
          },
          heads.tokens, true, pages_in(pool)};
}

Op attend(const Kernels* kernels, Rows qkv, CacheArgument pool, float scale, size_t window, float cap,
          OptionalVector sinks, Rows out) {
  const Cache cache = cache_of(*kernels, pool);
  const Heads heads = heads_of(qkv, cache);
  require(scale > 0 && cap >= 0, "the scale and the cap must be positive");
  require_shape(out, heads.tokens, size_t(heads.queries) * cache.values.size);
  const Scoring scoring = {scale, int(std::min(window, kMaxSide)), cap,
                           vector_of(sinks, heads.queries, "the sinks do not match the heads")};
  return {[=, to = out.data()](Workers& workers, const Batch& batch, int tokens) {
            kernels->attend(workers, leading(heads, tokens), cache, batch, scoring, to);
          },
          heads.tokens, true, pages_in(pool)};
}

// Both views are [token, head, dimension].
Op copy(const Kernels*, StridedRows source, StridedRows target) {
  for (int axis = 0; axis < 3; ++axis)
    require(source.shape(axis) == target.shape(axis), "the output has the wrong shape");
  require(source.shape(0) <= kMaxSide && source.stride(2) == 1 && target.stride(2) == 1,
          "a head's values must be neighbours");
  return {[from = source.view(), to = target.view()](Workers&, const Batch&, int tokens) {
            for (int token = 0; token < tokens; ++token) {
              for (size_t head = 0; head < from.shape(1); ++head)
                std::memmove(&to(token, head, 0), &from(token, head, 0), from.shape(2) * sizeof(float));
            }
          },
          int(source.shape(0))};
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
              Workers&, const Batch&, int tokens) {
            const size_t count = size_t(tokens) * input.columns, bytes = count * sizeof(float);
            exchange->gather({reinterpret_cast<char*>(sum), bytes, 0, 1},
                             {reinterpret_cast<char*>(shares), bytes, 0, 1}, bytes);
            std::memcpy(sum, shares, bytes);
            for (int rank = 1; rank < exchange->ranks; ++rank) {
              for (size_t i = 0; i < count; ++i) sum[i] += shares[rank * count + i];
            }
            if (normalise) return kernels->add_normalised(leading(input, tokens), to);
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

struct Ops {
  explicit Ops(const std::string& instruction_set) : kernels(&kernels_for(instruction_set)) {}
  const Kernels* kernels;
};

// Wraps `make` as a method of `Ops`. The op that it returns keeps its arguments alive.
template <class... Arguments>
auto method(Op (*make)(const Kernels*, Arguments...)) {
  return [make](const Ops& self, Arguments... arguments) {
    Op op = make(self.kernels, arguments...);
    op.arguments = std::make_shared<std::tuple<Arguments...>>(std::move(arguments)...);
    return op;
  };
}

}  // namespace

void bind_ops(nb::module_& module) {
  // An op keeps pointers into these arguments, so they must not be converted to temporary copies.
  const auto shared = [](const char* name) { return nb::arg(name).noconvert(); };
  nb::class_<Exchange>(module, "Exchange")
      .def(nb::init<int, int>())
      .def("connect", [](Exchange& self, std::vector<int> sockets) { self.connect(std::move(sockets)); })
      .def("connect_through", connect_through);
  nb::class_<Op>(module, "Op");
  nb::class_<Ops>(module, "Ops")
      .def(nb::init<const std::string&>())
      .def("embed", method(embed), "table"_a, shared("tokens"), "scale"_a, shared("out"))
      .def("project", method(project), shared("x"), "norm"_a.none(), "linears"_a, shared("out"), "add"_a)
      .def("project_heads", method(project_heads), shared("x"), "stack"_a, "heads"_a, shared("out"))
      .def("gate", method(gate), shared("x"), "norm"_a, "gate"_a, "up"_a, "activation"_a, shared("out"))
      .def("route", method(choose_experts), shared("logits"), "bias"_a.none(), "sigmoid"_a, "normalize"_a,
           "scale"_a, "groups"_a, "groups_used"_a, "group_best"_a, shared("chosen"), shared("weights"))
      .def("add_experts", method(add_experts), shared("x"), "norm"_a, "gate"_a, "up"_a, "down"_a,
           "activation"_a, shared("chosen"), shared("weights"), shared("out"))
      .def("add_normalised", method(add_normalised), shared("x"), "norm"_a, shared("out"))
      .def("soft_cap", method(soft_cap), shared("x"), "cap"_a)
      .def("rope_cos_sin", method(rope_cos_sin), "frequencies"_a, "magnitude"_a, shared("out"))
      .def("rotate_and_store", method(rotate_and_store), shared("qkv"), shared("cache"), shared("cos_sin"),
           "first"_a, "halves"_a, "query_norm"_a.none(), "key_norm"_a.none())
      .def("attend", method(attend), shared("qkv"), shared("cache"), "scale"_a, "window"_a, "cap"_a,
           "sinks"_a.none(), shared("out"))
      .def("copy", method(copy), shared("source"), shared("target"))
      .def("encode", method(encode), shared("x"), "type"_a, shared("out"))
      .def("decode", method(decode), shared("data"), "type"_a, shared("out"))
      .def("clear", method(clear), shared("x"))
      .def("add_up", method(add_up), "exchange"_a, shared("share"), shared("room"), "norm"_a.none(),
           shared("out"))
      .def("gather", method(gather), "exchange"_a, shared("own"), shared("out"));
}
