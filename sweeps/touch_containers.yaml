# The sweep that produced specs/touch_containers.yaml. Pass the dataset with --data.
version: 3
spec: ../specs/touch_containers.yaml
set: {data.split.validation: 0.25, train.epochs: 50}
space:
  neuron.model: {choice: [lif, alif]}
  neuron.tau_mem_ms: {choice: [65, 260]}
  train.initial_rate: {choice: [0.05, 0.2]}
  train.lr: {choice: [0.003, 0.01]}
  train.mix: {choice: [0, 0.5]}
  data.augment.drop: {choice: [0.2, 0.4, 0.6]}
  data.augment.time_shift_ms: {choice: [20, 100]}
  head.stacks.0.layers.dropout.rate: {choice: [0.3, 0.6]}
objectives: {loss: min}  # with few recordings, loss gives a more stable ranking than accuracy
search: {trials: 14, startup: 7, finalists: false, test_finalists: false}
