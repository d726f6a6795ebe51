# Searches architectures, time steps and surrogates on N-MNIST, optimizing accuracy and operations.
version: 3
spec: ../specs/densenet.yaml
set:
  input.duration_ms: 300
  backbone.edges: {"*->*": {delay: 0}}  # lets the input reach the output within a few steps
  neuron.tau_mem_ms: 100
  neuron.learn: [threshold, tau_mem]
  data.augment: {shift: 1, join: 0}
  data.limit: 12800  # of the 60,000 training recordings
  train.epochs: 1
space:
  backbone.family: {choice: [densenet, densesep, vgg]}
  backbone.growth: {low: 2, high: 8, step: 2}
  backbone.layers_per_block: {choice: [1, 2]}
  input.dt_ms: {choice: [25, 50, 100]}
  neuron.surrogate:  # a branch's parameters are sampled only when that branch is selected
    choice:
      - {kind: triangle, width: {low: 0.4, high: 1.0}}
      - {kind: linear, low: -0.5, high: 0.5}
      - {kind: fast_sigmoid, slope: {choice: [5, 25]}}
  train.lr: {low: 5e-3, high: 3e-2, log: true}
  train.initial_rate: {low: 0.01, high: 0.1, log: true}  # training keeps the firing rates near this value
objectives: {accuracy: max, ops: min}
constraints: {parameters: {max: 200000}}
search:
  trials: 40
  startup: 12
  stages:
    - {set: {data.limit: 1600, train.batch_size: 16}, keep: 0.2}
  finalists: {count: 3, seeds: 2, set: {train.epochs: 2}}
