# Baseline: a fully spiking VGG, including its head. The logits are the spike counts of the final linear layer.
version: 3
name: ffsnn
input: {size: [34, 34], channels: 2, dt_ms: 1, steps: 150}
neuron: {learn: [threshold, tau_mem, tau_syn], surrogate: {kind: triangle, width: 1.0}}
backbone: {family: ffsnn, growth: 8, blocks: 2, layers_per_block: 2}
task: {kind: classify, classes: 10}
data: {dataset: nmnist, augment: {shift: 2, join: 0.5}}
train: {epochs: 100, batch_size: 32, lr: 1e-2, seed: 0}
