# The smallest DenseNet hybrid of Kugele et al. 2021 (growth 8, two layers per block), on N-MNIST.
version: 3
name: densenet
input: {size: [34, 34], channels: 2, dt_ms: 1, steps: 150}  # size is [height, width]
neuron:
  model: lif
  threshold: 1.0
  tau_mem_ms: 20
  tau_syn_ms: 0
  learn: [threshold, tau_mem, tau_syn]
  surrogate: {kind: triangle, width: 1.0}
backbone: {family: densenet, growth: 8, blocks: 2, layers_per_block: 2}
outputs: {count: 1}
head: {stacks: [{blocks: 1, pool: false}, {blocks: 3}], dropout: 0.1}
task: {kind: classify, classes: 10}
data: {dataset: nmnist, augment: {shift: 2, join: 0.5}}
train: {epochs: 100, batch_size: 32, lr: 1e-2, seed: 0}
