#include "ops/moe/signature.h"
#include "registration.h"

SEAMOPS_BIND_OPERATOR(moe_route, seamops::moe::route::kSignature);
SEAMOPS_BIND_OPERATOR(moe_dispatch, seamops::moe::dispatch::kSignature);
SEAMOPS_BIND_OPERATOR(moe_dispatch_fp8, seamops::moe::dispatch_fp8::kSignature);
SEAMOPS_BIND_OPERATOR(moe_combine, seamops::moe::combine::kSignature);
SEAMOPS_BIND_OPERATOR(moe_combine_backward, seamops::moe::combine_backward::kSignature);
