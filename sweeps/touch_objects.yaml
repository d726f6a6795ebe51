# The sweep that produced specs/touch_objects.yaml. Pass the dataset with --data.
version: 3
spec: ../specs/touch_objects.yaml
set: {data.split.validation: 0.25, train.epochs: 30}
space:
  backbone.layers.taxels.neuron.parameters.gain: {choice: [0.1, 0.2, 0.4]}
  backbone.layers.taxels.neuron.tau_mem_ms: {choice: [0, 200]}
  neuron.model: {choice: [lif, alif]}
  train.initial_rate: {choice: [0.1, 0.25]}
  train.lr: {choice: [0.003, 0.01]}
  data.augment.drop: {choice: [0.1, 0.3, 0.5]}
  head.stacks.0.layers.dropout.rate: {choice: [0.3, 0.6]}
objectives: {loss: min}  # with few recordings, loss gives a more stable ranking than accuracy
search: {trials: 12, startup: 6, finalists: false, test_finalists: false}
