# Eight small networks on simulated shapes. Requires no download.
version: 3
spec: ../specs/shapes.yaml
set:
  input: {dt_ms: 10, steps: 6}
  backbone.edges: {"*->*": {delay: 0}}  # lets the input reach the output within six steps
  data.augment.join: 0
  train: {epochs: 2, batch_size: 16}
space:
  backbone.family: {choice: [densenet, densesep, vgg]}
  backbone.growth: {low: 2, high: 6, step: 2}
  backbone.layers_per_block: {choice: [1, 2]}
  neuron.surrogate: {choice: [{kind: triangle, width: {low: 0.5, high: 1.0}}, {kind: fast_sigmoid}]}
  train.lr: {low: 5e-3, high: 3e-2, log: true}
objectives: {accuracy: max, ops: min}
search:
  trials: 8
  startup: 5
  stages:
    - {set: {train.epochs: 1}, keep: 0.5}
  finalists: {count: 2, seeds: 2, set: {train.epochs: 3}}
