# Optimizes accuracy and operations of two strided spiking layers on N-CARS. The result is specs/ncars_found.yaml.
# Pass N-CARS with --data.
version: 3
spec: ../specs/ncars_found.yaml
set:
  # Hold out blocks of 1,000 consecutive files, so that validation contains unseen drives, as the test split does.
  data.split: {subject: 'obj_(\d+)\d{3}_td', validation: 0.3}
  train.epochs: 3
space:
  input.size: {choice: [32, 40, 48]}
  input.dt_ms: {choice: [10, 25, 50]}
  backbone.layers.stem.channels: {low: 4, high: 16, step: 4}
  backbone.layers.out.channels: {low: 8, high: 24, step: 8}
  head.stacks.0.channels: {low: 8, high: 48, step: 8}
  train.lr: {low: 3e-3, high: 3e-2, log: true}
  train.initial_rate: {low: 0.03, high: 0.25, log: true}
objectives: {accuracy: max, ops: min}
search:
  trials: 24
  startup: 8
  stages:
    - {set: {data.limit: 3200, train.epochs: 1}, keep: 0.25}
  finalists: false
  test_finalists: false
