// What a *_rows.cpp file includes. CMake compiles it for the GPU and for each CPU instruction set,
// with no fused multiply-adds but those that it asks for. So a row has the same bits in every
// kernel that a device may pick for it.
//
// An *expression* is a function from a place in the row, `at`, to the `Row::Vector` of fp32 values
// there. Vectors have +, - and *, and `each` applies any other arithmetic. A formula's `row` has
//
//   load(tensor or pair)          an expression, of Vectors or Pairs; zeros for an absent tensor
//   load(weights or pair)         a function (at, use) that returns use(the values there)
//   dequantize(quantized)         an expression
//   remember(expression)          the same expression, evaluated only once where registers allow
//   remember_for_group(expression)  the same for an expression of weights, once for a group's rows;
//                                 at most once in a formula, and only if `group_of` is never set
//   sum(expression)               a float, or a Pair of them for an expression that gives a Pair
//   store(result, expression)     writes a plain or quantised result; at most once in a formula
//   keep(tensor, expression)      writes it, and returns an expression for what was written
//   for_each(body)                calls body(at) along the row, for formulas with several results:
//     writer(tensor or pair)      a function (at, values) that writes there
//     add_to_columns(i, at, values)   adds to the i-th sum down the columns
//   index()                       the row's number, or shape.rows or more in a thread with no row
//   is_first_of_row()             true in one of the row's threads
//   is_skipped()                  whether the row's group is negative
//
// On a GPU all of a row's threads must reach each reduction and store.
#pragma once

#include "rows/planner.h"

#ifdef SEAMOPS_GPU_SOURCE
#include "rows/gpu/kernel.cuh"

#define SEAMOPS_ROW_KERNELS(Plan)                                                               \
  template void seamops::rows::launch_rows(const Plan&, void*, const seamops::runtime::Stream&, \
                                           seamops::FaultSink)
#else
#include "rows/cpu/kernel.h"

#define SEAMOPS_ROW_KERNELS(Plan) \
  template void seamops::rows::run_rows_on_cpu<seamops::cpu::kIsa>(const Plan&, void*)
#endif

#include "rows/functions.h"
