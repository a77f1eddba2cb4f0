// Makes the ops that read weight matrices, and the one that chooses experts.
#include "bindings/ops.h"
#include "scalar/routing_and_rope.h"

using namespace nb::literals;

namespace {

constexpr int kRoutedTokensPerTask = 4;

using MatrixArgument = std::shared_ptr<LoadedMatrix>;
// A linear layer comes as its matrix, its bias and its scales.
using LinearArgument = std::tuple<MatrixArgument, OptionalVector, OptionalVector>;

Linear linear_of(const LinearArgument& linear, int columns, int matrices = 1) {
  const auto& [held, bias, scales] = linear;
  require(held && held->matrix.columns == columns, "a matrix does not match the input");
  return {held->matrix, vector_of(bias, held->matrix.rows, "a bias does not match its matrix"),
          vector_of(scales, matrices, "a scale does not match its matrix")};
}

// An activation comes with the limits of the gate and of up.
using ActivationArgument = std::tuple<int, float, float>;

GateUp gate_up_of(const std::optional<LinearArgument>& gate, const LinearArgument& up,
                  const ActivationArgument& argument, int columns, int matrices = 1) {
  const auto [activation, gate_limit, up_limit] = argument;
  require(activation >= 0 && activation <= int(Activation::kSitu), "unknown activation");
  require(gate || Activation(activation) == Activation::kReluSquared, "the activation needs a gate");
  const GateUp mlp = {linear_of(gate.value_or(up), columns, matrices), linear_of(up, columns, matrices),
                      Activation(activation), gate_limit, up_limit};
  require(mlp.gate.matrix.rows == mlp.up.matrix.rows, "a matrix has the wrong shape");
  return mlp;
}

// Returns how many rows each of the stack's `count` matrices has.
int rows_in_stack(const Matrix& stack, size_t count) {
  require(count && count <= kMaxSide && stack.rows % count == 0, "a stack's matrices must be of one size");
  return stack.rows / int(count);
}

// Without `ids`, it reads those of each batch.
Op embed(const Kernels* kernels, MatrixArgument held, std::optional<Array<const int64_t, 1>> ids, float scale,
         Rows out) {
  const Input output = input_of(out, {});
  const Matrix table = linear_of({held, {}, {}}, output.columns).matrix;
  if (ids) require_shape(out, ids->size(), table.columns);
  return {[=, own = ids ? ids->data() : nullptr, to = out.data()](Workers& workers, const Batch& batch,
                                                                  int tokens) {
            const int64_t* from = own ? own : batch.tokens;
            for (int token = 0; token < tokens; ++token)
              require(from[token] >= 0 && from[token] < table.rows, "a token is outside the vocabulary");
            workers.pool.for_each(tokens, [&](int token, int) {
              float* row = to + size_t(token) * table.columns;
              kernels->read_row(table, int(from[token]), row);
              for (int column = 0; column < table.columns; ++column) row[column] *= scale;
            });
          },
          output.tokens,
          {.chunks = !ids, .tokens = !ids}};
}

Op project(const Kernels* kernels, StridedRows x, NormArgument norm, std::vector<LinearArgument> arguments,
           Rows out, bool add) {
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
  const Matrix stack = linear_of({held, {}, {}}, input.columns).matrix;
  const size_t rows = rows_in_stack(stack, heads);
  require(input.tokens % heads == 0, "a matrix does not match the input");
  require_shape(out, input.tokens / heads, heads * rows);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->project_heads(workers, leading(input, tokens * int(heads)), stack, int(heads), to);
          },
          input.tokens / int(heads)};
}

Op gate(const Kernels* kernels, StridedRows x, NormArgument norm, std::optional<LinearArgument> gates,
        LinearArgument ups, ActivationArgument activation, Rows out) {
  const Input input = input_of(x, norm);
  const GateUp mlp = gate_up_of(gates, ups, activation, input.columns);
  require_shape(out, input.tokens, mlp.up.matrix.rows);
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            kernels->gate(workers, leading(input, tokens), mlp, to);
          },
          input.tokens};
}

ExpertScoring scoring_of(int scoring) {
  require(scoring >= 0 && scoring <= int(ExpertScoring::kSqrtSoftplus), "unknown scoring");
  return ExpertScoring(scoring);
}

