format_version: 1
operator: moe_combine
name: stored
seed: 7
count: 3
options:
  dtype: [bf16, fp32]
  tokens: [1, {from: 2, to: 30}]
  layout: [dense, offset]
  values: [normal, edge]
