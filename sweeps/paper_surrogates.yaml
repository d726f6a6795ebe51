# The comparison of surrogate gradients in Kugele et al. 2021: DenseNet g16 Nl2 with two output intervals, on 1,800
# N-MNIST samples of four classes. The paper specifies neither the classes nor the number of epochs.
version: 3
spec: ../specs/densenet.yaml
set:
  backbone.growth: 16
  outputs.count: 2
  task.classes: 4
  data.classes: [0, 1, 2, 3]
  data.limit: 1800
  data.augment.join: 0
  train.epochs: 20
space:
  neuron.surrogate:
    choice:
      - {kind: triangle, width: 1.0}
      - {kind: sigmoid, slope: {choice: [1, 10]}}
      - {kind: fast_sigmoid, slope: {choice: [1, 10]}}
      - {kind: taylor, low: {choice: [-1, 0]}, high: 1}  # `low` and `high` are in units of the threshold
      - {kind: linear, low: {choice: [-1, 0]}, high: 1}
      - {kind: relu, low: {choice: [-1, 0]}, high: 1}
objectives: {accuracy: max, ops: min}
search: {sampler: grid, repeats: 3, finalists: false}
