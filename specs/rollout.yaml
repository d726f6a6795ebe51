# The streaming-rollout DenseNet of Kugele et al. 2020 for N-MNIST. `hybridc convert` converts a trained run to an SNN.
version: 3
name: rollout
input: {size: [34, 34], duration_ms: 300, frames: 8}
neuron: {model: relu}
backbone: {family: rollout, growth: 15, blocks: 3, layers_per_block: 5, dropout: 0}
outputs: {per_frame: true}
head: {stacks: [], bias: false}
task: {kind: classify, classes: 10}
data: {dataset: nmnist, split: {validation: 0.2}}
# The paper's training configuration needs many more updates to exceed chance accuracy: backbone.dropout 0.2, and
# train: {epochs: 300, batch_size: 32, optimizer: adam, lr: 1e-3, schedule: {kind: steps, at: [0.6, 0.8], factor: 0.1}}
train:
  epochs: 30
  batch_size: 8
  lr: 0.006
  weight_decay: 1e-5
  penalties: {activation: 1e-4}
  output_weights: uniform  # `rising` increases the accuracy of late outputs at the cost of early ones
