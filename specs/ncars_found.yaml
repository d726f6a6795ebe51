# The result of sweeps/ncars.yaml, trained for half the time of ncars_densenet.yaml. Pass the dataset with --data.
version: 3
name: ncars_found
input: {size: [48, 48], dt_ms: 50, duration_ms: 100}
neuron: {tau_mem_ms: 100}
backbone:
  layers:
    stem: {op: conv, from: input, channels: 4, kernel: 5, stride: 2, delay: 0}
    out: {op: conv, channels: 16, stride: 2, delay: 0}
head: {stacks: [{blocks: 3, channels: 16}]}
task: {kind: classify, classes: 2}
data:
  dataset: ncars
  fit: stretch  # the recordings are crops of varying size
  augment: {shift: 3, flip: true, zoom: 0.15, drop: 0.6, cutout: 0.3, speed: 0.3, invert: true}
train: {epochs: 20, lr: 0.015, initial_rate: 0.17}
