#include "ops/jagged/signature.h"
#include "registration.h"

SEAMOPS_BIND_OPERATOR(dense_to_jagged, seamops::jagged::dense_to_jagged::kSignature);
SEAMOPS_BIND_OPERATOR(jagged_to_dense, seamops::jagged::jagged_to_dense::kSignature);
SEAMOPS_BIND_OPERATOR(lengths_to_offsets, seamops::jagged::lengths_to_offsets::kSignature);
