# A network for N-MNIST within 4 M operations. Each of the three saccades is one step.
version: 3
name: nmnist_best
input: {size: [34, 34], dt_ms: 100, steps: 3}
neuron: {tau_mem_ms: 100}
backbone:
  layers:
    stem: {op: conv, from: input, channels: 16, kernel: 5, stride: 2, delay: 0}
    out: {op: conv, channels: 32, stride: 2, padding: 0, delay: 0}
head:
  stacks:
    - layers:
        norm1: {op: norm}
        conv1: {op: conv, channels: 64, padding: 0}
        norm2: {op: norm}
        relu1: {op: relu}
        conv2: {op: conv, channels: 80, padding: 0}
        norm3: {op: norm}
        relu2: {op: relu}
        dropout: {op: dropout, rate: 0.2}
task: {kind: classify, classes: 10}
data: {dataset: nmnist, augment: {shift: 2, zoom: 0.1, rotate: 10, drop: 0.2}}
train: {epochs: 6, label_smoothing: 0.1, initial_rate: 0.1}
