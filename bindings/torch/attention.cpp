#include "ops/attention/signature.h"
#include "registration.h"

SEAMOPS_BIND_OPERATOR(qkv_norm_rope_cache, seamops::attention::kSignature);
