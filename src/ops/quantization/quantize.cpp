// The C functions of quantize and dequantize.
#include "api/operator.h"
#include "core/overlap.h"
#include "ops/quantization/plans.h"
#include "ops/quantization/signature.h"
#include "rows/planner.h"

namespace seamops::quantization {
namespace {

struct Quantize : rows::RowOperator<Quantize> {
  using Args = quantize::Args;
  static constexpr const Signature& kSignature = quantize::kSignature;

  static QuantizePlan check(Arguments<Args>& args) {
    const Tensor x = rows::expect_rows(args.tensor(args.x));
    const CheckedRows out = check_result(args, x.shape(), DType::none);
    expect_disjoint({&out.values, &out.scales}, {&x, &out.given_scale});
    QuantizePlan plan;
    rows::Planner planner(plan.shape, x.shape(), x.dtype());
    plan.x = planner.rows(x);
    plan.out = planner.result(out);
    return plan;
  }
};

struct Dequantize : rows::RowOperator<Dequantize> {
  using Args = dequantize::Args;
  static constexpr const Signature& kSignature = dequantize::kSignature;

  static DequantizePlan check(Arguments<Args>& args) {
    const Tensor values = args.tensor(args.values).expect_given();
    const Tensor scales = args.tensor(args.scales);
    if (values.rank() == 0) values.expect_rank(1, "[..., H]");
    const auto dtype = static_cast<DType>(args.dtype);
    if (dtype != DType::none && !kActivationTypes.contains(dtype)) {
      refuse("dtype is ", dtype, ", expected ", kActivationTypes);
    }
    const Tensor out = rows::expect_rows(args.tensor(args.out));
    if (dtype != DType::none) out.expect_dtype({dtype}, " by dtype");
    const CheckedRows from =
        check_quantized(args.quantization, values, scales, args.tensor(args.quantization.scale),
                        out.shape(), DType::none);
    expect_disjoint({&out}, {&values, &scales, &from.given_scale});
    DequantizePlan plan;
    rows::Planner planner(plan.shape, out.shape(), out.dtype());
    plan.from = planner.source(from);
    plan.to = planner.rows(out);
    return plan;
  }
};

}  // namespace
}  // namespace seamops::quantization

SEAMOPS_DEFINE_OPERATOR(quantize, seamops::quantization::Quantize)
SEAMOPS_DEFINE_OPERATOR(dequantize, seamops::quantization::Dequantize)
