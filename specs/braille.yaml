# Classifies seven Braille letters sliding over a fingertip sensor (12 taxels). Pass the dataset with --data.
version: 3
name: braille
input: {size: [1, 12], channels: 1, dt_ms: 20, duration_ms: 1280}
neuron: {model: alif, tau_mem_ms: 40}
backbone: {family: mlp, growth: 128, blocks: 1}
outputs: {count: 5}
head:
  stacks:
    - layers:
        norm: {op: norm}
        dropout: {op: dropout, rate: 0.3}
        time: {op: gru, channels: 64}
task: {kind: classify, classes: 7}
data:
  split: {validation: 0.05}
  augment: {drop: 0.1, time_shift_ms: 20}
train: {epochs: 30, label_smoothing: 0.1, keep: last, initial_rate: 0.2}
