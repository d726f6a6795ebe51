# Car or background on N-CARS, with two strided spiking layers and two steps. Trains in a few minutes.
# Pass the dataset with --data.
version: 3
name: ncars_quick
input: {size: [40, 40], dt_ms: 50, duration_ms: 100}
neuron: {tau_mem_ms: 100}
backbone:
  layers:
    stem: {op: conv, from: input, channels: 24, kernel: 5, stride: 2, delay: 0}
    out: {op: conv, channels: 40, stride: 2, delay: 0}
head:
  stacks:
    - layers:
        norm1: {op: norm}
        conv1: {op: conv, channels: 48}
        norm2: {op: norm}
        relu1: {op: relu}
        pool: {op: max_pool}
        conv2: {op: conv, channels: 64}
        norm3: {op: norm}
        relu2: {op: relu}
        conv3: {op: conv, channels: 64}
        norm4: {op: norm}
        relu3: {op: relu}
        mean: {op: global_avg_pool}
task: {kind: classify, classes: 2}
data:
  dataset: ncars
  fit: stretch  # the recordings are crops of varying size
  split: {validation: 0.03}
  augment: {shift: 3, flip: true, zoom: 0.15, drop: 0.6, cutout: 0.3, speed: 0.3, invert: true}
train: {epochs: 10, initial_rate: 0.1}
