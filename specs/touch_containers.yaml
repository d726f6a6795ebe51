# Classifies 20 container and filling combinations on EvTouch-Containers (39 taxels). Pass the dataset with --data.
version: 3
name: touch_containers
input: {size: [1, 39], channels: 2, dt_ms: 130, duration_ms: 6500}
neuron: {model: alif, tau_mem_ms: 65}
backbone: {family: mlp, growth: 256, blocks: 1}
outputs: {count: 5}
head:
  stacks:
    - layers:
        norm: {op: norm}
        dropout: {op: dropout, rate: 0.6}
        time: {op: temporal_conv, channels: 128, kernel: 5}
        time_norm: {op: norm}
        relu: {op: relu}
task: {kind: classify, classes: 20}
data:
  split: {validation: 0.05}
  augment: {drop: 0.6, time_shift_ms: 100}
train: {epochs: 100, label_smoothing: 0.1, keep: last, initial_rate: 0.05}
