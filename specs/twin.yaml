# Baseline: the ANN equivalent of densenet.yaml, with the same rollout and delays but ReLUs instead of spiking neurons.
version: 3
name: twin
input: {size: [34, 34], channels: 2, dt_ms: 1, steps: 150}
neuron: {model: relu}
backbone: {family: densenet, growth: 8, blocks: 2, layers_per_block: 2}
task: {kind: classify, classes: 10}
data: {dataset: nmnist, augment: {shift: 2, join: 0.5}}
train: {epochs: 100, batch_size: 32, lr: 1e-2, seed: 0}
