cmake_minimum_required(VERSION 3.18)
project(layerline_native LANGUAGES CXX)

include(cpu/kernels.cmake)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  cpu/bindings/module.cpp cpu/bindings/batch_ops.cpp cpu/bindings/product_ops.cpp cpu/bindings/row_ops.cpp
  cpu/bindings/sparse_ops.cpp cpu/bindings/stream_ops.cpp cpu/isa/dispatch.cpp
  cpu/runtime/all_gather.cpp cpu/runtime/mapped_memory.cpp cpu/runtime/thread_pool.cpp
  cpu/scalar/routing_and_rope.cpp cpu/scalar/sampler.cpp cpu/scalar/wire_codecs.cpp)
target_compile_options(_native PRIVATE ${options})
add_instruction_sets(_native)

install(TARGETS _native LIBRARY DESTINATION layerline_shard/backends)
