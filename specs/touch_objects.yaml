# Classifies 36 grasped objects on EvTouch-Objects (39 taxels). Pass the dataset with --data.
version: 3
name: touch_objects
input: {size: [1, 39], channels: 2, dt_ms: 100, duration_ms: 5000}
neuron: {model: lif, tau_mem_ms: 400}
backbone:
  layers:
    taxels:  # adaptation compresses the event rates, which vary widely between grasps
      op: identity
      from: input
      delay: 0
      neuron: {model: alif, threshold: 0.5, tau_mem_ms: 200, parameters: {rho: {tau_ms: 2000}, gain: 0.4}, learn: []}
    hidden: {op: linear, channels: 256, delay: 0}
outputs: {count: 5}
head:
  stacks:
    - layers:
        norm: {op: norm}
        dropout: {op: dropout, rate: 0.6}
        time: {op: temporal_conv, channels: 128, kernel: 5}
        time_norm: {op: norm}
        relu: {op: relu}
task: {kind: classify, classes: 36}
data:
  split: {validation: 0.05}
  augment: {drop: 0.3, time_shift_ms: 20}
train: {epochs: 50, label_smoothing: 0.1, keep: last, initial_rate: 0.1}
