#include "ops/engram/signature.h"
#include "registration.h"

SEAMOPS_BIND_OPERATOR(ngram_hash, seamops::engram::ngram_hash::kSignature);
SEAMOPS_BIND_OPERATOR(embedding_fetch, seamops::engram::embedding_fetch::kSignature);
SEAMOPS_BIND_OPERATOR(embedding_fetch_shards, seamops::engram::embedding_fetch_shards::kSignature);
SEAMOPS_BIND_OPERATOR(embedding_grad, seamops::engram::embedding_grad::kSignature);
SEAMOPS_BIND_OPERATOR(embedding_bucket, seamops::engram::embedding_bucket::kSignature);
SEAMOPS_BIND_OPERATOR(embedding_update, seamops::engram::embedding_update::kSignature);