Op choose_experts(const Kernels*, StridedRows logits, OptionalVector bias, int scoring, bool normalize,
                  float scale, int groups, int groups_used, int group_best, Array<int32_t, 2> chosen,
                  Rows weights) {
  const Input input = input_of(logits, {});
  const size_t experts = input.columns, used = chosen.shape(1);
  require(groups > 0 && experts % groups == 0 && groups_used > 0 && groups_used <= groups,
          "the groups do not divide the experts");
  const size_t size = experts / groups;
  require(group_best > 0 && size_t(group_best) <= size && used && used <= groups_used * size,
          "there are too few experts to choose from");
  require_shape(chosen, input.tokens, used);
  require_shape(weights, input.tokens, used);
  const Routing routing = {
      int(experts), int(used),  scoring_of(scoring),
      normalize,    scale,      groups,
      groups_used,  group_best, vector_of(bias, experts, "the bias does not match the experts")};
  return {[=, choices = chosen.data(), shares = weights.data()](Workers& workers, const Batch&, int tokens) {
            workers.pool.for_each((tokens - 1) / kRoutedTokensPerTask + 1, [&](int task, int) {
              const int first = task * kRoutedTokensPerTask,
                        count = std::min(tokens - first, kRoutedTokensPerTask);
              route(routing, input.values + first * input.stride, input.stride, count, choices + first * used,
                    shares + first * used);
            });
          },
          input.tokens};
}

Op route_by_token(const Kernels*, StridedRows logits, Array<const int16_t, 3> table, int scoring,
                  bool normalize, float scale, Array<int32_t, 2> chosen, Rows weights) {
  const Input input = input_of(logits, {});
  const size_t used = side_of(table.shape(2));
  require(table.shape(1) == 2, "the table has the wrong shape");
  require_shape(chosen, input.tokens, used);
  require_shape(weights, input.tokens, used);
  const Routing routing = {input.columns, int(used), scoring_of(scoring), normalize, scale};
  return {[=, rows = table.data(), vocabulary = table.shape(0), choices = chosen.data(),
           shares = weights.data()](Workers& workers, const Batch& batch, int tokens) {
            const auto listed = [&](int token) { return rows + batch.tokens[token] * 2 * used; };
            for (int token = 0; token < tokens; ++token) {
              require(size_t(batch.tokens[token]) < vocabulary, "a token is outside the vocabulary");
              for (size_t i = 0; i < used; ++i)
                require(listed(token)[i] >= 0 && listed(token)[i] < routing.experts,
                        "there is no such expert");
            }
            workers.pool.for_each(tokens, [&](int token, int) {
              route_as_listed(routing, input.values + token * input.stride, listed(token),
                              choices + token * used, shares + token * used);
            });
          },
          input.tokens,
          {.chunks = true, .tokens = true}};
}

Op add_experts(const Kernels* kernels, StridedRows x, NormArgument norm, std::optional<LinearArgument> gates,
               LinearArgument ups, LinearArgument downs, ActivationArgument activation,
               Array<int32_t, 2> chosen, Rows weights, Rows out) {
  const Input input = input_of(x, norm);
  const int width = input_of(out, {}).columns;
  require_shape(out, input.tokens, width);
  const MatrixArgument& stack = std::get<MatrixArgument>(downs);
  const int count = stack ? stack->matrix.rows / width : 0;
  const GateUp mlp = gate_up_of(gates, ups, activation, input.columns, count);
  const Linear down = linear_of(downs, rows_in_stack(mlp.up.matrix, count), count);
  require(rows_in_stack(down.matrix, count) == width, "a matrix has the wrong shape");
  require(chosen.size() && chosen.size() <= kMaxSide && chosen.shape(0) == x.shape(0),
          "the choices have the wrong shape");
  require_shape(weights, chosen.shape(0), chosen.shape(1), "the weights do not match the choices");
  const Choices choices = {int(chosen.shape(1)), chosen.data(), weights.data()};
  return {[=, to = out.data()](Workers& workers, const Batch&, int tokens) {
            for (int i = 0; i < tokens * choices.used; ++i)
              require(choices.experts[i] >= 0 && choices.experts[i] < count, "there is no such expert");
            kernels->add_experts(workers, leading(input, tokens), {count, mlp, down}, choices, to);
          },
          input.tokens};
}

}  // namespace

void bind_product_ops(nb::class_<Ops>& ops) {
  ops.def("embed", method(embed), "table"_a, shared("tokens").none(), "scale"_a, shared("out"))
      .def("project", method(project), shared("x"), "norm"_a.none(), "linears"_a, shared("out"), "add"_a)
      .def("project_heads", method(project_heads), shared("x"), "stack"_a, "heads"_a, shared("out"))
      .def("gate", method(gate), shared("x"), "norm"_a.none(), "gate"_a.none(), "up"_a, "activation"_a,
           shared("out"))
      .def("route", method(choose_experts), shared("logits"), "bias"_a.none(), "scoring"_a, "normalize"_a,
           "scale"_a, "groups"_a, "groups_used"_a, "group_best"_a, shared("chosen"), shared("weights"))
      .def("route_by_token", method(route_by_token), shared("logits"), shared("table"), "scoring"_a,
           "normalize"_a, "scale"_a, shared("chosen"), shared("weights"))
      .def("add_experts", method(add_experts), shared("x"), "norm"_a.none(), "gate"_a.none(), "up"_a,
           "down"_a, "activation"_a, shared("chosen"), shared("weights"), shared("out"));
}
