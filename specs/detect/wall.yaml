# A small detector for the simulated wall of shapes: the best trial of sweeps/detect.yaml. Requires no download.
version: 3
name: wall
input: {size: [180, 240], dt_ms: 11, steps: 4}
neuron: {tau_mem_ms: 50, learn: [threshold, tau_mem], surrogate: {kind: triangle, width: 0.5}}
backbone:
  layers:
    stem: {op: conv, from: input, channels: 8, kernel: 5, stride: 2, delay: 0}
    out: {op: conv, channels: 8, stride: 2, delay: 0}
head: {stacks: [{blocks: 1, channels: 16}, {blocks: 2, channels: 48}], dropout: 0}
task: {kind: detect, classes: 10}
data: {dataset: wall, augment: {shift: 16, flip: true, zoom: 0.2}}
train: {epochs: 4, batch_size: 8, lr: 8.5e-3, initial_rate: 0.03}
