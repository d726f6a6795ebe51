# A detector with a feature pyramid and a recurrent head, for the simulated wall of shapes. Requires no download.
version: 3
name: pyramid
input: {size: [180, 240], dt_ms: 11, steps: 4}
neuron: {tau_mem_ms: 50, learn: [threshold, tau_mem], surrogate: {kind: triangle, width: 0.5}}
backbone:
  layers:
    stem: {op: conv, from: input, channels: 8, kernel: 5, stride: 2, delay: 0}
    quarter: {op: conv, channels: 8, stride: 2, delay: 0}
    eighth: {op: conv, channels: 16, stride: 2, delay: 0}
outputs: {count: 2}
head:
  stacks:
    - layers:
        # Downsample to 1/16 of the input size, where a GRU carries state across intervals.
        norm: {op: norm, from: input}
        down: {op: conv, channels: 32, stride: 2}
        relu: {op: relu}
        coarse: {op: conv_gru}
        # Upsample, and merge with the backbone's higher-resolution spikes.
        up: {op: upsample, like: input}
        detail_norm: {op: norm, from: backbone.quarter}
        detail: {op: conv, channels: 16, stride: 2}
        detail_relu: {op: relu}
        joined: {op: conv, from: [up, norm, detail_relu], channels: 32}
        joined_norm: {op: norm}
        fine: {op: relu}
task: {kind: detect, classes: 10, maps: [fine, coarse]}
data: {dataset: wall, augment: {shift: 16, flip: true, zoom: 0.2}}
train: {epochs: 4, batch_size: 8, lr: 8.5e-3, initial_rate: 0.03}
