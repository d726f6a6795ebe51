# Baseline: a non-spiking VGG without a time dimension. All steps are stacked as input channels.
version: 3
name: ffann
input: {size: [34, 34], channels: 2, dt_ms: 1, steps: 150}
backbone: {family: ffann, growth: 8, blocks: 2, layers_per_block: 2}
task: {kind: classify, classes: 10}
data: {dataset: nmnist, augment: {shift: 2, join: 0.5}}
train: {epochs: 100, batch_size: 32, lr: 1e-2, seed: 0}
